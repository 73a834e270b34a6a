"""The RNN translators and ELMo, through the commands."""

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from tests import helpers

pytestmark = pytest.mark.slow
SMALL = {"model.width": 32, "model.dropout": 0, "tokenizer.name": "word", "optim.lr": 1e-2}
SMALL |= {"train.precision": "float32", "mesh.data": 1, "train.eval_every": 1000}


def test_an_rnn_learns_to_reverse_and_its_alignment_shows_it(tmp_path):
    texts = [text for text, _ in helpers.reviews(600)]
    pairs = [(text, " ".join(text.split()[::-1])) for text in texts]
    data = helpers.write_csv(tmp_path / "pairs.csv", [("source", "target"), *pairs])
    settings = SMALL | {"train.steps": 600, "train.batch_size": 32}
    model = nlm_jax.train(
        "translate", model="rnn-bahdanau", data=data, out=tmp_path / "run", settings=settings
    )
    assert model.results["bleu"] > 80
    asked = ["predict", tmp_path / "run", "this film was very dull", "--json"]
    flags = helpers.as_flags({"decode.beams": 3, "decode.alignments": True})
    (found,) = helpers.json_lines(helpers.nlm(*asked, *flags).stdout)
    assert found["text"] == "dull very was film this"
    assert np.argmax(found["alignment"]["weights"], axis=1)[:5].tolist() == [4, 3, 2, 1, 0]
    assert model.embed("a film").shape == (32,)


def test_elmo_learns_both_ways_and_a_classifier_learns_only_its_mix_and_head(reviews, tmp_path):
    lines = [f"{word} {word}s the {word}" for word in helpers.GOOD + helpers.BAD] * 30
    (data := tmp_path / "lines.txt").write_text("\n".join(lines))
    run, settings = tmp_path / "elmo", SMALL | {"train.steps": 400, "train.batch_size": 12}
    elmo = nlm_jax.train("bilm", data=data, out=run, settings=settings)
    # Each way, one of a line's five tokens is a choice among six, and the rest follow from it.
    assert elmo.results["loss"] == pytest.approx(np.log(6) / 5, abs=0.05)
    assert elmo.evaluate(data)["loss"] == pytest.approx(elmo.results["loss"], abs=0.02)
    for layer, is_contextual in ((0, False), (2, True)):
        by_token = {"embed.pooling": "none", "embed.layer": layer}
        one, other = elmo.embed(["great the great", "dull the dull"], settings=by_token)
        assert (np.abs(one[2] - other[2]).max() > 0.1) == is_contextual

    classifier = helpers.train(run, reviews, tmp_path / "head", {"train.freeze": True})
    assert classifier.results["accuracy"] > 0.8
    before, after = helpers.saved_weights(run), helpers.saved_weights(tmp_path / "head")
    changed = {name for name in before.keys() & after.keys() if (before[name] != after[name]).any()}
    assert changed == {"encoder.mix.bias", "encoder.mix.scale"}


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("translate", {"model.name": "rnn", "model.heads": 2}, "rnn has no use for model.heads"),
        ("translate", {"model.cell": "gru"}, "transformer-tiny has no use for model.cell"),
        ("mlm", {"model.name": "elmo-tiny"}, "not the kind of encoder that mlm trains"),
        ("bilm", {"model.name": "bert-tiny"}, "presets elmo-tiny, elmo-small"),
    ],
)
def test_a_model_refuses_another_kinds_task_and_keys(task, settings, message, reviews, tmp_path):
    with pytest.raises(NlmError, match=message):
        nlm_jax.train(task, data=reviews, out=tmp_path, settings=settings)
