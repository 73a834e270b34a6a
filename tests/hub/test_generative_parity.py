"""Our decoders and encoder-decoders beside Transformers' on the same inputs."""

import json
from pathlib import Path

import numpy as np
import pytest

import nlm_jax
from nlm_jax import hub
from nlm_jax.config.run import DecodeConfig
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.tokenizers import train_tokenizer
from tests import helpers
from tests.helpers import run
from tests.hub import peers

pytestmark = pytest.mark.peer

ONE_DEVICE = {"mesh.data": 1}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"
)
SIZES = {"vocab_size": 280, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 50.0}
T5 = {"d_kv": 6, "d_ff": 24, "decoder_start_token_id": 0, "relative_attention_max_distance": 32}
T5 |= {"num_decoder_layers": 2}
RANDOM = {
    "gpt2": ("gpt2", {}),
    "llama-3": ("llama", LLAMA | {"head_dim": 12, "rope_parameters": LLAMA_3}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 4, "tie_word_embeddings": True}),
    "t5": ("t5", T5 | {"num_decoder_layers": 1}),
    "t5-1.1": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}


def theirs_from(folder):
    import transformers

    translates = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not loading["missing_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def write_random(name, folder):
    import torch
    import transformers

    model_type, options = RANDOM[name]
    config = transformers.AutoConfig.for_model(
        model_type, eos_token_id=3, bos_token_id=2, **SIZES, **options
    )
    kind = (
        transformers.AutoModelForSeq2SeqLM
        if model_type == "t5"
        else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = kind.from_config(config)
    if name == "t5-1.1":
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    for path, parameter in model.named_parameters():
        parameter.data = (parameter.ndim == 1) + 0.4 * torch.randn_like(parameter)
        if path.endswith("Attention.q.weight"):  # T5 keeps attention's 1 / sqrt(d) in its weights
            parameter.data /= config.d_kv**0.5
    model.save_pretrained(folder)
    tokenizer = train_tokenizer("byte-bpe", helpers.story(50), 280)
    tokenizer.framed("end" if model_type == "t5" else "start").save(folder)
    return folder


def assert_same_logits(ours, theirs, ids):
    import torch

    inputs = [np.array([ids])] * (1 + (ours.task == "translate"))
    names = ["input_ids", "decoder_input_ids"][: len(inputs)]
    with torch.no_grad():
        expected = theirs(**{name: torch.tensor(x) for name, x in zip(names, inputs, strict=True)})
    expected = expected.logits.numpy()
    assert np.abs(run(ours.module, *inputs) - expected).max() < 1e-4 * np.abs(expected).max()


def their_new_tokens(theirs, ids, count, **options):
    import torch

    ids = torch.tensor([ids])
    mask = torch.ones_like(ids)
    out = theirs.generate(
        ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **options
    )
    return out[0, 1 if theirs.config.is_encoder_decoder else ids.shape[1] :].tolist()


@pytest.mark.parametrize("name", RANDOM)
def test_random_models_give_the_same_logits_greedy_tokens_and_saved_folder(name, tmp_path):
    theirs, _ = theirs_from(write_random(name, tmp_path / "theirs"))
    ours, folder = (
        nlm_jax.load(tmp_path / "theirs", settings=ONE_DEVICE),
        hub.open_model(str(tmp_path / "theirs")),
    )
    ids = np.random.default_rng(0).integers(4, 280, 50).tolist()
    assert_same_logits(ours, theirs, ids)
    prompts, writer = [ids[:15], ids[20:23]], TextGenerator(folder, ours.module, 64)
    expected = [their_new_tokens(theirs, prompt, 12) for prompt in prompts]
    assert writer.results(prompts, DecodeConfig(max_new_tokens=12)) == expected

    hub.save(folder, ours.module, tmp_path / "saved", {})
    assert_same_logits(ours, theirs_from(tmp_path / "saved")[0], ids)
    assert_same_logits(nlm_jax.load(tmp_path / "saved", settings=ONE_DEVICE), theirs, ids)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("openai-community/gpt2", ["The Transformer architecture is", "Dónde está 🙂"]),
        ("google-t5/t5-small", ["translate English to German: Where is the library?", "cola: Ok."]),
        ("google/flan-t5-small", ["What is the capital of France?", "Write a line about rain."]),
        pytest.param(
            "EleutherAI/pythia-70m",
            ["The Transformer architecture is", "def  f(x):\n    return café"],
            marks=pytest.mark.unlisted,
        ),
    ],
    ids=["gpt2", "t5-small", "flan-t5-small", "pythia-70m"],
)
def test_published_models_give_the_same_logits_and_text(name, prompts):
    (theirs, tokenizer), ours = theirs_from(name), nlm_jax.load(name, settings=ONE_DEVICE)
    encoded = tokenizer(prompts)["input_ids"]
    assert [ours.tokenizer.encode(prompt) for prompt in prompts] == encoded
    assert_same_logits(ours, theirs, encoded[0])
    for beams in (1, 4) if "t5-small" in name and "flan" not in name else (1,):
        options = {"num_beams": beams, "early_stopping": "never"} if beams > 1 else {}
        new = [their_new_tokens(theirs, ids, 16, **options) for ids in encoded]
        expected = [
            {"text": text} for text in tokenizer.batch_decode(new, skip_special_tokens=True)
        ]
        assert (
            ours(prompts, settings={"decode.max_new_tokens": 16, "decode.beams": beams}) == expected
        )


def assert_same_reply(name):
    (theirs, tokenizer), ours = theirs_from(name), nlm_jax.load(name, settings=ONE_DEVICE)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.tokenizer.encode_bare([ours.tokenizer.chat(messages)]) == [ids]
    assert_same_logits(ours, theirs, ids)
    reply = tokenizer.decode(their_new_tokens(theirs, ids, 16), skip_special_tokens=True)
    assert ours(messages[0]["content"], settings={"decode.max_new_tokens": 16})["text"] == reply


def test_a_model_fine_tuned_on_conversations_replies_as_in_transformers(tmp_path):
    start = write_random("llama-3", tmp_path / "start")
    helpers.edit_json(
        start / "tokenizer_config.json", chat_template=TEMPLATE, split_special_tokens=False
    )
    chats = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
        for a, b in helpers.reviews(8)
    ]
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": c}) + "\n" for c in chats)
    )
    helpers.train(
        start,
        tmp_path / "chats.jsonl",
        tmp_path / "run",
        {"train.steps": 2, "data.eval_share": 0},
        "lm",
    )
    assert_same_reply(tmp_path / "run/model")


@pytest.mark.parametrize(
    ("start", "task", "model_type"),
    [
        ("nanogpt", "lm", "gpt2"),
        ("llama-tiny", "lm", "llama"),
        ("t5", "translate", "t5"),
        ("transformer-tiny", "translate", "marian"),
    ],
)
def test_transformers_writes_our_text_from_a_model_that_we_trained(
    start, task, model_type, reviews, tmp_path
):
    settings = {"train.steps": 20}
    if start != "t5":
        settings |= helpers.SMALL | {"tokenizer.name": "unigram"}
    else:
        start, settings["data.prefix"] = write_random(start, tmp_path / "start"), "is it "
    ours = helpers.train(start, reviews, tmp_path / "run", settings, task)
    theirs, tokenizer = theirs_from(tmp_path / "run/model")
    assert theirs.config.model_type == model_type
    # The scores in the log are from before saving, which reorders a Marian model's dimensions.
    assert ours.results["loss"] == pytest.approx(
        helpers.logged(tmp_path / "run")[-1]["eval_loss"], abs=1e-4
    )
    ids = tokenizer(settings.get("data.prefix", "") + "the film")["input_ids"]
    assert_same_logits(ours, theirs, ids)
    new, before = their_new_tokens(theirs, ids, 8), ids if task == "lm" else []
    text = ours("the film", settings={"decode.max_new_tokens": 8})["text"]
    assert "the film" * (task == "lm") + text == tokenizer.decode(
        before + new, skip_special_tokens=True
    )


@pytest.mark.hub
@pytest.mark.unlisted
def test_smollm2_replies_as_in_transformers():
    assert_same_reply("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.hub
@pytest.mark.unlisted
def test_smollm3s_lowest_layers_give_transformers_logits(tmp_path):
    """Two of these eight layers have no positions. All 36 would need over 24 GB on a CPU."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.jinja"]
    whole = Path(snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=patterns))
    for file in whole.iterdir():
        if file.name not in ("config.json", "generation_config.json"):
            (tmp_path / file.name).symlink_to(file)
    config = json.loads((whole / "config.json").read_text())
    config |= {name: config[name][:8] for name in ("layer_types", "no_rope_layers")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 8}))
    (theirs, tokenizer), ours = theirs_from(tmp_path), nlm_jax.load(tmp_path, settings=ONE_DEVICE)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.tokenizer.encode_bare([ours.tokenizer.chat(messages)]) == [ids]
    assert_same_logits(ours, theirs, ids[-24:])


@pytest.mark.parametrize("kind", ["bart", "marian"])
def test_a_translator_learns_the_targets_that_transformers_would_give_it(kind, tmp_path):
    theirs, tokenizer = theirs_from(peers.write_folder(kind, tmp_path))
    sources = [">>de<< the film was great"[7 * (kind == "bart") :], "a dull  plot"]
    targets = ["taerg saw mlif eht", "tolp llud a"]
    data = helpers.write_csv(
        tmp_path / "a.csv", [("source", "target"), *zip(sources, targets, strict=True)]
    )
    inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    scores = nlm_jax.load(tmp_path, settings=ONE_DEVICE).evaluate(data)
    assert scores["loss"] == pytest.approx(theirs(**inputs).loss.item(), abs=1e-4)


@pytest.mark.hub
@pytest.mark.slow
def test_bart_large_cnn_writes_transformers_summary():
    name, text = (
        "facebook/bart-large-cnn",
        "The river rose by two metres overnight, and the town closed its bridge.",
    )
    theirs, tokenizer = theirs_from(name)
    ids = tokenizer.encode(text)
    new = their_new_tokens(theirs, ids, 12, num_beams=1)
    ours = nlm_jax.load(name, settings=ONE_DEVICE)
    assert_same_logits(ours, theirs, ids)
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert ours(text, settings={"decode.max_new_tokens": 12})["text"] == expected
