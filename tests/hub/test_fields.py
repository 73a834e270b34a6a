"""Each field of a folder is changed in turn. One that matters must be followed or named.

The fields come from Transformers' own classes, so a new one fails here until it has a value to try.
"""

import dataclasses
import functools
import inspect
import json
import shutil

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError, hub
from nlm_jax.config.run import DecodeConfig
from nlm_jax.hub import generation
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.tokenizers import Tokenizer
from tests import helpers
from tests.hub import peers

pytestmark = pytest.mark.peer
IDS = np.array([[0, 9, 14, 1, 8, 21, 13, 7, 9, 14, 11, 6]])
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 16, "rope_theta": 50.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 16, "truncate": False}
# For the fields whose type does not say what else they could be.
OF_MODELS = {
    **{
        key: ["relu", "mish"]
        for key in (
            "hidden_act",
            "activation",
            "activation_function",
            "hidden_activation",
            "classifier_activation",
            "pooler_hidden_act",
        )
    },
    "feed_forward_proj": ["gated-gelu", "silu"],
    "dense_act_fn": ["gelu"],
    "rope_parameters": [
        LLAMA_3,
        LINEAR,
        YARN,
        {"full_attention": YARN, "sliding_attention": LINEAR},
        {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0},
    ],
    **{key: [0.5] for key in ("final_logit_softcapping", "attn_logit_softcapping", "norm_eps")},
    **{key: [5] for key in ("forced_eos_token_id", "bos_token_id")},
    "mlp_only_layers": [[1]],
    "no_rope_layers": [[0, 1, 1]],
    "pos_att_type": [["c2p"]],
    "classifier_pooling": ["cls"],
    "layer_types": [["full_attention"] * 3, peers.MIXED[1:] + peers.MIXED[:1]],
    "sliding_window": [3],
    "is_causal": [False, True],
    "is_gated_act": [True],
    "scale_decoder_outputs": [False],
    "tie_word_embeddings": [False, True],
    "n_inner": [24],
    "pad_token_id": [9],
    "relative_attention_max_distance": [6],
    **{key: [0.5] for key in ("layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps")},
    "classifier_dropout": [0.5],
    "summary_type": ["mean"],
    "summary_activation": ["tanh"],
}
OF_HEADS_AND_STORAGE = {"architectures", "id2label", "label2id", "problem_type", "dtype"}
OF_HEADS_AND_STORAGE |= {"transformers_version", "return_dict"}
UNDECLARED = ["layer_types", "is_causal", "sliding_window", "tie_word_embeddings"]
UNDECLARED += ["dense_act_fn", "is_gated_act", "scale_decoder_outputs"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return functools.cache(lambda kind: peers.write_folder(kind, tmp_path_factory.mktemp(kind)))


def edited(folder, name, changes, scratch):
    """A copy, in which None deletes a field."""
    shutil.rmtree(scratch / "edited", ignore_errors=True)
    path = shutil.copytree(folder, scratch / "edited") / name
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in fields.items() if changes.get(k, 0) is not None}))
    return path.parent


def other_values(config, field):
    if field in OF_MODELS:
        return OF_MODELS[field]
    value = getattr(config, field)
    assert isinstance(value, int | float), f"{field} needs a value to try"
    return [not value] if isinstance(value, bool) else [2 * value or 1]


def their_logits(kind, folder):
    """Where the weights no longer fit the config, new ones are drawn."""
    import torch

    load = peers.auto_class(kind).from_pretrained
    model, loading = load(folder, ignore_mismatched_sizes=True, output_loading_info=True)
    if loading["missing_keys"] or loading["mismatched_keys"]:
        stated = (folder / "config.json").read_bytes()
        peers.randomised(model).save_pretrained(folder)
        (folder / "config.json").write_bytes(stated)
    ids = torch.tensor(IDS)
    with torch.no_grad():
        return model(
            ids, **{"decoder_input_ids": ids} if peers.has_source(kind) else {}
        ).logits.numpy()


def our_logits(kind, folder):
    model = nlm_jax.load(folder, settings={"mesh.data": 1})
    if kind not in peers.ENCODERS:
        return helpers.run(model.module, *[IDS] * (1 + peers.has_source(kind)))
    if model.task != "mlm":
        model("[MASK]")
    return helpers.run(
        model.module.word_head, helpers.run(model.encoder, IDS), model.encoder.embeddings
    )


@pytest.mark.parametrize("kind", PUBLISHED)
def test_each_field_of_the_config(kind, base, tmp_path):
    import transformers

    config, usual = (
        transformers.AutoConfig.from_pretrained(base(kind)),
        their_logits(kind, base(kind)),
    )
    np.testing.assert_allclose(our_logits(kind, base(kind)), usual, atol=2e-4)
    fields = {field.name for field in dataclasses.fields(config)} - OF_HEADS_AND_STORAGE
    followed = []
    for field in sorted({*fields, *config.attribute_map, *UNDECLARED}):
        for value in other_values(config, field):
            folder = edited(base(kind), "config.json", {field: value}, tmp_path)
            try:
                expected = their_logits(kind, folder)
            except Exception:  # Transformers cannot run it either.
                continue
            if expected.shape == usual.shape and np.abs(expected - usual).max() < 1e-5:
                continue
            try:
                found = our_logits(kind, folder)
            except NlmError as error:
                assert field in str(error), f"{field}={value}"
            else:
                np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=f"{field}={value}")
                followed.append(field)
    assert len(followed) >= 6


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% generation %}{{ m | tojson(ensure_ascii=False) }}"
    "{% endgeneration %}{{ eos_token }}{{ pad_token }}{% endfor %}"
)
OF_TOKENIZERS = {
    **{
        key: [True, False, None]
        for key in (
            *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
            *("trim_offsets", "legacy", "use_default_system_prompt", "split_special_tokens"),
            *("clean_up_tokenization_spaces", "add_bos_token", "add_eos_token"),
        )
    },
    **{f"{name}_token": ["film", None] for name in ("bos", "eos", "cls", "sep", "pad", "mask")},
    "unk_token": [None],
    "truncation_side": ["left"],
    "padding_side": ["left"],
    "model_max_length": [7],
    "model_input_names": [["input_ids", "attention_mask"]],
    "additional_special_tokens": [["<new>"]],
    "extra_special_tokens": [["<new>"]],
    "tokenizer_class": ["PreTrainedTokenizerFast", None],
    "errors": ["ignore"],
    "extra_ids": [100],
    "split_by_punct": [True],
    "unk_id": [1],
}
TEXTS = ["The café was GREAT . 大型 film", "a</s>film [SEP] <mask> <new> it"]
MESSAGES = [{"role": "user", "content": "<café>"}]


def their_tokens(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pair = tokenizer(*TEXTS)
    return {
        "ids": tokenizer(TEXTS)["input_ids"],
        "cut": tokenizer(TEXTS[0], truncation=True, max_length=5)["input_ids"],
        "limit": tokenizer(TEXTS[0], truncation=True)["input_ids"],
        "pair": pair["input_ids"],
        "types": pair.get("token_type_ids", [0] * len(pair["input_ids"])),
        "text": tokenizer.decode(
            tokenizer("it was great .")["input_ids"], skip_special_tokens=True
        ),
        "chat": tokenizer.apply_chat_template(MESSAGES, tokenize=False),
    }


def our_tokens(folder):
    tokenizer = Tokenizer.load(folder)
    return {
        "ids": list(map(tokenizer.encode, TEXTS)),
        "cut": tokenizer.batch(TEXTS[:1], max_length=5)["ids"][0].tolist(),
        "limit": tokenizer.batch(TEXTS[:1])["ids"][0].tolist(),
        "pair": tokenizer.encode(*TEXTS),
        "types": tokenizer.batch(TEXTS[:1], TEXTS[1:], 99)["types"][0].tolist(),
        "text": tokenizer.decode(tokenizer.encode("it was great .")),
        "chat": tokenizer.chat(MESSAGES, reply=False),
    }


# Marian's has no tokenizer.json, and is compared in test_generative_parity.py.
@pytest.mark.parametrize("kind", [kind for kind in PUBLISHED if kind != "marian"])
def test_each_field_of_the_tokenizers_config(kind, base, tmp_path):
    import transformers

    own = type(transformers.AutoTokenizer.from_pretrained(base(kind)))
    fields = {name for name in inspect.signature(own.__init__).parameters if name[0] != "_"}
    assert (
        fields - {"self", "args", "kwargs", "vocab", "merges", "vocab_file"} <= OF_TOKENIZERS.keys()
    )
    differing, outcomes = {}, set()
    for field, values in OF_TOKENIZERS.items():
        for value in values:
            changes = {"chat_template": TEMPLATE, field: value}
            folder = edited(base(kind), "tokenizer_config.json", changes, tmp_path)
            expected, found = their_tokens(folder), our_tokens(folder)
            outcomes.add(str(expected))
            if found != expected:
                differing[field, value and str(value)] = [
                    (key, found[key], expected[key]) for key in found if found[key] != expected[key]
                ]
    assert (differing, len(outcomes) > 6) == ({}, True)


def their_new_tokens(kind, folder, prompt, beams):
    import torch

    ids, model = torch.tensor([prompt]), peers.auto_class(kind).from_pretrained(folder)
    search = {"num_beams": beams, "early_stopping": "never"} if beams > 1 else {}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, **search)
    return out[0, 1 if peers.has_source(kind) else len(prompt) :].tolist()


def our_new_tokens(folder, prompts, beams):
    model = nlm_jax.load(folder, settings={"mesh.data": 1})
    opened = hub.open_model(str(folder))
    opened.tokenizer._backend.add_tokens(
        [f"<{n}>" for n in range(peers.SIZES["vocab_size"] - opened.tokenizer.vocab_size)]
    )
    writer = TextGenerator(opened, model.module, 40)
    return writer.results(prompts, DecodeConfig(max_new_tokens=10, beams=beams))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "t5", "bart"])
def test_each_constraint_on_generation(kind, base, tmp_path):
    prompts = [IDS[0].tolist(), [9]]
    usual = [their_new_tokens(kind, base(kind), prompt, 1) for prompt in prompts]
    first, second, third = usual[0][:3]
    changes = [
        {"suppress_tokens": [first], "begin_suppress_tokens": usual[1][:1]},
        {"bad_words_ids": [[second, third], usual[1][:1]], "forced_eos_token_id": 5},
        {"renormalize_logits": True, "no_repeat_ngram_size": 1, "forced_bos_token_id": 5},
        {"no_repeat_ngram_size": 2, "decoder_start_token_id": 7},
        {"eos_token_id": [first, usual[1][0]], "min_new_tokens": 2},
        {"eos_token_id": usual[1][0], "min_length": 4, "repetition_penalty": 3.0},
    ]
    assert {*generation.CONSTRAINTS} <= {field for some in changes for field in some}
    together = [(functools.reduce(dict.__or__, changes[:4]), 3)] * (kind in ("gpt2", "t5"))
    for some, beams in [*((some, 1) for some in changes), *together]:
        folder = edited(base(kind), "generation_config.json", some, tmp_path)
        expected = [their_new_tokens(kind, folder, prompt, beams) for prompt in prompts]
        assert our_new_tokens(folder, prompts, beams) == expected, some


def test_every_other_field_of_generation_is_named_or_has_no_effect(base, tmp_path, capsys):
    import transformers

    fields = set(vars(transformers.GenerationConfig())) - {
        *generation.CONSTRAINTS,
        *generation.TOKENS,
    }
    silent = set()
    for field in fields:
        changes = {"do_sample": True, "num_beams": 2, field: 7}
        folder = hub.open_model(
            str(edited(base("gpt2"), "generation_config.json", changes, tmp_path))
        )
        try:
            said = folder.constraints and capsys.readouterr().err
        except NlmError as error:
            said = str(error)
        if field not in said:
            silent.add(field)
    of_speed_or_form = "cache", "output", "return", "assistant", "compile", "memory", "version"
    of_speed_or_form += (
        "mtp",
        "lookup",
        "matching",
        "lookbehind",
        "speculation",
        "batching",
        "prefill",
    )
    assert {f for f in silent if f[0] != "_" and not any(w in f for w in of_speed_or_form)} == {
        "remove_invalid_values"
    }


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_an_unknown_field_is_reported(name, base, tmp_path, capsys):
    assert hub.open_model(str(base("llama"))).constraints and not capsys.readouterr().err.count(
        "unknown"
    )
    assert hub.open_model(str(edited(base("llama"), name, {"brand_new": 3}, tmp_path))).constraints
    assert "brand_new" in capsys.readouterr().err
