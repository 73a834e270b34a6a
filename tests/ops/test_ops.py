import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nlm_jax import NlmError, ops
from nlm_jax.kernels.random_bits import split_key


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_multi_head_attention_matches_a_loop_over_heads_and_queries():
    queries, keys, values = normal(3, 8), normal(5, 8, seed=1), normal(5, 8, seed=2)
    visible = np.tri(3, 5, k=1, dtype=bool)
    expected = np.zeros((3, 8))
    for head in (slice(0, 4), slice(4, 8)):
        for t in range(3):
            seen = np.flatnonzero(visible[t])
            alphas = np.exp([queries[t, head] @ keys[i, head] / 2 for i in seen])
            expected[t, head] = alphas / alphas.sum() @ values[seen, head]
    found = ops.multi_head_attention(queries, keys, values, visible, heads=2)
    assert_allclose(found, expected, atol=1e-5)


def test_softmax_gives_the_lectures_numbers_and_does_not_overflow():
    for offset in (0, 1000):
        weights = ops.attention_weights(jnp.array([2, 1, 0.1]) + offset)
        assert_allclose(weights, [0.659, 0.242, 0.099], atol=5e-4)


def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients():
    visible = np.array([[True, False], [False, False]])

    def attend(x):
        return ops.multi_head_attention(x, x, x, visible, heads=1)

    assert_array_equal(attend(normal(2, 4))[1], 0)
    assert np.isfinite(jax.grad(lambda x: attend(x).sum())(normal(2, 4))).all()


def test_the_future_does_not_leak_through_a_causal_mask():
    def attend(x):
        return ops.multi_head_attention(x, x, x, ops.causal_mask(4), heads=2)

    influence = np.abs(jax.jacobian(attend)(normal(4, 4))).sum(axis=(1, 3))
    assert_array_equal(influence > 0, np.tril(np.ones((4, 4))))


def test_segments_see_themselves_and_count_their_own_positions():
    segments = jnp.array([1, 1, 2, 0])
    expected = [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert_array_equal(ops.segment_mask(segments, segments), expected)
    rows = jnp.array([[1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    expected = [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 2, 3]]
    assert_array_equal(ops.segment_positions(rows), expected)


def test_sinusoids_follow_the_papers_formula_even_for_bfloat16_positions():
    expected = [
        [f(position / 10_000 ** (2 * i / 6)) for i in range(3) for f in (math.sin, math.cos)]
        for position in (0, 1, 200)
    ]
    for dtype in (jnp.int32, jnp.bfloat16):
        found = ops.sinusoidal_positions(jnp.array([0, 1, 200], dtype), 6)
        assert_allclose(found, expected, atol=1e-5)


def test_feed_forward_and_its_activations_match_their_formulas():
    x, w1, b1, w2, b2 = normal(3, 4), normal(4, 6), normal(6), normal(6, 4), normal(4)
    expected = np.maximum(x @ w1 + b1, 0) @ w2 + b2
    assert_allclose(ops.feed_forward(x, w1, b1, w2, b2), expected, atol=1e-5)
    # Phi(1) and Phi(-2), from a table of the normal distribution.
    assert_allclose(ops.gelu(jnp.array([1.0, -2.0])), [0.8413447, -2 * 0.0227501], atol=1e-6)
    approximate = 0.5 * (1 + math.tanh(math.sqrt(2 / math.pi) * 1.044715))
    assert_allclose(ops.gelu_tanh(jnp.array(1.0)), approximate, atol=1e-6)


def test_norms_match_numpy():
    x, scale, bias = 5 + normal(3, 8), normal(8, seed=1), normal(8, seed=2)
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1)
    assert_allclose(ops.layer_norm(x, scale, bias, epsilon=0.1), standard * scale + bias, atol=1e-5)
    unit = x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1)
    assert_allclose(ops.rms_norm(x, scale, epsilon=0.1), unit * scale, atol=1e-5)


def test_cross_entropy_is_minus_the_log_of_the_labels_probability():
    logits = jnp.log(jnp.array([[0.7, 0.2, 0.1], [0.25, 0.25, 0.5]])) + 3
    assert_allclose(ops.cross_entropy(logits, jnp.array([1, 2])), -np.log([0.2, 0.5]), rtol=1e-5)


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_outside_the_table_is_refused_not_clamped(index):
    with pytest.raises(NlmError, match="outside a table of 3"):
        ops.embed(normal(3, 2), jnp.array([0, index]))
    assert np.isnan(jax.jit(ops.embed)(normal(3, 2), jnp.array([index]))).all()


def test_bfloat16_rounds_the_operands_of_forward_and_backward_products():
    x, kernel = normal(8, 16), normal(16, 4, seed=1)

    def gradients(precision):
        loss = lambda x, w: jnp.sin(ops.linear(x, w, precision=precision)).sum()  # noqa: E731
        return jax.grad(loss, (0, 1))

    exact, rounded = gradients("float32")(x, kernel), gradients("bfloat16")(x, kernel)
    for a, b in zip(exact, rounded, strict=True):
        assert 0 < np.linalg.norm(a - b) < 0.03 * np.linalg.norm(a)
    program = jax.jit(gradients("bfloat16")).lower(x, kernel).as_text().splitlines()
    assert [line.count("xbf16>") for line in program if "dot_general" in line] == [2, 2, 2]


def test_dropout_keeps_the_mean_and_drops_independently():
    keys = [*split_key(jax.random.key(0), 2), jax.random.key(0), jax.random.key(1)]
    outputs = np.array([ops.dropout(jnp.ones((400, 500)), 0.25, key) for key in keys])
    assert_allclose(np.unique(outputs), [0, 4 / 3], rtol=1e-6)
    assert_allclose(outputs.mean(axis=(1, 2)), 1, atol=0.005)
    # Four standard errors of a correlation over 200,000 draws are 0.009.
    shifted = [np.roll(outputs[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef(np.reshape([*outputs, *shifted], (6, -1)))
    assert np.abs(correlations - np.eye(6)).max() < 0.009


def test_dropout_without_a_key_changes_nothing():
    assert_array_equal(ops.dropout(normal(5), 0.5, None), normal(5))


def test_grouped_heads_are_ordinary_heads_with_repeated_keys_and_values():
    queries, keys, values = normal(3, 8), normal(5, 4, seed=1), normal(5, 4, seed=2)
    columns = [0, 1, 0, 1, 2, 3, 2, 3]
    expected = ops.multi_head_attention(queries, keys[:, columns], values[:, columns], heads=4)
    assert_allclose(ops.multi_head_attention(queries, keys, values, heads=4), expected, atol=1e-6)


def test_rotary_positions_multiply_each_pair_by_a_complex_phase_even_in_bfloat16():
    x, positions = jnp.asarray(normal(3, 2, 8), jnp.bfloat16), np.array([0, 5, 257])
    pairs = np.asarray(x[..., :4], float) + 1j * np.asarray(x[..., 4:], float)
    turned = pairs * np.exp(1j * positions[:, None, None] / 10_000 ** (np.arange(4) / 4))
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    assert_allclose(ops.rotary_positions(x, positions), expected, atol=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize("causal", [False, True])
def test_every_distance_is_in_t5s_bucket(causal):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    keys = np.arange(-200, 201)
    expected = T5Attention._relative_position_bucket(torch.tensor(keys), not causal)
    found = ops.relative_position_bias(jnp.arange(32)[:, None], np.array([0]), keys, causal=causal)
    assert_array_equal(found[0, 0], expected)


@pytest.mark.parametrize("lean", [0, 50], ids=["even", "all to the same experts"])
@pytest.mark.parametrize("tokens", [1, 37])
def test_a_mixture_of_experts_and_its_gradients_match_running_every_expert(tokens, lean):
    x, logits = normal(1, tokens, 4), normal(1, tokens, 7, seed=1) + lean * (np.arange(7) > 4)
    matrices = normal(7, 4, 5, seed=2), normal(7, 4, 5, seed=3), normal(7, 5, 4, seed=4)

    def by_every_expert(x, logits, *matrices):
        second = jnp.sort(logits)[..., -2:-1]
        shares = jax.nn.softmax(logits, where=logits >= second)
        each = (ops.gated_feed_forward(x, *(m[e] for m in matrices)) for e in range(7))
        return sum(shares[..., e, None] * y for e, y in enumerate(each))

    def grouped(x, logits, *matrices):
        return ops.mixture_of_experts(x, ops.route(logits, 2), *matrices)

    def with_gradients(f):
        y, backward = jax.vjp(jax.jit(f), x, logits.astype(np.float32), *matrices)
        return y, *backward(normal(1, tokens, 4, seed=5))

    for found, expected in zip(*map(with_gradients, (grouped, by_every_expert)), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
