"""A tiny folder of each architecture as Transformers saves it, with its own kind of tokenizer."""

import json

import tokenizers

from tests import helpers

WORDS = [*helpers.VOCABULARY[5:], "The", "cafe", "café", "大", "型", "##型"]
SIZES = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
ENCODER = {"intermediate_size": 24, "max_position_embeddings": 40}
OPTIONS = {
    "bert": ENCODER,
    "distilbert": {"hidden_dim": 24, "max_position_embeddings": 40},
    "roberta": ENCODER,
    "xlm-roberta": ENCODER,
    "gpt2": {"n_positions": 40},
    "llama": ENCODER | {"num_key_value_heads": 1},
    "mistral": ENCODER | {"num_key_value_heads": 1, "sliding_window": 4},
    "t5": {"d_kv": 4, "d_ff": 24, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    | {"num_decoder_layers": 1, "relative_attention_num_buckets": 8},
}
ENCODERS, GENERATORS = list(OPTIONS)[:4], list(OPTIONS)[4:]


def auto_class(kind):
    import transformers

    name = "MaskedLM" if kind in ENCODERS else "Seq2SeqLM" if kind == "t5" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{name}")


def randomised(model):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = (parameter.ndim == 1) + 0.3 * torch.randn_like(parameter)
    return model.eval()


def write_tokenizer(kind, folder):
    import transformers

    if kind in ("bert", "distilbert"):
        vocabulary = {word: n for n, word in enumerate(helpers.VOCABULARY[:5] + WORDS)}
        name = "BertTokenizer" if kind == "bert" else "DistilBertTokenizer"
        tokenizer = getattr(transformers, name)(vocabulary, do_lower_case=False)
    elif kind in ("xlm-roberta", "t5"):
        first = ["<pad>", "</s>", "<unk>"] if kind == "t5" else ["<s>", "<pad>", "</s>", "<unk>"]
        pieces = [(p, -1.0) for p in (*first, "▁", *(f"▁{word}" for word in WORDS), *WORDS)]
        own = transformers.T5Tokenizer if kind == "t5" else transformers.XLMRobertaTokenizer
        tokenizer = own(pieces)
    else:
        is_llama = kind in ("llama", "mistral")
        built = (
            tokenizers.SentencePieceBPETokenizer if is_llama else tokenizers.ByteLevelBPETokenizer
        )()
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
        built.train_from_iterator(2 * [" ".join(WORDS)], 310, special_tokens=specials)
        model = json.loads(built.to_str())["model"]
        name = "Llama" if is_llama else "GPT2" if kind == "gpt2" else "Roberta"
        merges = list(map(tuple, model["merges"]))
        tokenizer = getattr(transformers, f"{name}Tokenizer")(model["vocab"], merges)
    tokenizer.save_pretrained(folder)


def write_folder(kind, folder):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS[kind])
    randomised(auto_class(kind).from_config(config)).save_pretrained(folder)
    write_tokenizer(kind, folder)
    return folder
