"""A loaded model that answers many calls, and its export."""

import json
import logging
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import nlm_jax
from nlm_jax.hub import saving
from tests import helpers

RELEASED = Path(__file__).parents[1] / "released/format-1"


def compilations(caplog, calls):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        caplog.clear()
        calls()
    return [record.message[:60] for record in caplog.records if "Compiling" in record.message]


@pytest.mark.slow
def test_after_a_warm_up_no_call_of_any_length_or_number_compiles(trained, caplog):
    model, draws = nlm_jax.load(trained, settings={"mesh.data": 1}), np.random.default_rng(0)
    assert compilations(caplog, model.warm_up)

    def calls():
        for count, most in [*((1, words) for words in range(1, 70)), (3, 9), (40, 60), (9000, 4)]:
            texts = ["film " * words for words in [most, *draws.integers(0, most, count - 1)]]
            model(texts), model.embed(texts)

    assert compilations(caplog, calls) == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["decoder", "encoder-decoder"])
def test_after_a_warm_up_no_prompt_compiles(family, caplog):
    settings = {"mesh.data": 1, "decode.max_new_tokens": 20, "data.max_length": 32}
    model = nlm_jax.load(RELEASED / family / "model", settings=settings)
    model.warm_up()
    prompts = [("the film " * 4)[:length] for length in range(1, 30)]
    assert compilations(caplog, lambda: [model(prompt) for prompt in prompts]) == []


def test_a_module_that_is_trained_in_place_after_a_call_predicts_with_its_new_weights(trained):
    model = nlm_jax.load(trained, settings={"mesh.data": 1})
    before, blocks = model.embed("a great film"), model.encoder.stack.blocks
    halve = jax.jit(lambda state: jax.tree.map(lambda a: a / 2, state), donate_argnums=0)
    nnx.update(blocks, halve(nnx.state(blocks)))
    expected = model.encoder(np.array([model.tokenizer.encode("a great film")]))[0].mean(0)
    assert_allclose(model.embed("a great film"), expected, atol=1e-5)
    assert np.abs(before - expected).max() > 0.01


def test_a_later_call_does_not_split_the_module_again(trained, monkeypatch):
    model = nlm_jax.load(trained)
    first = model("a great film"), model.embed("a great film")
    monkeypatch.setattr(nnx, "split", None)
    assert model("a great film") == first[0]
    assert (model.embed("a great film") == first[1]).all()


@pytest.fixture
def in_shards(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 4000)
    nlm_jax.load(trained, settings={"mesh.fsdp": 2}).save(tmp_path / "m", dtype="bfloat16")
    return tmp_path / "m"


def test_an_export_goes_in_shards_and_in_the_dtype_asked_for(in_shards, trained):
    index = json.loads((in_shards / "model.safetensors.index.json").read_text())
    files = {name: load_file(in_shards / name) for name in index["weight_map"].values()}
    assert len(files) > 2
    assert all(sum(t.nbytes for t in file.values()) <= 4000 for file in files.values())
    for name, whole in helpers.saved_weights(trained).items():
        stored = files[index["weight_map"][name]][name]
        assert stored.tobytes() == whole.astype(jax.numpy.bfloat16).tobytes()
    assert nlm_jax.load(in_shards)("a great film")["label"] == "positive"


@pytest.mark.peer
def test_transformers_opens_the_shards(in_shards):
    import torch
    from transformers import AutoModelForSequenceClassification

    ours, theirs = (
        nlm_jax.load(in_shards),
        AutoModelForSequenceClassification.from_pretrained(in_shards),
    )
    ids = np.array([ours.tokenizer.encode("a great film")])
    assert theirs.dtype == torch.bfloat16
    assert_allclose(theirs.float()(torch.tensor(ids)).logits.detach(), ours.module(ids), atol=1e-4)
