"""The score functions, cells and convolution, each against a loop in NumPy."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from nlm_jax import layers, ops
from tests import helpers

DRAWS = np.random.default_rng(0)
QUERIES, KEYS, W, U, V, BY_PLACE = (
    DRAWS.normal(size=shape).astype(np.float32)
    for shape in [(2, 3, 4), (2, 5, 4), (4, 4), (4, 4), (4,), (4, 9)]
)
PLACES = np.array([[0, 1, 2, 0, 1], [4, 5, 6, 7, 8]])
SCORES = {
    "dot": ((KEYS,), lambda q, k, i: sum(a * b for a, b in zip(q, k, strict=True))),
    "scaled_dot": ((KEYS,), lambda q, k, i: q @ k / 2),
    "cosine": ((KEYS,), lambda q, k, i: q @ k / np.linalg.norm(q) / np.linalg.norm(k)),
    "general": ((KEYS, W), lambda q, k, i: q @ W @ k),
    "additive": ((KEYS, W, U, V), lambda q, k, i: V @ np.tanh(np.r_[q, k] @ np.r_[W, U])),
    "location": ((PLACES, BY_PLACE), lambda q, k, i: (q @ BY_PLACE)[i]),
}
SEGMENTS = np.array([[1, 1, 1, 2, 2, 2, 2, 0], [1, 1, 1, 1, 1, 1, 1, 1]])
TEXTS = [(0, slice(0, 3)), (0, slice(3, 7)), (1, slice(0, 8))]


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function_is_its_formula(name):
    arguments, formula = SCORES[name]
    found = jax.jit(getattr(ops, f"{name}_scores"))(QUERIES, *arguments)
    for row, query, key in np.ndindex(2, 3, 5):
        expected = formula(QUERIES[row, query], KEYS[row, key], PLACES[row, key])
        assert found[row, query, key] == pytest.approx(expected, abs=1e-5)


def test_a_zero_vector_has_a_cosine_and_a_gradient():
    gradient = jax.jit(jax.grad(lambda q: ops.cosine_scores(q, 0 * KEYS).sum()))(0 * QUERIES)
    assert np.isfinite(gradient).all()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def states_by_hand(cell, xs, w, u, b):
    h, c = np.zeros((2, len(u)))
    w, u, b = (np.split(a, len(b) // len(h), axis=-1) for a in (w, u, b))
    for x in xs:
        gate = [x @ w[n] + h @ u[n] + b[n] for n in range(len(b))]
        if cell == "plain":
            h = np.tanh(gate[0])
        elif cell == "gru":
            candidate = np.tanh(x @ w[2] + b[2] + sigmoid(gate[0]) * (h @ u[2]))
            h = sigmoid(gate[1]) * h + (1 - sigmoid(gate[1])) * candidate
        else:
            c = sigmoid(gate[1]) * c + sigmoid(gate[0]) * np.tanh(gate[2])
            h = sigmoid(gate[3]) * np.tanh(c)
        yield h


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("cell", ["plain", "gru", "lstm"])
def test_a_recurrent_layer_runs_its_cell_over_each_text_of_a_row_afresh(cell, backward):
    layer = helpers.randomised(
        lambda rngs: layers.Recurrent(3, 4, cell, backward=backward, rngs=rngs)
    )
    x, way = DRAWS.normal(size=(2, 8, 3)).astype(np.float32), -1 if backward else 1
    found = helpers.run(layer, x, SEGMENTS)
    weights = [np.asarray(p[...]) for p in (layer.drive.kernel, layer.kernel, layer.drive.bias)]
    for text in TEXTS:
        expected = list(states_by_hand(cell, x[text][::way], *weights))[::way]
        assert_allclose(found[text], expected, atol=1e-5)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_convolution_sums_the_neighbours_in_its_own_text(dilation):
    layer = nnx.jit(lambda: layers.Convolution(3, dilation=dilation, rngs=nnx.Rngs(0)))()
    x, kernel = DRAWS.normal(size=(2, 8, 3)).astype(np.float32), np.asarray(layer.kernel[...])
    found = helpers.run(layer, x, SEGMENTS)
    for text in TEXTS:
        own = x[text]
        for t in range(len(own)):
            taps = [(t + dilation * (j - 1), j) for j in range(3)]
            expected = sum(own[at] @ kernel[j] for at, j in taps if 0 <= at < len(own))
            assert_allclose(found[text][t], np.maximum(expected, 0), atol=1e-5)


def test_negative_sampling_is_mikolovs_loss_averaged_over_the_noise():
    pairs, noise = DRAWS.random((2, 3, 5)) < 0.5, DRAWS.normal(size=(2, 6, 4)).astype(np.float32)
    expected = sum(
        -np.log(sigmoid(QUERIES[row, centre] @ KEYS[row, near]))
        - 5 * np.mean([np.log(sigmoid(-QUERIES[row, centre] @ word)) for word in noise[row]])
        for row, centre, near in np.argwhere(pairs)
    )
    found = jax.jit(ops.negative_sampling_loss)(QUERIES, KEYS, pairs, noise, 5)
    assert found == pytest.approx(expected, rel=1e-5)
