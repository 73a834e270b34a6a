"""Rates by layer, the log of each layer, and the place of a NaN, against plain gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.errors import Diverged
from nlm_jax.layers import FeedForward
from nlm_jax.models import Decoder, next_token_loss
from nlm_jax.parameters import split_parameters
from tests import helpers

CONFIG = dataclasses.replace(helpers.SHAPES["llama"], layers=3)
IDS = np.random.default_rng(0).integers(1, 10, (4, 7)).astype(np.int32)
SEGMENTS = (np.arange(6) < np.c_[[6, 3, 5, 6]]).astype(np.int32)
BATCH = {"inputs": {"ids": IDS[:, :-1], "segments": SEGMENTS}, "targets": IDS[:, 1:]}
MODEL = helpers.randomised(lambda rngs: Decoder(CONFIG, rngs=rngs))
BEFORE = jax.device_get(split_parameters(MODEL)[1])
ONE_DEVICE = {"mesh.data": 1}


def fitted(settings, module=MODEL, batches=(BATCH,), steps=1, **options):
    return nlm_jax.fit(module, next_token_loss, batches, steps=steps, settings=settings, **options)


def steps_of(module):
    return {name: array - BEFORE[name] for name, array in split_parameters(module)[1].items()}


@pytest.fixture(scope="module")
def gradients():
    def mean(module):
        return jnp.divide(*next_token_loss(module, BATCH))

    found = nnx.to_flat_state(nnx.jit(nnx.grad(mean))(MODEL))
    return {".".join(path): np.asarray(variable[...]) for path, variable in found}


def test_each_layers_step_is_its_gradient_times_its_factors(gradients):
    settings = {"optim.layer_decay": 0.5, "optim.lr_factors": '{"down" = 3, "^logits" = 0}'}
    moved = steps_of(fitted(settings | ONE_DEVICE, optimizer=optax.sgd(1.0)))
    for name, step in moved.items():
        factor = {"embeddings.tokens": 1 / 16, "logits.tokens": 0}.get(name, 1)
        if ".blocks." in name:
            factor = np.reshape([1 / 8, 1 / 4, 1 / 2], (3,) + (1,) * (step.ndim - 1))
        expected = -gradients[name] * factor * (3 if "down" in name else 1)
        assert_allclose(step, expected, atol=1e-6, err_msg=name)


def test_frozen_layers_keep_their_bits_under_weight_decay_and_have_no_share_in_clipping(gradients):
    lines = []
    settings = {"train.freeze_layers": 2, "optim.weight_decay": 0.5, "mesh.fsdp": 2}
    squares = 0
    for name, step in steps_of(fitted(settings, trackers=[lines.append])).items():
        first = 2 if ".blocks." in name else len(step) if "embeddings" in name else 0
        assert not step[:first].any() and step[first:].all(), name
        squares += np.square(gradients[name][first:]).sum()
    assert lines[0]["gradient_norm"] == pytest.approx(squares**0.5, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.freeze_layers": 4}, "has 3 layers"),
        ({"optim.lr_factors": {"heed": 2}}, "matches no parameter(?s:.*)embeddings.tokens"),
        ({"optim.lr_factors": {"": 0}}, "Every parameter"),
        ({"optim.lr_factors": {"(": 1}}, "regular expressions"),
    ],
)
def test_a_rate_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(NlmError, match=message):
        fitted(settings)


def test_the_log_has_each_layers_norms_and_entropy(gradients, tmp_path):
    lines = []
    settings = {"train.watch_every": 2, "mesh.fsdp": 2}
    options = {"out": tmp_path, "optimizer": optax.sgd(0.1), "trackers": [lines.append]}
    fitted(settings, steps=5, **options)
    log = helpers.json_lines((tmp_path / "layers.jsonl").read_text())
    assert [line["step"] for line in log] == [1, 2, 4, 5]
    seen = nlm_jax.capture(MODEL, "residual", "attention_weights")(**BATCH["inputs"])[1]
    first, is_token = log[0], SEGMENTS > 0
    for n in range(3):
        norm = np.sqrt(sum(np.square(g[n]).sum() for k, g in gradients.items() if "blocks" in k))
        entropies = scipy.stats.entropy(
            np.swapaxes(seen["attention_weights"][n], 1, 2)[is_token], axis=-1
        )
        expected = {
            "gradient_norm": norm,
            "update_norm": 0.1 * norm,
            "activation_rms": np.sqrt(np.square(seen["residual"][n][is_token]).mean()),
            "attention_entropy": entropies.mean(),
        }
        assert {name: first[name][f"stack.{n}"] for name in expected} == pytest.approx(
            expected, 1e-4
        )
    table = np.linalg.norm(gradients["embeddings.tokens"])
    assert first["gradient_norm"]["embeddings"] == pytest.approx(table, 1e-4)
    assert lines[0]["attention_entropy/stack.1"] == first["attention_entropy"]["stack.1"]

    page = tmp_path.parent / "layers.html"
    assert helpers.nlm("compare", tmp_path, "--out", page).exit_code == 0
    assert "Attention entropy" in page.read_text() and "stack.2" in page.read_text()


def poisoned(kind):
    """Build a model whose middle layer breaks at the eighth position, which few batches reach."""

    class Brittle(FeedForward):
        def __init__(self, config, *, rngs):
            super().__init__(config, rngs=rngs)
            self.bias = nnx.Param(jnp.zeros(()))

        def __call__(self, x, positions=None):
            breaks = (positions.ids[..., None] == 7) & (self.bias[...] > 50)
            y = super().__call__(x)
            if kind == "forward":
                return jnp.where(breaks, jnp.inf, y)
            # The root of 0 is finite, but its slope is not.
            return y + 0.01 * jnp.sqrt(jnp.where(breaks, 0 * y, 1))

    module = Decoder(dataclasses.replace(CONFIG, feed_forward_class=Brittle), rngs=nnx.Rngs(0))
    module.stack.blocks.feed_forward.bias[...] = jnp.array([0.0, 100.0, 0.0])
    return module


@pytest.mark.parametrize(
    ("kind", "place"),
    [("forward", "in stack.1, at feed_forward_output"), ("backward", "backward .* in stack.1\\.")],
)
def test_a_nan_is_traced_to_its_layer_and_its_batch_is_kept(kind, place, tmp_path):
    ids = np.tile(IDS, 2)[:, :9]
    short = np.tile([1] * 4 + [2] * 4, (4, 1))
    long = np.vstack([short[:3], [1] * 8])  # Its last row is in the second micro-batch.
    good, bad = (
        {"inputs": {"ids": ids[:, :-1], "segments": rows}, "targets": ids[:, 1:]}
        for rows in (short, long)
    )
    settings = {"train.accumulate": 2} | ONE_DEVICE
    with pytest.raises(Diverged, match=f"(?s)at step 3,.*{place}.*diverged.npz"):
        fitted(settings, poisoned(kind), [good, good, bad, good], steps=6, out=tmp_path)
    assert_array_equal(np.load(tmp_path / "diverged.npz")["inputs.segments"], long)


def test_a_profile_can_tell_the_layers_apart():
    wide = dataclasses.replace(CONFIG, width=384, layers=2)
    graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(wide, rngs=nnx.Rngs(0))))
    loss = jax.jit(lambda state: next_token_loss(nnx.merge(graph, state), BATCH, jax.random.key(0)))
    text = loss.lower(state).as_text(debug_info=True)
    for name in "embeddings/", "layer_1/", "attention/", "feed_forward/", "logits_and_loss/":
        assert name in text
