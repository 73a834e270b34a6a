"""LoRA adapters, to and from PEFT."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.parameters import split_parameters
from tests import helpers
from tests.hub import peers

IDS = np.array([[0, 9, 14, 8, 21, 13, 7, 9, 14, 11, 2]])
ONE_DEVICE = {"mesh.data": 1}
LORA = {"train.steps": 3, "train.lora_rank": 2, "train.lora_alpha": 6, "data.eval_share": 0}
LORA |= {"optim.lr": 0.05}


def their_logits(model):
    import torch

    ids = torch.tensor(IDS)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, **more).logits


def our_logits(model):
    return helpers.run(model.module, *[IDS] * (1 + (model.task == "translate")))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "task", "targets"),
    [
        ("bert", "classify", ["all"]),
        ("modernbert", "classify", ["query", "value", "up"]),
        ("gpt2", "lm", ["key", "down"]),
        ("gpt_neox", "lm", ["query", "value"]),
        ("phi3", "lm", ["key", "value", "up"]),
        ("qwen3_moe", "lm", ["all"]),
        ("bart", "translate", ["value"]),
    ],
)
def test_peft_and_we_get_the_trained_model_from_its_adapter(kind, task, targets, reviews, tmp_path):
    import peft

    base = peers.write_folder(kind, tmp_path / "base")
    ours = helpers.train(
        base, reviews, tmp_path / "run", LORA | {"train.lora_targets": targets}, task
    )
    adapter, expected = tmp_path / "run/adapter", our_logits(ours)
    theirs = peers.auto_class(kind, task if task == "classify" else None).from_pretrained(base)
    assert np.abs(their_logits(theirs).numpy() - expected).max() > 0.01
    assert_allclose(
        their_logits(peft.PeftModel.from_pretrained(theirs, adapter)), expected, atol=2e-4
    )
    again = nlm_jax.load(adapter, settings=ONE_DEVICE)
    assert_allclose(our_logits(again), expected, atol=2e-4)
    assert (again.task, again.labels) == (task, ours.labels)
    stated = json.loads((adapter / "adapter_config.json").read_text())
    assert (stated["r"], stated["lora_alpha"]) == (2, 6)


def write_their_adapter(kind, task_type, tmp_path, **options):
    import peft
    import torch

    base, is_classifier = peers.write_folder(kind, tmp_path / "base"), task_type == "SEQ_CLS"
    model = peers.auto_class(kind, "classify" if is_classifier else None).from_pretrained(
        base, num_labels=3
    )
    config = peft.LoraConfig(task_type=task_type, r=3, lora_alpha=5, **options)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(0)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data = 0.3 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "task_type", "options"),
    [
        ("qwen2", "CAUSAL_LM", {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        ("gemma3_text", "CAUSAL_LM", {"modules_to_save": ["embed_tokens"]}),
        ("gemma3_text", "CAUSAL_LM", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", "SEQ_CLS", {"fan_in_fan_out": True}),
        (
            "roberta",
            "SEQ_CLS",
            {"rank_pattern": {"value": 2}, "alpha_pattern": {"1.attention.self.query": 9}},
        ),
    ],
)
def test_an_adapter_that_peft_made_gives_its_logits(kind, task_type, options, tmp_path):
    theirs = write_their_adapter(kind, task_type, tmp_path, **options)
    ours = nlm_jax.load(tmp_path / "adapter", settings=ONE_DEVICE)
    assert_allclose(our_logits(ours), their_logits(theirs), atol=2e-4)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("options", "named"),
    [({"use_dora": True}, "use_dora"), ({"target_modules": ["embed_tokens"]}, "lora_embedding_A")],
)
def test_an_adapter_that_is_more_than_lora_is_refused_by_name(options, named, tmp_path):
    write_their_adapter("llama", "CAUSAL_LM", tmp_path, **options)
    with pytest.raises(NlmError, match=named):
        nlm_jax.load(tmp_path / "adapter")


def test_a_base_in_bfloat16_stays_so_and_its_adapter_knows_it(trained, reviews, tmp_path):
    nlm_jax.load(trained).save(base := tmp_path / "base", dtype="bfloat16")
    settings = LORA | {"model.name": str(base), "data.train": str(reviews)} | ONE_DEVICE
    held = split_parameters(helpers.planned("classify", settings).module)[1]
    assert {name for name, array in held.items() if array.dtype == jnp.bfloat16} == {
        name for name in held if name.startswith("encoder.") and name.endswith(("kernel", "tokens"))
    }
    ours = helpers.train(base, reviews, tmp_path / "run", LORA)
    before, after = load_file(base / "model.safetensors"), helpers.saved_weights(tmp_path / "run")
    changed = {name.split(".")[-2] for name in after if (after[name] != before[name]).any()}
    assert changed == {"query", "value", "dense", "classifier"}
    again = nlm_jax.load(tmp_path / "run/adapter", settings=ONE_DEVICE)
    assert_allclose(our_logits(again), our_logits(ours), atol=1e-5)

    ours.save(base, overwrite=True)
    with pytest.raises(NlmError, match="trained over other weights"):
        nlm_jax.load(tmp_path / "run/adapter")
