"""A module with no config and no cache decodes as a Python loop over it does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

from nlm_jax import ops
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding.generate import Strategy, generate
from nlm_jax.models import Decoder
from nlm_jax.parameters import LowRank, join_parameters, split_parameters
from nlm_jax.runtime.sharding import make_mesh, shardings_of_any
from tests.helpers import SHAPES, random_model, randomised, run

VOCABULARY, WIDTH, POSITIONS = 12, 16, 10
PROMPTS = [[3], [5, 1, 4, 9, 2, 6, 5], [7, 7, 8], list(range(1, 12)) * 2]


class OwnBlock(nnx.Module):
    def __init__(self, rngs):
        self.projections = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)

    def __call__(self, x, visible):
        queries, keys, values = jnp.split(self.projections(x), 3, axis=-1)
        return jnp.tanh(x + ops.multi_head_attention(queries, keys, values, visible, heads=2))


class OwnGPT(nnx.Module):
    """It numbers positions by their index, so padding on the left would change its logits."""

    def __init__(self, rngs):
        self.tokens = nnx.Param(jnp.zeros((VOCABULARY, WIDTH)))
        self.table = nnx.Param(jnp.zeros((POSITIONS, WIDTH)))
        self.blocks = nnx.List([OwnBlock(rngs), OwnBlock(rngs)])
        self.output = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, ids, segments, key=None):
        length = ids.shape[1]
        assert length <= POSITIONS
        x = ops.embed(self.tokens[...], ids) + self.table[...][:length]
        for block in self.blocks:
            x = block(x, ops.segment_mask(segments, segments) & ops.causal_mask(length))
        return 3 * self.output(x)


@functools.cache
def own_gpt():
    return randomised(OwnGPT)


def next_logits(module, text):
    text = text[-POSITIONS:]
    ids = np.pad(text, (0, POSITIONS - len(text)))[None]
    return run(module, ids, np.ones_like(ids))[0, len(text) - 1]


def in_a_loop(module, prompt, budget, choose=lambda logits, step: logits.argmax()):
    new = []
    for step in range(budget):
        new.append(int(choose(next_logits(module, prompt + new), step)))
    return new


def written(module, prompts, budget, stream=False, **settings):
    strategy = Strategy.of(DecodeConfig(**settings), [], VOCABULARY)
    budgets, seeds = [budget] * len(prompts), range(len(prompts))
    return generate(module, prompts, budgets, seeds, strategy, stream=stream, positions=POSITIONS)


def decoded(module, prompts, budget, **settings):
    return [new for _, new in sorted(written(module, prompts, budget, **settings))]


def sharded(module):
    graph, parameters = split_parameters(module)
    shardings = shardings_of_any(module, make_mesh(data=2, fsdp=2))
    return join_parameters(graph, jax.device_put(parameters, shardings))


@pytest.mark.parametrize("placed", [lambda module: module, sharded], ids=["whole", "sharded"])
def test_greedy_text_is_the_loops_even_past_the_last_position(placed):
    expected = [in_a_loop(own_gpt(), prompt, 12) for prompt in PROMPTS]
    assert len({tuple(new) for new in expected}) > 1
    assert decoded(placed(own_gpt()), PROMPTS, 12) == expected


def test_a_stream_grows_by_one_token_at_a_time():
    expected = in_a_loop(own_gpt(), PROMPTS[2], 4)
    found = [new for _, new in written(sharded(own_gpt()), PROMPTS[2:3], 4, stream=True)]
    assert found == [expected[:count] for count in (1, 2, 3, 4)]


def test_samples_are_the_loops_draws():
    found = decoded(sharded(own_gpt()), PROMPTS, 6, temperature=2.0)
    for seed, prompt in enumerate(PROMPTS):

        def draw(logits, step, seed=seed):
            key = jax.random.fold_in(jax.random.key(seed), step)
            return jax.random.categorical(key, logits / 2)

        assert found[seed] == in_a_loop(own_gpt(), prompt, 6, draw)


def test_beams_are_the_loops():
    found = decoded(sharded(own_gpt()), PROMPTS, 5, beams=3)
    for prompt, best in zip(PROMPTS, found, strict=True):
        beams = [(0.0, [])]
        for _ in range(5):
            longer = []
            for total, new in beams:
                logs = scipy.special.log_softmax(next_logits(own_gpt(), prompt + new))
                longer += [(total + log, [*new, token]) for token, log in enumerate(logs)]
            beams = sorted(longer, reverse=True)[:3]
        assert best == beams[0][1]


def test_a_subclass_decodes_through_its_own_call():
    class Contrary(Decoder):
        def __call__(self, ids, segments, key=None):
            return -super().__call__(ids, segments, key=key)

    module = randomised(lambda rngs: Contrary(SHAPES["gpt2"], rngs=rngs))
    assert decoded(module, PROMPTS[2:3], 4) == [in_a_loop(module, PROMPTS[2], 4)]


@pytest.mark.parametrize("shape", ["own", "llama", "original"])
def test_low_rank_updates_decode_as_their_sums_do(shape):
    module = own_gpt() if shape == "own" else random_model(shape)
    graph, parameters = split_parameters(module)
    draws, adapted = np.random.default_rng(0), {}
    for name, base in parameters.items():
        if name.endswith(("query.kernel", "value.kernel", "projections.kernel")):
            a = draws.normal(size=(*base.shape[:-1], 2))
            b = draws.normal(size=(*base.shape[:-2], 2, base.shape[-1]))
            adapted[name] = LowRank(base, jnp.asarray(a), jnp.asarray(b))
    sums = {name: low.base + low.a @ low.b for name, low in adapted.items()}
    found = decoded(join_parameters(graph, parameters | adapted), PROMPTS, 6)
    assert found == decoded(join_parameters(graph, parameters | sums), PROMPTS, 6)
    assert found != decoded(module, PROMPTS, 6)
