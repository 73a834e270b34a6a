import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from nlm_jax import NlmError, ops
from nlm_jax.layers import Block
from nlm_jax.models import PRESETS, Decoder, Encoder, EncoderDecoder
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import count_parameters, join_parameters, split_parameters
from tests import helpers
from tests.helpers import SHAPES, random_model, run

DECODERS = ["gpt2", "llama", "window", "local and global"]
TRANSLATORS = ["original", "t5"]


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 12, shape)


@pytest.mark.parametrize(
    ("name", "kind", "published"),
    [
        ("gpt2-124m", Decoder, 124_439_808),
        ("gpt2-1.5b", Decoder, 1_557_611_200),
        ("llama-135m", Decoder, 134_515_008),
        ("llama-3.1-8b", Decoder, 8_030_261_248),
        ("llama-3.3-70b", Decoder, 70_553_706_496),
        ("bert-large", Encoder, 335_141_888 - 1024 * 1025),  # less its pooler
    ],
)
def test_a_preset_has_the_published_number_of_parameters(name, kind, published):
    outline = nnx.eval_shape(lambda: kind(PRESETS[name], rngs=nnx.Rngs(0)))
    assert count_parameters(outline) == published


@pytest.mark.parametrize(("name", "millions"), [("transformer-base", 65), ("transformer-big", 213)])
def test_the_papers_models_have_about_its_rounded_counts(name, millions):
    outline = nnx.eval_shape(lambda: EncoderDecoder(PRESETS[name], rngs=nnx.Rngs(0)))
    assert count_parameters(outline) == pytest.approx(millions * 1e6, rel=0.03)


@pytest.mark.parametrize("shape", DECODERS)
def test_a_document_sees_neither_its_future_nor_its_neighbour(shape):
    model, ids = random_model(shape), np.tile(random_ids(1, 16), (3, 1))
    segments = np.tile(np.repeat([1, 2], [5, 11]), (3, 1))
    ids[1], segments[1] = np.roll(ids[0], -5), np.repeat([1, 0], [11, 5])  # the second, alone
    ids[2, 9] = (ids[2, 9] + 1) % 12
    packed, alone, changed = run(model, ids, segments)
    assert_allclose(packed[5:], alone[:11], atol=1e-5)
    assert_allclose(packed[:9], changed[:9], atol=1e-6)
    assert not np.allclose(packed[10], changed[10], atol=1e-3)


@pytest.mark.parametrize("shape", TRANSLATORS)
def test_a_packed_target_reads_its_own_source_alone(shape):
    model, sources, targets = random_model(shape), random_ids(1, 9), random_ids(1, 7, seed=1)
    packed, alone, blind = run(
        model,
        np.concatenate([sources, np.roll(sources, -4), sources]),
        np.concatenate([targets, np.roll(targets, -3), np.roll(targets, -3)]),
        np.array([[1] * 4 + [2] * 5, [1] * 5 + [0] * 4, [1] * 5 + [0] * 4]),
        np.array([[1] * 3 + [2] * 4, [1] * 4 + [0] * 3, [1] * 4 + [0] * 3]),
    )
    assert_allclose(packed[3:], alone[:4], atol=1e-5)
    assert not np.allclose(blind[:4], alone[:4], atol=1e-3)


@nnx.jit
def cached_logits(model, prompts, segments, continuations):
    first, cache, source = model.start(prompts, segments, continuations.shape[1] + 1)
    tokens = jnp.concatenate([first[None], continuations.T])
    steps = jax.lax.scan(lambda cache, token: model.step(token, cache, source)[::-1], cache, tokens)
    return steps[1].swapaxes(0, 1)


@pytest.mark.parametrize("shape", [*DECODERS, *TRANSLATORS])
def test_cached_logits_are_those_of_the_full_pass(shape):
    model, prompts, rest = random_model(shape), random_ids(3, 14), random_ids(3, 9, seed=1)
    segments = (np.arange(14) >= np.array([[0], [6], [13]])).astype(int)
    if shape in DECODERS:
        whole = np.pad(segments, [(0, 0), (0, 9)], constant_values=1)
        expected = run(model, np.hstack([prompts, rest]), whole)[:, 13:]
    else:
        shifted = np.pad(rest, [(0, 0), (1, 0)], constant_values=model.config.start_id)
        expected = run(model, prompts, shifted, segments)
    assert_allclose(cached_logits(model, prompts, segments, rest), expected, atol=1e-5)


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_gives_what_a_band_mask_gives(causal):
    config = dataclasses.replace(SHAPES["window"], causal=causal)
    block = Block(config, rngs=nnx.Rngs(0))
    x, segments = jax.random.normal(jax.random.key(0), (1, 17, 16)), np.repeat([[1, 2]], [7, 10], 1)
    band = np.zeros((1, 17, 17), bool)
    for i, j in itertools.product(range(17), repeat=2):
        band[0, i, j] = segments[0, i] == segments[0, j] and (-1 if causal else -3) < i - j < 3

    @nnx.jit
    def masked(block):
        normed, positions = block.attention_norm(x), ops.segment_positions(segments)
        middle = x + block.attention(normed, normed, band, positions=positions)
        return middle + block.feed_forward(block.feed_forward_norm(middle))

    assert_allclose(run(block, x, segments), masked(block), atol=1e-5)


def test_a_windows_arithmetic_and_cache_are_linear_in_length(monkeypatch):
    monkeypatch.setattr(
        "nlm_jax.kernels.blockwise.LONGEST_PLAIN", 8192
    )  # XLA counts a loop only once

    def growth(window):
        config = dataclasses.replace(SHAPES["window"], window=window, layers=1)
        graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0))))
        forward = jax.jit(lambda state, ids: nnx.merge(graph, state)(ids))
        short, long = (
            forward.lower(state, np.zeros((1, length), int)).compile().cost_analysis()["flops"]
            for length in (1024, 8192)
        )
        return long / short

    assert growth(16) == pytest.approx(8, rel=0.05)
    assert growth(None) > 50
    ones = np.ones((1, 1), int)
    assert random_model("window").start(ones, ones, 1000)[1].slots == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_value_heads": 3}, "do not divide among 3"),
        ({"head_width": 5}, "even width"),
        ({"positions": "relative", "window": 4}, "cannot be combined"),
    ],
)
def test_an_impossible_shape_is_refused(changes, message):
    with pytest.raises(NlmError, match=message):
        dataclasses.replace(SHAPES["llama"], **changes)


def product_flops(jaxpr):
    """Two for each multiplication in the matrix products of a traced program."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            inner = np.prod([equation.invars[0].aval.shape[axis] for axis in summed])
            total += 2 * inner * equation.outvars[0].aval.size
        elif equation.primitive.name == "scan":
            total += equation.params["length"] * product_flops(equation.params["jaxpr"].jaxpr)
        elif equation.primitive.name == "cond":
            total += max(product_flops(branch.jaxpr) for branch in equation.params["branches"])
        elif "policy" in equation.params:  # jax.checkpoint
            total += product_flops(equation.params["jaxpr"])
    return total


@pytest.mark.parametrize("shape", [*DECODERS, *TRANSLATORS])
def test_the_reported_flops_are_three_times_those_of_the_traced_forward_pass(shape):
    model, lengths = random_model(shape), [12] if shape in DECODERS else [7, 12]
    traced = jax.make_jaxpr(model.__call__)(*(random_ids(1, length) for length in lengths))
    assert training_flops(model.config, *reversed(lengths)) == 3 * product_flops(traced.jaxpr)


def test_each_layer_follows_its_own_window_and_rotary_base():
    """The reference is a model of one layer for each, which has no settings by layer."""
    model, x = random_model("local and global"), np.random.default_rng(0).normal(size=(2, 12, 16))
    expected, segments = x.astype(np.float32), np.ones((2, 12), np.int32)
    alone = [{"window": 3, "rotary_base": 50.0}, {"window": None}]
    for index, changes in enumerate(alone):
        config = dataclasses.replace(SHAPES["window"], causal=True, **changes)
        graph = nnx.graphdef(nnx.eval_shape(lambda c=config: Block(c, rngs=nnx.Rngs(0))))
        arrays = jax.tree.map(lambda a, index=index: a[index], nnx.state(model.stack.blocks))
        expected = helpers.run(nnx.merge(graph, arrays), expected, segments)
    found = helpers.run(model.stack, x.astype(np.float32), segments)
    assert_allclose(found, model.stack.final_norm(expected), atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_jvp_agrees_with_the_gradient_and_vmap_with_a_batch(precision, monkeypatch):
    monkeypatch.setattr("nlm_jax.kernels.chunked_loss.LOGITS_AT_ONCE", 50)
    config = dataclasses.replace(SHAPES["local and global"], precision=precision)
    graph, parameters = split_parameters(helpers.randomised(lambda r: Decoder(config, rngs=r)))
    ids = np.random.default_rng(0).integers(12, size=(2, 9))

    def loss(parameters, ids):
        model = join_parameters(graph, parameters)
        weights = np.ones((len(ids), 8), np.float32)
        return model.summed_loss({"ids": ids[:, :-1]}, ids[:, 1:], weights, 0.0, None)[0]

    @jax.jit
    def each_way(parameters):
        gradients = jax.grad(loss)(parameters, ids)
        by_row = jax.vmap(jax.grad(loss), (None, 0))(parameters, ids[:, None])
        _, forward = jax.jvp(lambda p: loss(p, ids), (parameters,), (gradients,))
        return forward, *(sum((g[n] * gradients[n]).sum() for n in g) for g in (gradients, by_row))

    forward, backward, by_row = each_way(parameters)
    assert backward > 1
    assert_allclose([forward, by_row], backward, rtol=1e-4 if precision == "float32" else 0.03)
