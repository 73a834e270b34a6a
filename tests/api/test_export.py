"""ONNX exports, run by ONNX Runtime beside the models that they came from."""

import json

import numpy as np
import pytest
import scipy.special

import nlm_jax
from tests import helpers
from tests.hub import peers

pytestmark = [pytest.mark.onnx, pytest.mark.slow]
ONE_DEVICE = {"mesh.data": 1}
TEXTS = ["great", "the plot is very dull and this film was quite poor", "a lovely book"]


def exported(model, out, *flags):
    result = helpers.nlm("export", model, "--out", out, "--set=mesh.data=1", "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def run(folder, texts, side="right"):
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(**tokenizer.padding | {"direction": side})
    rows = tokenizer.encode_batch(texts)
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(row, own) for row in rows]) for name, own in names.items()}
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.get_outputs()[0].name, session.run(None, inputs)[0]


@pytest.mark.peer
@pytest.mark.parametrize(
    "kind", ["bert", "distilbert", "roberta", "modernbert", "mpnet", "deberta-v2", "qwen3"]
)
def test_an_export_gives_our_probabilities_for_any_batch_and_padding(tmp_path, kind):
    folder = peers.write_folder(kind, tmp_path / "model", "classify")
    exported(folder, out := tmp_path / "out")
    model, labels = (
        nlm_jax.load(folder, settings=ONE_DEVICE),
        json.loads((out / "labels.json").read_text()),
    )
    expected = np.array([[p["scores"][label] for label in labels] for p in model(TEXTS)])
    assert np.ptp(expected, axis=0).max() > 1e-3
    for texts, side in (TEXTS, "right"), (TEXTS, "left"), (TEXTS[:1], "right"):
        name, logits = run(out, texts, side)
        assert name == "logits"
        np.testing.assert_allclose(
            scipy.special.softmax(logits, -1), expected[: len(texts)], atol=1e-4
        )


def test_a_trained_classifier_ships_with_its_card_and_in_int8(trained, tmp_path):
    whole, small = (
        exported(trained, tmp_path / "whole"),
        exported(trained, tmp_path / "small", "--int8"),
    )
    assert whole["largest_difference"] < min(1e-4, small["largest_difference"])
    assert (tmp_path / "small/model.onnx").read_bytes().count(b"MatMulInteger") >= 12
    assert "## Labels" in (tmp_path / "small/README.md").read_text()
    labels = json.loads((tmp_path / "small/labels.json").read_text())
    texts, truth = zip(*helpers.reviews(40, seed=5), strict=True)
    assert [labels[i] for i in run(tmp_path / "small", list(texts))[1].argmax(1)] == list(truth)
    assert (
        "not a new or empty" in helpers.nlm("export", trained, "--out", tmp_path / "whole").stderr
    )


@pytest.mark.peer
def test_a_regressor_of_pairs_a_tagger_and_an_embedder_export(tiny_bert, tmp_path):
    import torch

    for task, texts in ("regress", list(zip(TEXTS, TEXTS[::-1], strict=True))), ("tag", TEXTS):
        folder = peers.write_folder("bert", tmp_path / task, task)
        exported(folder, out := tmp_path / f"{task}-out")
        tokenizer = nlm_jax.load(folder).tokenizer
        batch = (
            tokenizer.batch(*zip(*texts, strict=True))
            if task == "regress"
            else tokenizer.batch(texts)
        )
        with torch.no_grad():
            inputs = [torch.tensor(array).long() for array in batch.values()]
            expected = peers.opened("bert", folder, task)(*inputs).logits.numpy()
        real = batch["segments"] > 0 if task == "tag" else ...
        np.testing.assert_allclose(run(out, texts)[1][real], expected[real], atol=1e-4)

    settings = {"embed.pooling": "max", "embed.normalize": True, "data.prefix": "the "}
    exported(tiny_bert, tmp_path / "vectors", *helpers.as_flags(settings))
    name, vectors = run(tmp_path / "vectors", TEXTS)
    assert name == "embeddings"
    np.testing.assert_allclose(
        vectors, nlm_jax.load(tiny_bert, settings=settings).embed(TEXTS), atol=1e-4
    )


def test_an_export_that_differs_from_its_model_is_not_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("nlm_jax.layers.attention.HIDDEN", 0.0)  # Padding can then be seen.
    result = helpers.nlm("export", trained, "--out", tmp_path / "out")
    assert result.exit_code == 1 and "differs from the model" in result.stderr
    assert list(tmp_path.iterdir()) == []
