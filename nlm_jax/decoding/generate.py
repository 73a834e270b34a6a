"""From prompts of any lengths to new tokens: batching, compiling, and driving the loops."""

import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from nlm_jax import heap
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import DecodeConfig
from nlm_jax.data.batching.packing import power_of_two
from nlm_jax.decoding import beams, sampling
from nlm_jax.decoding.constraints import NO_CONSTRAINTS, NO_TOKEN, Constraints
from nlm_jax.decoding.sampling import Sampler
from nlm_jax.decoding.step import Generator
from nlm_jax.decoding.uncached import for_decoding
from nlm_jax.decoding.weights import for_steps
from nlm_jax.errors import NlmError
from nlm_jax.layers.kernel_choice import for_inference
from nlm_jax.models.activation_memory import Rows, in_one_block
from nlm_jax.parameters import Graph, Parameters, join_parameters, split_parameters
from nlm_jax.runtime.hardware import present_devices
from nlm_jax.runtime.hosts import of_the_first, on_host
from nlm_jax.runtime.sharding import bytes_on_a_device, mesh_of, row_devices, split_rows, tracing_on

Tokens = list[int]
# Rows, with beams included, and the cache's slots over all the rows: on a CPU, and at most.
ROWS, MOST_ROWS = 64, 256
SLOTS, MOST_SLOTS = 2**13, 2**20
STEPS_AT_ONCE = 16  # a compiled loop cannot be interrupted, so it returns now and then
# To read one row of a bfloat16 table in a loop, XLA would widen all of it beforehand on a CPU.
NO_HOISTING: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Strategy:
    sampler: Sampler
    beams: int = field(metadata={"static": True})
    length_penalty: float
    ends: tuple[int, ...] = field(metadata={"static": True})
    # The tokenizer's, since a model may have rows that stand for no token.
    vocab_size: int = field(metadata={"static": True})
    constraints: Constraints = field(metadata={"static": True})

    @staticmethod
    def of(
        config: DecodeConfig,
        ends: Sequence[int],
        vocab_size: int,
        constraints: Constraints = NO_CONSTRAINTS,
    ) -> "Strategy":
        narrowed = config.top_k is not None or config.top_p is not None
        temperature = float(narrowed) if config.temperature is None else config.temperature
        if config.beams > 1 and temperature:
            raise NlmError(
                "Beam search does not sample.\nSet either decode.beams, or decode.temperature, "
                "decode.top_k and decode.top_p."
            )
        sampler = Sampler.of(temperature, config.top_k, config.top_p)
        return Strategy(
            sampler,
            config.beams,
            float(config.length_penalty),
            tuple(ends),
            vocab_size,
            constraints,
        )


def seeds_for(prompts: Sequence[Tokens], seed: int | None) -> list[int]:
    """One for each prompt, whatever else is in the batch. Only its own repeats get others."""
    seed = of_the_first(secrets.randbits(32)) if seed is None else seed
    repeats, seeds = Counter[tuple[int, ...]](), []
    for prompt in map(tuple, prompts):
        seeds.append(zlib.crc32(repr((seed, repeats[prompt], prompt)).encode()))
        repeats[prompt] += 1
    return seeds


def generate(
    model: Generator,
    prompts: Sequence[Tokens],
    budgets: Sequence[int],
    seeds: Sequence[int],
    strategy: Strategy,
    *,
    stream: bool = False,
) -> Iterator[tuple[int, Tokens]]:
    """A prompt's index and its new tokens: once at the end or, in a `stream`, as they grow."""
    assert isinstance(model, nnx.Module)
    graph, parameters = split_parameters(for_decoding(for_inference(model, most_texts=1)))
    weights, mesh = for_steps(parameters, model.config.precision), mesh_of(parameters)
    limits = _limits(model.config, bytes_on_a_device(parameters), mesh)
    stream = stream and strategy.beams == 1  # the best beam is known only at the end
    for indices, rows, length, max_new_tokens in _batches(
        prompts, budgets, strategy.beams, *limits
    ):
        ids, segments = np.zeros((2, rows, length), np.int32)
        row_budgets, row_seeds = np.ones(rows, np.int32), np.zeros(rows, np.uint32)
        for row, index in enumerate(indices):
            size = len(prompts[index])
            ids[row, -size:], segments[row, -size:] = prompts[index], 1
            row_budgets[row], row_seeds[row] = budgets[index], seeds[index]
        inputs = split_rows((ids, segments), mesh)
        state, source = _begin(graph, mesh, strategy.beams, max_new_tokens, parameters, *inputs)
        # What a translator writes follows its start token, and not its source.
        is_decoder, start = getattr(model.config, "causal", False), model.config.start_id
        before = np.where(segments, ids, NO_TOKEN) if is_decoder else np.full((rows, 1), start)
        steps, finished = 0, False
        while not finished:
            steps += 1 if stream else STEPS_AT_ONCE
            state = _advance(
                graph, strategy, weights, state, source, steps, before, row_budgets, row_seeds
            )
            finished = bool(on_host(state.done).all())
            if stream or finished:
                tokens, lengths = on_host(state.tokens), on_host(state.lengths)
                for row, index in enumerate(indices):
                    yield index, tokens[row, : lengths[row]].tolist()
        del state, source  # or two caches would be held while the next one is made
        heap.return_freed_memory()


def padded_size(tokens: int) -> int:
    """Powers of two, so that few shapes compile."""
    return power_of_two(max(16, tokens))


def _limits(config: NetworkConfig, held: int, mesh: Mesh | None) -> tuple[int, int]:
    """The most rows and slots. A cache counts twice, since beams and the prefill copy it."""
    devices, each = present_devices(), in_one_block(config, Rows(1))
    if isinstance(config, TransformerConfig):
        layers = config.decoder_layers or config.layers
        each += 2 * 2 * layers * config.key_width * jnp.dtype(config.precision).itemsize
    shares = row_devices(mesh) if mesh and devices.memory else 1
    rows = devices.fitting(16 * config.vocab_size, held, ROWS, MOST_ROWS)
    return shares * rows, shares * devices.fitting(each, held, SLOTS, MOST_SLOTS)


def _batches(
    prompts: Sequence[Tokens], budgets: Sequence[int], width: int, most_rows: int, most_slots: int
) -> Iterator[tuple[list[int], int, int, int]]:
    """Prompts of like length."""
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while waiting:
        length = padded_size(len(prompts[waiting[0]]))
        max_new_tokens = padded_size(max(budgets[index] for index in waiting[:most_rows]))
        fitting = min(most_rows, most_slots // (length + max_new_tokens)) // width
        rows = min(power_of_two(fitting + 1) // 2 or 1, power_of_two(len(prompts)))
        yield waiting[:rows], rows, length, max_new_tokens
        del waiting[:rows]


def _compiled(function: Callable, **options: Any) -> Callable:
    """`jax.jit`, put off until the first call, since asking for the backend starts it."""

    @cache
    def jitted() -> Callable:
        on_a_cpu = jax.default_backend() == "cpu"
        return jax.jit(function, compiler_options=NO_HOISTING if on_a_cpu else None, **options)

    return wraps(function)(lambda *arguments: jitted()(*arguments))


@partial(_compiled, static_argnums=(0, 1, 2, 3))
def _begin(
    graph: Graph,
    mesh: Mesh | None,
    width: int,
    max_new_tokens: int,
    parameters: Parameters,
    ids: Int[Array, "rows length"],
    segments: Int[Array, "rows length"],
) -> tuple[Any, Any]:
    with tracing_on(mesh) if mesh else nullcontext():  # A fused kernel must know its shards.
        first, cache, source = join_parameters(graph, parameters).start(
            ids, segments, max_new_tokens
        )
    if width == 1:
        return sampling.begin(first, cache, max_new_tokens), source
    return beams.begin(first, cache, max_new_tokens, width), source


@partial(_compiled, static_argnums=0, donate_argnums=3)
def _advance(
    graph: Graph,
    strategy: Strategy,
    parameters: Parameters,
    state: Any,
    source: Any,
    until: Int[Array, ""],
    prompts: Int[Array, "rows length"],
    budgets: Int[Array, " rows"],
    seeds: UInt32[Array, " rows"],
) -> Any:
    def step(tokens: Array, cache: Any) -> tuple[Array, Any]:
        logits, cache = join_parameters(graph, parameters).step(tokens, cache, source)
        return logits[:, : strategy.vocab_size], cache

    ends = jnp.array(strategy.ends, jnp.int32)
    adjust = partial(
        strategy.constraints.applied,
        prompts=prompts.repeat(strategy.beams, axis=0),
        budgets=budgets.repeat(strategy.beams),
        ends=strategy.ends,
    )
    if strategy.beams > 1:
        return beams.advance(step, state, until, budgets, ends, strategy.length_penalty, adjust)
    keys = jax.vmap(jax.random.key)(seeds)
    return sampling.advance(step, state, until, budgets, ends, strategy.sampler, keys, adjust)
