import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from nlm_jax import NlmError
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding import beams
from nlm_jax.decoding.generate import Strategy, generate, seeds_for
from nlm_jax.decoding.sampling import Sampler
from nlm_jax.runtime.unstacking import prepare
from tests.helpers import SHAPES, random_model, randomised, run

PROMPTS = [[3], [5, 1, 4, 9, 2, 6, 5], [7, 7, 8], list(range(1, 12)) * 2]


def decoded(model, prompts, budget, ends=(), vocab_size=12, **settings):
    config = DecodeConfig(seed=0, **settings)
    strategy, seeds = Strategy.of(config, ends, vocab_size), seeds_for(prompts, config.seed)
    found = dict(generate(model, prompts, [budget] * len(prompts), seeds, strategy))
    return [found[index] for index in range(len(prompts))]


def test_greedy_text_is_the_likeliest_token_each_time_and_stops_at_an_end_token():
    model = random_model("llama")
    whole = decoded(model, PROMPTS, 20)
    for prompt, new in zip(PROMPTS, whole, strict=True):
        ids = np.array([(prompt + new + [0] * 42)[:42]])
        assert run(model, ids)[0].argmax(-1)[len(prompt) - 1 :][:20].tolist() == new
    end = whole[1][2]
    cut = [new[: new.index(end) + 1] if end in new else new for new in whole]
    assert decoded(model, PROMPTS, 20, [end]) == cut


@pytest.mark.parametrize(
    ("shape", "settings"),
    [("gpt2", {"temperature": 1.5}), ("window", {"beams": 3}), ("t5", {})],
    ids=["sampling", "beams", "greedy"],
)
def test_a_prompt_gives_the_same_text_alone_and_in_a_batch(shape, settings):
    model = random_model(shape)
    together = decoded(model, PROMPTS, 10, [0], **settings)
    assert together[:3] == [decoded(model, [p], 10, [0], **settings)[0] for p in PROMPTS[:3]]


@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_a_beam_as_wide_as_the_search_space_finds_the_exhaustive_best(penalty):
    model, end = random_model("original"), 2
    texts = np.array(list(itertools.product(range(3), repeat=4)))
    sources = [[first, second, 5] for first in range(4) for second in range(2)]
    found = decoded(model, sources, 4, [end], 3, beams=27, length_penalty=penalty)
    for source, best in zip(sources, found, strict=True):
        shifted = np.pad(texts[:, :-1], [(0, 0), (1, 0)], constant_values=model.config.start_id)
        logits = run(model, np.tile(source, (len(texts), 1)), shifted)[..., :3]
        scores = {}
        for text, row in zip(texts.tolist(), scipy.special.log_softmax(logits, -1), strict=True):
            text = text[: text.index(end) + 1] if end in text else text
            scores[tuple(text)] = row[range(len(text)), text].sum() / len(text) ** penalty
        assert tuple(best) == max(scores, key=scores.get)


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler.of(1.0), [0.1, 0.4, 0.2, 0.3]),
        (Sampler.of(0.5), [0.01, 0.16, 0.04, 0.09]),
        (Sampler.of(1.0, top_k=2), [0, 0.4, 0, 0.3]),
        (Sampler.of(1.0, top_k=99, top_p=0.75), [0, 0.4, 0.2, 0.3]),
        (Sampler.of(1.0, top_k=2, top_p=0.5), [0, 1, 0, 0]),
        (Sampler.of(0), [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_stated_frequencies(sampler, weights):
    logits = jnp.tile(jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), (20_000, 1))
    draws = jax.jit(sampler.choose)(logits, jax.random.split(jax.random.key(0), 20_000))
    frequencies = np.bincount(draws, minlength=4) / 20_000
    assert_allclose(frequencies, np.array(weights) / sum(weights), atol=0.012)
    assert ((frequencies == 0) == (np.array(weights) == 0)).all()


def test_repeats_of_a_prompt_and_runs_without_a_seed_draw_differently():
    assert len(set(seeds_for([[1], [1], [2]], 0))) == 3
    assert seeds_for([[1], [2]], 0)[1:] == seeds_for([[2]], 0) != seeds_for([[2]], 1)
    assert seeds_for([[1]], None) != seeds_for([[1]], None)


@pytest.mark.parametrize("size", [9, 128, 1000, 5000])
def test_the_best_candidates_by_chunks_are_those_of_a_whole_sort(size):
    x = np.random.default_rng(0).integers(0, 400, (5, size)).astype(np.float32)  # with ties
    x[0, 3:] = -np.inf
    values, places = jax.jit(beams._largest, static_argnums=1)(x, 8)
    assert places.tolist() == np.argsort(-x, kind="stable")[:, :8].tolist()
    assert values.tolist() == (-np.sort(-x))[:, :8].tolist()


def test_beams_that_move_in_place_get_their_parents_cache():
    parents = np.array(list(itertools.product(range(4), repeat=4)))
    order = np.asarray(jax.jit(beams._seated)(parents))
    assert (np.sort(order) == np.arange(4)).all()
    origins = (np.take_along_axis(parents, order, 1) + 4 * np.arange(256)[:, None]).ravel()
    cache = np.arange(2048).reshape(1024, 2)
    assert (jax.jit(beams._copied)(cache, origins) == cache[origins]).all()
    assert (origins == np.arange(1024)).sum() == sum(len(set(own)) for own in parents)


@pytest.mark.parametrize(("shape", "width"), [("llama", 1), ("t5", 3)])
def test_bfloat16_writes_what_float32_does_where_the_choice_is_clear(shape, width):
    kind, config = type(random_model(shape)), replace(SHAPES[shape], precision="bfloat16")
    rounded = randomised(lambda rngs: kind(config, rngs=rngs))
    for prompts in (PROMPTS[:1], PROMPTS):
        expected = decoded(random_model(shape), prompts, 3, beams=width)
        assert decoded(rounded, prompts, 3, beams=width) == expected


@pytest.mark.parametrize(("shape", "precision"), [("t5", "float32"), ("llama", "bfloat16")])
def test_a_prepared_model_writes_the_same_and_is_kept_until_its_weights_change(shape, precision):
    kind, config = type(random_model(shape)), replace(SHAPES[shape], precision=precision)
    model = randomised(lambda rngs: kind(config, rngs=rngs))
    prepared = prepare(model)
    blocks = (prepared.module.decoder if shape == "t5" else prepared.module.stack).blocks
    views = blocks.attention.query.kernel.get_value()
    assert views.layers[0].unsafe_buffer_pointer() == views.stack.unsafe_buffer_pointer()
    assert decoded(prepared.module, PROMPTS, 4) == decoded(model, PROMPTS, 4)
    assert prepare(model, prepared) is prepared
    model.embeddings.tokens[...] *= 2
    assert prepare(model, prepared) is not prepared


def test_beams_do_not_sample():
    with pytest.raises(NlmError, match="does not sample"):
        Strategy.of(DecodeConfig(beams=2, top_p=0.9), [], 12)


def test_new_sampling_settings_compile_nothing(caplog):
    model = random_model("llama")
    first = decoded(model, PROMPTS, 10, temperature=1, top_k=1, top_p=0.9)
    with jax.log_compiles():
        second = decoded(model, PROMPTS, 10, temperature=2.5, top_k=7, top_p=1)
    assert "Compiling" not in caplog.text
    assert first == decoded(model, PROMPTS, 10) != second
