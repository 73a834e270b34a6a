"""A user's own attention and task."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError, ops
from tests import helpers


class Gated(nlm_jax.layers.Attention):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.gate = nnx.Param(jnp.ones(config.width))

    def attend(self, *arrays, **options):
        return super().attend(*arrays, **options) * self.gate[...]


class Polarity(nlm_jax.TextTask):
    outputs = 2

    def target(self, label):
        return ["negative", "positive"].index(label)

    def loss(self, output, target):
        return ops.cross_entropy(output, target)

    def prediction(self, output):
        return {"positive": bool(output.argmax())}

    def metrics(self, outputs, targets):
        return {"right": (outputs.argmax(-1) == targets).mean()}


@pytest.fixture(scope="module")
def own(tiny_bert, reviews, tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    helpers.train(tiny_bert, reviews, out, task=Polarity(), attention=Gated)
    return out


def test_code_that_restates_classify_starts_as_it_does_and_learns(own, trained):
    assert helpers.logged(own)[0]["loss"] == pytest.approx(
        helpers.logged(trained)[0]["loss"], abs=1e-3
    )
    model = nlm_jax.load(own, task=Polarity(), attention=Gated)
    assert model(["a great film", "a dull film"]) == [{"positive": True}, {"positive": False}]
    assert model.results["right"] > 0.9
    assert model.results["baseline"]["loss"] == pytest.approx(np.log(2), abs=1e-4)
    gates = model.encoder.stack.blocks.attention.gate[...]
    assert np.abs(gates - 1).max() > 0.01
    assert_allclose(gates, helpers.saved_weights(own)["encoder.stack.blocks.attention.gate"])
    assert json.loads((own / "model/config.json").read_text())["model_type"] == "nlm-variant"


def test_a_model_never_runs_with_other_code_than_it_was_trained_with(
    own, trained, tiny_bert, reviews
):
    with pytest.raises(NlmError, match="attention=Gated"):
        nlm_jax.load(own, task=Polarity())
    with pytest.raises(NlmError, match=r"task=Polarity\(\)"):
        nlm_jax.load(own, attention=Gated)("a film")
    with pytest.raises(NlmError, match="not trained with the attention Gated"):
        nlm_jax.load(trained, attention=Gated)
    with pytest.raises(NlmError, match=r"code\.attention was Gated, and is now none"):
        helpers.train(tiny_bert, reviews, own, task=Polarity())
    with pytest.raises(NlmError, match="an instance"):
        helpers.train(tiny_bert, reviews, own, task=Polarity)


def test_a_class_that_has_lost_a_weight_or_keeps_other_state_is_refused(
    own, tiny_bert, reviews, tmp_path
):
    with pytest.raises(NlmError, match=r"has weights for .*attention\.gate"):
        nlm_jax.load(own, attention=type("Gated", (nlm_jax.layers.Attention,), {}))

    class Counting(Gated):
        def __init__(self, config, *, rngs):
            super().__init__(config, rngs=rngs)
            self.calls = nnx.Variable(jnp.zeros(()))

    with pytest.raises(NlmError, match=r"attention\.calls is not an nnx\.Param"):
        helpers.train(tiny_bert, reviews, tmp_path, attention=Counting)


def test_vectors_in_json_are_targets_and_an_error_picks_the_lowest(tiny_bert, tmp_path):
    class Vector(Polarity):
        lower_is_better = ("mse",)

        def target(self, label):
            return np.array(json.loads(label), float)

        def loss(self, output, target):
            return ((output - target) ** 2).mean()

        def metrics(self, outputs, targets):
            return {"mse": ((outputs - targets) ** 2).mean()}

    rows = [
        {"text": t, "label": [0.5, len(label) * (label < "p")]} for t, label in helpers.reviews(80)
    ]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"train.metric": "mse", "train.steps": 30, "train.eval_every": 10}
    first = helpers.train(tiny_bert, data, tmp_path / "a", settings, task=Vector()).results["mse"]
    scores = [line["eval_mse"] for line in helpers.logged(tmp_path / "a") if "eval_mse" in line]
    assert first == pytest.approx(min(scores)) and first < max(scores)
    settings |= {"optim.lr": 1e-9}
    again = helpers.train(tmp_path / "a", data, tmp_path / "b", settings, task=Vector())
    assert again.results["mse"] == pytest.approx(first, rel=1e-4)


def test_a_label_with_no_target_is_reported_with_its_line(tiny_bert, tmp_path):
    rows = [("text", "label"), *helpers.reviews(4), ("a film", "mixed")]
    data = helpers.write_csv(tmp_path / "data.csv", rows)
    with pytest.raises(NlmError, match="line 6: the label 'mixed' gives no target"):
        helpers.train(tiny_bert, data, tmp_path / "run", task=Polarity())


@pytest.mark.slow
def test_a_preset_generates_through_the_variant_from_its_cache(tmp_path):
    (data := tmp_path / "story.txt").write_text(helpers.story(60))
    settings = helpers.SMALL | {"train.steps": 30, "data.max_length": 32, "data.eval_share": 0}
    settings |= {"tokenizer.name": "character"}
    model = nlm_jax.train("lm", data=data, out=tmp_path / "run", settings=settings, attention=Gated)
    ids = jnp.array([model.tokenizer.encode("the film was")])
    whole = helpers.run(model.module, ids)[:, -1]
    token, cache, _ = model.module.start(ids, jnp.ones_like(ids), 1)
    assert_allclose(model.module.step(token, cache)[0], whole, atol=1e-4)
    model.module.stack.blocks.attention.gate[...] *= 0
    assert np.abs(model.module.step(token, cache)[0] - whole).max() > 0.01
