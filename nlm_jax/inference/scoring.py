"""The log-probability that a model gives to each of many continuations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement, lay_out
from nlm_jax.decoding.generate import Tokens
from nlm_jax.decoding.uncached import LENGTH, TOLERANCE, is_generator
from nlm_jax.errors import BadText, NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import batches, results
from nlm_jax.runtime.hosts import on_host

TOKENS_AT_ONCE = 256  # of a row, whose logits are held together


class Scored(NamedTuple):
    """A continuation to score, and what the model reads before it."""

    prompt: Any  # as it was given, to quote in an error
    context: Tokens  # which the decoder reads first
    continuation: Tokens
    source: Tokens | None = None  # of an encoder-decoder


def log_probabilities(
    spec: ModelSpec, module: nnx.Module, mesh: Mesh, examples: Sequence[Scored], positions: int
) -> Float[np.ndarray, " examples"]:
    """Return log p(continuation | context) = sum_t log p(x_t | x_<t) for each example, in nats."""
    return 0 - _summed(spec, module, mesh, examples, positions, _token_losses)[:, 0]


def likelihoods_and_misses(
    spec: ModelSpec, module: nnx.Module, mesh: Mesh, examples: Sequence[Scored], positions: int
) -> tuple[Float[np.ndarray, " examples"], Float[np.ndarray, " examples"]]:
    """Return the same, and how many tokens of each continuation are not the likeliest one."""
    losses, misses = _summed(spec, module, mesh, examples, positions, _losses_and_misses, 2).T
    return -losses, misses


def _summed(
    spec: ModelSpec,
    module: nnx.Module,
    mesh: Mesh,
    examples: Sequence[Scored],
    positions: int,
    measure: Callable[[Any, dict], Float[Array, "rows length numbers"]],
    numbers: int = 1,
) -> Float[np.ndarray, "examples numbers"]:
    """Add up so many numbers of each token over each example's continuation."""
    _check(spec, examples, positions)
    sums = np.zeros((len(examples), numbers))
    chosen = np.flatnonzero([len(example.continuation) for example in examples])
    if not len(chosen):
        return sums
    examples = [examples[index] for index in chosen.tolist()]
    whole = [example.context + example.continuation for example in examples]
    columns: dict[str, list[Any]] = {
        "ids": [ids[:-1] for ids in whole],
        "targets": [ids[1:] for ids in whole],
        "counted": [[0] * (len(e.context) - 1) + [1] * len(e.continuation) for e in examples],
    }
    if examples[0].source:
        columns["source"] = [example.source for example in examples]
    spans = {name: _end_to_end(rows) for name, rows in columns.items()}
    sizes = np.max([lengths for _, _, lengths in spans.values()], axis=0)

    def work() -> Iterator[tuple[Int[np.ndarray, "rows length"], dict]]:
        for placement, length in scoring_batches(spec, module, sizes, mesh):
            rows = {name: lay_out(*span, placement, length) for name, span in spans.items()}
            ids, segments = rows["ids"]
            inputs = {"ids": ids, "segments": segments}
            if "source" in rows:
                inputs["source_ids"], inputs["source_segments"] = rows["source"]
            owners = np.take_along_axis(placement, segments - 1, 1)
            owners[rows["counted"][0] == 0] = EMPTY
            yield owners, {"inputs": inputs, "targets": rows["targets"][0]}

    for owners, found in results(module, mesh, measure, work()):
        np.add.at(sums, chosen[owners[owners != EMPTY]], found[owners != EMPTY])
    return sums


def scoring_batches(
    spec: ModelSpec, module: nnx.Module, sizes: Lengths, mesh: Mesh
) -> Iterator[tuple[Placement, int]]:
    """Yield batches that hold each example once, and that a user's module has positions for."""
    network = spec.network
    return batches(module, sizes, mesh, network.max_positions if network.is_generic else None)


def check_reads_no_future(module: nnx.Module, network: NetworkConfig) -> None:
    """Refuse a user's decoder whose logits for the start of a text change with its ending."""
    length = min(LENGTH, network.max_positions)
    if not (kept := length // 2):
        return
    ids = np.arange(length, dtype=np.int32)[None]
    texts = ids % network.vocab_size, (ids + (ids >= kept)) % network.vocab_size
    graph, parameters, *rest = nnx.split(module, nnx.Param, ...)

    def awakened(array: Array) -> Array:
        """Fill a parameter that starts at zero, which would hide what its layer can read."""
        noise = 0.1 * jnp.sin(jnp.arange(1, array.size + 1)).reshape(array.shape)
        return jnp.where(array.any(), array, noise.astype(array.dtype))

    @jax.jit
    def logits(parameters: nnx.State, rest: list, ids: Int[Array, "1 length"]) -> Array:
        copy: Any = nnx.merge(graph, jax.tree.map(awakened, parameters), *rest, copy=True)
        return copy(ids, jnp.ones_like(ids), key=None)[0, :kept].astype(jnp.float32)

    first, second = (on_host(logits(parameters, rest, text)) for text in texts)
    if np.abs(first - second).max() > TOLERANCE * first.std():
        raise NlmError(
            f"In {type(module).__name__}, a token's logits depend on the tokens after it, so the "
            "model would read what it is to predict.\nMake it causal: mask its attention, and use "
            "no batch norm."
        )


def advice_on_length(spec: ModelSpec) -> str:
    """Say what can be done about a text that is too long for a model."""
    if spec.network.has_last_position:
        return "Shorten it."
    return "Shorten it, or go beyond its training with data.max_length."


def _check(spec: ModelSpec, examples: Sequence[Scored], positions: int) -> None:
    for index, (prompt, context, continuation, source) in enumerate(examples):
        if (length := max(len(context + continuation) - 1, len(source or ()))) > positions:
            problem = f"has {length:,} tokens with its continuation, but {spec.name} reads"
            raise BadText(index, str(prompt), f"{problem} {positions:,}.\n{advice_on_length(spec)}")
        if not context:
            raise BadText(index, "", "is empty, and the model has no start token.\nGive a prompt.")
        spec.check_id(max(context + continuation + (source or [])))


def _end_to_end(rows: Sequence[Tokens]) -> tuple[Int[np.ndarray, " tokens"], Lengths, Lengths]:
    """Join the rows, and return the start and the length of each with them."""
    lengths = np.array([len(row) for row in rows])
    return np.concatenate(rows), lengths.cumsum() - lengths, lengths


def _token_losses(module: Any, batch: dict) -> Float[Array, "rows length 1"]:
    return _of_each_token(module, batch, lambda *pair: ops.cross_entropy(*pair)[..., None])


def _losses_and_misses(module: Any, batch: dict) -> Float[Array, "rows length 2"]:
    def both(logits: Array, targets: Array) -> Array:
        return jnp.stack([ops.cross_entropy(logits, targets), logits.argmax(-1) != targets], -1)

    return _of_each_token(module, batch, both)


def _of_each_token(
    module: Any, batch: dict, measure: Callable[[Array, Array], Array]
) -> Float[Array, "rows length numbers"]:
    """Apply a function to the logits and the targets, without holding all the logits at once."""
    if not is_generator(module):
        return measure(module(**batch["inputs"], key=None), batch["targets"])

    def at_one_place(column: tuple[Array, Array]) -> Array:
        x, targets = column
        return measure(module.to_logits(x), targets)

    columns = module.vectors(**batch["inputs"]).swapaxes(0, 1), batch["targets"].T
    return jax.lax.map(at_one_place, columns, batch_size=TOKENS_AT_ONCE).swapaxes(0, 1)
