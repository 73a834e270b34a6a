"""From prompts of any lengths to new tokens: batching, compiling, and driving the loops."""

import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from nlm_jax import heap
from nlm_jax.config.architecture import Precision, TransformerConfig
from nlm_jax.config.run import DecodeConfig
from nlm_jax.data.batching.packing import power_of_two
from nlm_jax.decoding import beams, sampling
from nlm_jax.decoding.constraints import NO_CONSTRAINTS, NO_TOKEN, Constraints
from nlm_jax.decoding.sampling import Sampler
from nlm_jax.decoding.uncached import Uncached, can_use_cache, is_generator, reads_source
from nlm_jax.errors import NlmError
from nlm_jax.layers.kernel_choice import for_inference
from nlm_jax.models.cost import Rows, in_one_block
from nlm_jax.parameters import Graph, Parameters, is_matrix, join_parameters, split_parameters
from nlm_jax.runtime.hardware import present_devices
from nlm_jax.runtime.hosts import of_the_first, on_host
from nlm_jax.runtime.sharding import bytes_on_a_device, mesh_of, row_devices, split_rows, tracing_on
from nlm_jax.runtime.unstacking import stacked, unstacked

Tokens = list[int]
Prompts = Int[np.ndarray | Array, "rows length"]  # ids or segments, padded on the left
# Rows, with beams included, and the cache's slots over all the rows: on a CPU, and at most.
ROWS, MOST_ROWS = 64, 256
SLOTS, MOST_SLOTS = 2**13, 2**20
LOGITS = 2**27  # that a user's module gives at once on a CPU
UNKNOWN_ACTIVATIONS = 2**18  # bytes that are allowed for each token in a user's module
STEPS_AT_ONCE = 16  # A compiled loop cannot be interrupted, so it returns now and then.
# To read one row of a bfloat16 table in a loop, XLA would widen all of it beforehand on a CPU.
NO_HOISTING: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Strategy:
    """How each token is chosen, and which tokens end a text."""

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
        """Return the strategy that the `decode` settings ask for."""
        temperature = config.temperature
        if temperature is None:
            is_narrowed = config.top_k is not None or config.top_p is not None
            temperature = 1.0 if is_narrowed else 0.0
        if config.beams > 1 and temperature:
            raise NlmError(
                "Beam search does not sample.\nSet either decode.beams, or decode.temperature, "
                "decode.top_k and decode.top_p."
            )
        sampler = Sampler.of(temperature, config.top_k, config.top_p)
        penalty = float(config.length_penalty)
        return Strategy(sampler, config.beams, penalty, tuple(ends), vocab_size, constraints)


def seeds_for(prompts: Sequence[Tokens], seed: int | None) -> list[int]:
    """Return a seed for each prompt, which depends on no other prompt but its own repeats."""
    seed = of_the_first(secrets.randbits(32)) if seed is None else seed
    repeats = Counter[tuple[int, ...]]()
    seeds = []
    for prompt in map(tuple, prompts):
        seeds.append(zlib.crc32(repr((seed, repeats[prompt], prompt)).encode()))
        repeats[prompt] += 1
    return seeds


def generate(
    model: nnx.Module,
    prompts: Sequence[Tokens],
    budgets: Sequence[int],
    seeds: Sequence[int],
    strategy: Strategy,
    *,
    stream: bool = False,
    positions: int | None = None,
) -> Iterator[tuple[int, Tokens]]:
    """Yield a prompt's index and its new tokens: once at the end or, in a `stream`, as they grow.

    `model` is a `Generator`, or any module whose `model(ids, segments, key=None)` gives logits.
    Such a module is decoded without a cache, from rows that are padded on the right. It is never
    given a row that is longer than `positions`, and so sees only the end of a longer text.
    """
    served = for_inference(model, most_texts=1)
    has_cache = can_use_cache(model)
    graph, weights = split_parameters(served if has_cache else Uncached(served, positions))
    parameters = stacked(weights)  # The prefill scans over the layers, and so compiles only one.
    if is_generator(model):
        weights = for_steps(weights, model.config.precision)
    mesh = mesh_of(parameters)
    step_mesh = None if has_cache else mesh  # Only a step over whole rows has any to shard.
    limits = _limits(model, strategy.vocab_size, bytes_on_a_device(parameters), mesh)
    stream = stream and strategy.beams == 1  # The best beam is known only at the end.
    for indices, rows, length, room in _batches(prompts, budgets, strategy.beams, *limits):
        ids, segments = np.zeros((2, rows, length), np.int32)
        row_budgets = np.ones(rows, np.int32)
        row_seeds = np.zeros(rows, np.uint32)
        for row, index in enumerate(indices):
            size = len(prompts[index])
            ids[row, -size:] = prompts[index]
            segments[row, -size:] = 1
            row_budgets[row] = budgets[index]
            row_seeds[row] = seeds[index]
        inputs = split_rows((ids, segments), mesh)
        state, source = _begin(graph, mesh, strategy.beams, room, parameters, *inputs)
        by_row = _read_before(model, ids, segments), row_budgets, row_seeds
        steps = 0
        finished = False
        while not finished:
            steps += 1 if stream else STEPS_AT_ONCE
            state = _advance(graph, step_mesh, strategy, weights, state, source, steps, *by_row)
            finished = bool(on_host(state.done).all())
            if stream or finished:
                tokens = on_host(state.tokens)
                lengths = on_host(state.lengths)
                for row, index in enumerate(indices):
                    yield index, tokens[row, : lengths[row]].tolist()
        del state, source  # Otherwise two caches would be held while the next one is made.
        heap.return_freed_memory()


def for_steps(parameters: Parameters, precision: Precision) -> Parameters:
    """Arrange the weights so that a step reads each once and copies none.

    A step does few FLOPs for each weight, so its time is that of reading them.
    """
    if precision == "float32":  # A matrix that is held in bfloat16 stays so.
        return unstacked(parameters)
    wide = {
        name: array
        for name, array in stacked(parameters).items()
        if is_matrix(name) and any(leaf.dtype != precision for leaf in jax.tree.leaves(array))
    }
    return unstacked(parameters | optax.tree.cast(wide, precision))


def _read_before(model: nnx.Module, ids: Prompts, segments: Prompts) -> Prompts:
    """Return what the new tokens follow: the prompts, or a translator's start token."""
    if reads_source(model):
        return np.full((len(ids), 1), model.config.start_id)
    return np.where(segments, ids, NO_TOKEN)


def padded_size(tokens: int) -> int:
    """Round a number of tokens up to a power of two, so that few shapes are compiled."""
    return power_of_two(max(16, tokens))


def _limits(model: nnx.Module, vocab_size: int, held: int, mesh: Mesh | None) -> tuple[int, int]:
    """Return the most rows and the most slots that a batch may have."""
    devices = present_devices()
    if is_generator(model):
        config = model.config
        vocab_size = config.vocab_size
        slots_on_a_cpu = SLOTS
        each = in_one_block(config, Rows(1))
        if isinstance(config, TransformerConfig):
            # A cache counts twice, since beams and the prefill copy it.
            layers = config.decoder_layers or config.layers
            each += 2 * 2 * layers * config.key_width * jnp.dtype(config.precision).itemsize
    else:  # The module gives logits for every slot.
        slots_on_a_cpu = min(SLOTS, LOGITS // vocab_size)
        each = UNKNOWN_ACTIVATIONS + 8 * vocab_size
    shares = row_devices(mesh) if mesh and devices.memory else 1
    rows = devices.fitting(16 * vocab_size, held, ROWS, MOST_ROWS)
    return shares * rows, shares * devices.fitting(each, held, slots_on_a_cpu, MOST_SLOTS)


def _batches(
    prompts: Sequence[Tokens], budgets: Sequence[int], width: int, most_rows: int, most_slots: int
) -> Iterator[tuple[list[int], int, int, int]]:
    """Group prompts of like length, and yield their indices, rows, length and room."""
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while waiting:
        length = padded_size(len(prompts[waiting[0]]))
        room = padded_size(max(budgets[index] for index in waiting[:most_rows]))
        fitting = min(most_rows, most_slots // (length + room)) // width
        rows = min(power_of_two(fitting + 1) // 2 or 1, power_of_two(len(prompts)))
        yield waiting[:rows], rows, length, room
        del waiting[:rows]


def _compiled(function: Callable, **options: Any) -> Callable:
    """Put `jax.jit` off until the first call, since asking for the backend starts it."""

    @cache
    def jitted() -> Callable:
        on_a_cpu = jax.default_backend() == "cpu"
        return jax.jit(function, compiler_options=NO_HOISTING if on_a_cpu else None, **options)

    return wraps(function)(lambda *arguments: jitted()(*arguments))


@partial(_compiled, static_argnums=(0, 1, 2, 3))
def _begin(
    graph: Graph, mesh: Mesh | None, width: int, room: int, parameters: Parameters, *inputs: Prompts
) -> tuple[Any, Any]:
    """Read the prompts' ids and segments, and return the first state of the loop and any source."""
    with tracing_on(mesh):  # A fused kernel must know its shards.
        first, cache, source = join_parameters(graph, parameters).start(*inputs, room)
    if width == 1:
        return sampling.begin(first, cache, room), source
    return beams.begin(first, cache, room, width), source


@partial(_compiled, static_argnums=(0, 1), donate_argnums=4)
def _advance(
    graph: Graph,
    mesh: Mesh | None,
    strategy: Strategy,
    parameters: Parameters,
    state: Any,
    source: Any,
    until: Int[Array, ""],
    prompts: Int[Array, "rows length"],
    budgets: Int[Array, " rows"],
    seeds: UInt32[Array, " rows"],
) -> Any:
    """Go on decoding a batch, up to step `until`."""

    def step(tokens: Array, cache: Any) -> tuple[Array, Any]:
        with tracing_on(mesh):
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
