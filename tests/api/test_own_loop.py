"""A new head, the user's own loop, and saving: beside Transformers."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError
from tests import helpers
from tests.hub.test_generative_parity import write_random

TEXTS = ["a great film", "the plot was very dull"]


def in_transformers(kind, folder, **more):
    import torch
    import transformers

    model = getattr(transformers, kind).from_pretrained(folder)
    batch = nlm_jax.load(folder).tokenizer.batch(TEXTS)
    inputs = {"input_ids": batch["ids"], "attention_mask": batch["segments"]} | more
    return model(**{name: torch.tensor(a).long() for name, a in inputs.items()})[0].detach().numpy()


def logits(module, batch, **more):
    return np.asarray(nnx.jit(lambda module: module(**batch, **more))(module))


@pytest.mark.peer
def test_the_guides_loop_trains_a_model_that_transformers_opens(tiny_bert, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-loop.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    assert code.count("\n") < 30
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_bert, "google-bert/bert-base-uncased")
    exec(code, names := {})

    batch = names["model"].tokenizer.batch(TEXTS)
    ours = logits(names["module"], batch)
    untrained = nlm_jax.load(tiny_bert, head="classify", labels=["no", "yes"]).module
    assert np.abs(ours - logits(untrained, batch)).max() > 1e-4
    assert_allclose(
        in_transformers("AutoModelForSequenceClassification", "models/mine"), ours, atol=1e-6
    )
    assert nlm_jax.load("models/mine").labels == ("no", "yes")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AutoModel", {}),
        ("AutoModelForTokenClassification", {"head": "tag", "labels": ["O", "B-X", "I-X"]}),
        ("AutoModelForSequenceClassification", {"head": "regress"}),
        ("AutoModelForCausalLM", {}),
    ],
)
def test_a_saved_model_and_given_positions_are_transformers(kind, options, tiny_bert, tmp_path):
    start = write_random("mistral", tmp_path) if "Causal" in kind else tiny_bert
    model = nlm_jax.load(start, **options)
    model = model.with_module(jax.tree.map(lambda array: 1.1 * array, model.module))
    model.save(tmp_path / "saved")
    batch = model.tokenizer.batch(TEXTS)
    positions = 3 + 2 * np.arange(batch["ids"].shape[1])[None]
    theirs = in_transformers(kind, tmp_path / "saved", position_ids=positions)
    ours = logits(model.module, batch, positions=positions)
    read = batch["segments"] == 1 if ours.ndim == 3 else ...
    assert_allclose(ours[read], theirs[read], atol=1e-4 * np.abs(theirs).max())


def test_a_trained_head_is_kept_unless_other_labels_are_given(trained, tmp_path):
    model = nlm_jax.load(trained)
    assert nlm_jax.load(trained, head="classify", labels=model.labels)(TEXTS) == model(TEXTS)
    other = nlm_jax.load(trained, head="classify", labels=[2, 0, 1])
    other.save(tmp_path)
    assert nlm_jax.load(tmp_path)(TEXTS) == other(TEXTS)
    assert (list(other(TEXTS[0])["scores"]), other.results) == (["2", "0", "1"], None)


def test_saving_replaces_only_a_saved_model_and_only_when_asked(trained, tmp_path):
    model, notes = nlm_jax.load(trained), tmp_path / "notes.txt"
    model.save(tmp_path / "saved")
    with pytest.raises(NlmError, match="pass overwrite=True"):
        model.save(tmp_path / "saved")
    model.save(tmp_path / "saved", overwrite=True)
    notes.write_text("mine")
    with pytest.raises(NlmError, match=r"new or empty folder\.$"):
        model.save(tmp_path, overwrite=True)
    assert notes.read_text() == "mine"
    with pytest.raises(NlmError, match="exists already"):
        model.save(trained / "model", overwrite=True)
    assert helpers.saved_weights(trained).keys() == {
        *nlm_jax.load(tmp_path / "saved")._spec.weights.names
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "clasify"}, "Did you mean classify"),
        ({"head": "classify"}, "needs two or more"),
        ({"head": "classify", "labels": ["a", "a"]}, "each once"),
        ({"head": "classify", "labels": {"a", "b"}}, "The labels are a set"),
        ({"head": "regress", "labels": ["a", "b"]}, "has no classes"),
        ({"labels": ["a", "b"]}, "labels go with a head"),
    ],
)
def test_a_head_that_cannot_be_made_is_named(options, message, tiny_bert):
    with pytest.raises(NlmError, match=message):
        nlm_jax.load(tiny_bert, **options)


def test_a_module_of_another_shape_is_refused(tiny_bert):
    two, three = (nlm_jax.load(tiny_bert, head="classify", labels=range(n)) for n in (2, 3))
    with pytest.raises(NlmError, match=r"differs in head\.output\.bias"):
        two.with_module(three.module)


def test_other_layers_are_refused_unless_load_was_given_them(tiny_bert, tmp_path):
    class Halved(nlm_jax.layers.Norm):
        def __call__(self, x):
            return super().__call__(x) / 2

    usual, own = (nlm_jax.load(tiny_bert, head="regress", norm=norm) for norm in (None, Halved))
    with pytest.raises(NlmError, match="other layers or another config"):
        usual.with_module(own.module)
    own.save(tmp_path)
    assert nlm_jax.load(tmp_path, norm=Halved)(TEXTS) == own(TEXTS) != usual(TEXTS)
