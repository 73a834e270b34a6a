"""Every model answers to the protocols, and a user's own module has the same loss."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from nlm_jax import models
from nlm_jax.errors import NlmError
from nlm_jax.models.protocols import has_shortcut

TRANSFORMER = models.TransformerConfig(
    vocab_size=20, layers=2, width=8, heads=2, feed_forward_width=16
)
RECURRENT = models.Seq2SeqConfig(vocab_size=20, width=8)
IDS = np.arange(12).reshape(2, 6) + 5
SEGMENTS = np.array([[1, 1, 1, 2, 2, 0], [0, 1, 1, 1, 2, 2]])
STARTS = np.array([[0, 3], [1, 4]])
WEIGHTS = np.linspace(0, 1, 12).reshape(2, 6)


class OnlyCalled(nnx.Module):
    def __init__(self, model):
        self.model = model

    def __call__(self, **inputs):
        return self.model(**inputs)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (models.Decoder, TRANSFORMER),
        (models.EncoderDecoder, TRANSFORMER),
        (models.Seq2Seq, RECURRENT),
    ],
)
def test_chunked_loss_is_that_of_the_plain_logits_under_the_same_dropout(kind, config):
    model, inputs = kind(config, rngs=nnx.Rngs(0)), {"ids": IDS, "segments": SEGMENTS}
    if kind is not models.Decoder:
        inputs |= {"source_ids": IDS[::-1], "source_segments": SEGMENTS}
    batch = {"inputs": inputs, "targets": IDS + 1, "weights": WEIGHTS}
    loss = jax.jit(models.next_token_loss, static_argnums=3)
    chunked, plain = (loss(m, batch, jax.random.key(1), 0.1) for m in (model, OnlyCalled(model)))
    assert_allclose(chunked, plain, rtol=1e-5)
    assert_allclose(plain[1], WEIGHTS[SEGMENTS != 0].sum(), rtol=1e-6)
    assert model.hidden_states(IDS, SEGMENTS, layer=0).shape == (2, 6, 8)


def test_loss_of_a_subclass_goes_through_its_own_call():
    class Uniform(models.Decoder):
        def __call__(self, ids, segments, key=None):
            return jax.numpy.zeros((*ids.shape, 20))

    batch = {"inputs": {"ids": IDS, "segments": SEGMENTS}, "targets": IDS}
    total, weight = models.next_token_loss(Uniform(TRANSFORMER, rngs=nnx.Rngs(0)), batch)
    assert weight == 10
    assert_allclose(total / weight, np.log(20), rtol=1e-6)


def test_only_an_override_takes_away_an_inherited_shortcut():
    class Renamed(models.Decoder):
        pass

    class Shifted(models.Decoder):
        def to_logits(self, x):
            return super().to_logits(x) + 1

    def has(kind, method):
        return has_shortcut(nnx.eval_shape(lambda: kind(TRANSFORMER, rngs=nnx.Rngs(0))), method)

    assert has(models.Encoder, "hidden_states")
    assert all(has(k, "summed_loss") for k in (models.Decoder, models.EncoderDecoder, Renamed))
    assert not has(Shifted, "summed_loss")
    assert not has(Shifted, "step")


@pytest.mark.parametrize(
    ("pooling", "of_one_text"),
    [
        ("mean", lambda x: x.mean(0)),
        ("max", lambda x: x.max(0)),
        ("first", lambda x: x[0]),
        ("last", lambda x: x[-1]),
    ],
)
def test_pooling_of_packed_rows_is_that_of_each_text_alone(pooling, of_one_text):
    x = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
    expected = [[of_one_text(x[row][SEGMENTS[row] == n]) for n in (1, 2)] for row in range(2)]
    assert_allclose(models.pool(x, SEGMENTS, STARTS, pooling), expected, atol=1e-6)


def test_unknown_pooling_is_refused():
    with pytest.raises(NlmError, match="mean"):
        models.pool(np.zeros((2, 6, 3)), SEGMENTS, STARTS, "maen")
