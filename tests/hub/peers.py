"""A tiny folder of each architecture as Transformers saves it, with its own kind of tokenizer."""

import io
import json

import tokenizers

from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.tokenizers.classes import BY_MODEL_TYPE
from tests import helpers

WORDS = [*helpers.VOCABULARY[5:], "The", "cafe", "café", "大", "型", "##型"]
# By our own names, so that a new architecture needs no entry here. No two sizes are alike.
SIZES = {"vocab_size": 322, "layers": 3, "width": 24, "heads": 4, "feed_forward_width": 20}
SIZES |= {"key_value_heads": 2, "head_width": 10, "max_positions": 42, "embedding_width": 14}
SIZES |= {"score_width": 7, "experts": 6, "experts_per_token": 2, "decoder_layers": 2, "window": 4}
TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
MIXED = [f"{kind}_attention" for kind in ("sliding", "full", "sliding")]
DECODER = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 18}
DECODER |= {"decoder_start_token_id": 2, "forced_eos_token_id": None, "scale_embedding": True}
# What only some architectures have. These take the paths that their published models take.
OPTIONS = {
    "deberta-v2": {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_buckets": 8}
    | {"max_relative_positions": 11, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
    | {"position_biased_input": False},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "local_rope_theta": 30.0}
    | {
        "global_rope_theta": 90.0,
        "classifier_pooling": "mean",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma3_text": {"sliding_window": 4, "layer_types": MIXED, "rope_local_base_freq": 30.0}
    | {"rope_theta": 90.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "gpt_neox": {"hidden_size": 32, "rotary_pct": 0.5, "rotary_emb_base": 50},
    "phi3": {"partial_rotary_factor": 0.6, "original_max_position_embeddings": 42},
    "smollm3": {"no_rope_layer_interval": 2},
    "marian": DECODER,
    "bart": DECODER,
    "t5": {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    | {"relative_attention_num_buckets": 8},
}
OPTIONS["mt5"] = OPTIONS["t5"]
ENCODERS = [kind for kind, table in PUBLISHED.items() if table.family == "encoder"]
GENERATORS = [kind for kind in PUBLISHED if kind not in ENCODERS]
CLASSES = {
    "encoder": "MaskedLM",
    "decoder": "CausalLM",
    "encoder-decoder": "Seq2SeqLM",
    "mlm": "MaskedLM",
    "classify": "SequenceClassification",
    "regress": "SequenceClassification",
    "tag": "TokenClassification",
    "answer": "QuestionAnswering",
    "choose": "MultipleChoice",
}


def has_source(kind):
    return PUBLISHED[kind].family == "encoder-decoder"


def auto_class(kind, task=None):
    import transformers

    return getattr(transformers, f"AutoModelFor{CLASSES[task or PUBLISHED[kind].family]}")


def opened(kind, folder, task=None):
    """In Transformers, which must find every tensor, and no other."""
    model, loading = auto_class(kind, task).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def randomised(model):
    """No parameter is left at a 0 or 1 that would hide a mix-up."""
    import torch

    torch.manual_seed(0)
    kind = model.config.model_type
    for name, parameter in model.named_parameters():
        if kind == "marian" and "embed_positions" in name:  # its sinusoids, which are not saved
            continue
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        middle = is_scale * (1 - PUBLISHED[kind].norm_offset)
        parameter.data = middle + 0.3 * torch.randn_like(parameter)
        if name.endswith("Attention.q.weight"):  # T5 keeps attention's 1 / sqrt(d) in its weights.
            parameter.data /= model.config.d_kv**0.5
    if kind == "marian":
        model.final_logits_bias.normal_()
    return model.eval()


def write_spm(path, texts, **options):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(index) for index in range(len(processor))]


def write_tokenizer(kind, folder):
    import transformers

    name = BY_MODEL_TYPE.get(kind, "Llama" if kind in GENERATORS else "Roberta")
    own = getattr(transformers, f"{'DistilBert' if kind == 'distilbert' else name}Tokenizer")
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if name in ("Bert", "MPNet"):
        first = helpers.VOCABULARY[:5] if name == "Bert" else [*specials, "[UNK]"]
        tokenizer = own({word: n for n, word in enumerate(first + WORDS)}, do_lower_case=False)
    elif name in ("XLMRoberta", "Camembert", "DebertaV2", "T5"):
        first = {"T5": ["<pad>", "</s>", "<unk>"], "DebertaV2": helpers.VOCABULARY[:5]}
        pieces = [*first.get(name, specials[:4]), "▁", *(f"▁{word}" for word in WORDS), *WORDS]
        tokenizer = own(vocab=[(piece, -1.0) for piece in pieces])
    elif name == "Marian":
        texts = [text for text, _ in helpers.reviews(50)]
        sides = {"source": [*texts, " ".join(WORDS)], "target": [text[::-1] for text in texts]}
        pieces = [p for side in sides for p in write_spm(folder / f"{side}.spm", sides[side])]
        ids = {
            piece: n for n, piece in enumerate(dict.fromkeys([*specials[:4], ">>de<<", *pieces]))
        }
        (folder / "vocab.json").write_text(json.dumps(ids))
        tokenizer = own(
            *(str(folder / file) for file in ("source.spm", "target.spm", "vocab.json"))
        )
    else:
        in_bytes = name not in ("Llama", "Gemma")
        built = (
            tokenizers.ByteLevelBPETokenizer()
            if in_bytes
            else tokenizers.SentencePieceBPETokenizer()
        )
        specials += ["<bos>", "<eos>"] if name == "Gemma" else ["<|endoftext|>"]
        built.train_from_iterator(2 * [" ".join(WORDS)], 310, special_tokens=specials)
        model = json.loads(built.to_str())["model"]
        tokenizer = own(model["vocab"], list(map(tuple, model["merges"])))
    tokenizer.save_pretrained(folder)


def config_of(kind, **changes):
    import transformers

    sizes = {key: SIZES[field] for field, key in PUBLISHED[kind].keys.items() if field in SIZES}
    return transformers.AutoConfig.for_model(
        kind, **sizes | TOKENS | OPTIONS.get(kind, {}) | changes
    )


def write_folder(kind, folder, task=None, **changes):
    labels = {"classify": 3, "tag": 3, "regress": 1}
    changes |= {"num_labels": labels[task]} if task in labels else {}
    randomised(auto_class(kind, task).from_config(config_of(kind, **changes))).save_pretrained(
        folder
    )
    write_tokenizer(kind, folder)
    return folder
