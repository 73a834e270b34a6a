"""What a training step needs on each device, from its trace alone."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.models.cost import block_activation_bytes
from nlm_jax.parameters import Parameters
from nlm_jax.sharding import AnyMesh, row_devices
from nlm_jax.training.state import State
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Batch, SparseTask

WHOLE_ON_EACH = 0.35  # of a block's activations, which the tensor axis does not split


class Memory(NamedTuple):
    """In bytes."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int  # kept from the forward pass for the backward one
    working: int  # weights that are gathered or rounded, and a table's gradient


def bytes_on_a_device(arrays: Iterable[Any]) -> int:
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays)


def of_the_optimizer(state: State) -> int:
    return bytes_on_a_device(jax.tree.leaves((state.optimizer, state.average)))


def estimate(
    step: TrainStep, batch: Batch, accumulate: int, config: NetworkConfig, mesh: AnyMesh
) -> Memory:
    state, frozen = step.abstract_state, step.abstract_frozen
    trained = state.parameters
    trained_bytes, everything = bytes_on_a_device(trained.values()), trained | frozen
    parts = accumulate * row_devices(mesh)
    micro = jax.tree.map(lambda a: a[: max(1, len(a) // parts)], batch)
    fsdp, tensor = mesh.shape["fsdp"], mesh.shape["tensor"]
    split = WHOLE_ON_EACH + (1 - WHOLE_ON_EACH) / tensor

    weights = {shape for name, p in everything.items() for shape in _shapes_of(name, p.shape)}
    activations = logits = copies = 0.0
    has_logits = False
    for kept in _kept_for_backward(step, micro):
        has_logits |= config.vocab_size in kept.shape
        size = kept.size * getattr(kept.dtype, "itemsize", 4)
        if kept.shape in weights:
            # A slice of the stack stays in its shards. What was rounded or summed was gathered.
            copies += size / tensor / (fsdp if kept.ndim > 2 and kept.dtype == "float32" else 1)
        elif kept.shape[-1:] == (config.vocab_size,):
            logits += size / tensor
        else:
            activations += size * split

    block = 0.0
    if isinstance(config, TransformerConfig) and config.rematerialize is True:
        rows, length = max(a.shape[:2] for a in jax.tree.leaves(micro["inputs"]))
        block = rows * length * block_activation_bytes(config, length) * split
    gathered, whole_gradients = 0.0, accumulate > 1 and fsdp > 1 and step.can_gather
    if whole_gradients:  # Each device has all the weights, their gradients and the sum of those.
        gathered = (
            4 * sum(p.size * (1 + 2 * (n in trained)) for n, p in everything.items()) / tensor
        )
    elif fsdp > 1:  # One block's weights and gradients, and the same three for the logits' table.
        block_weights = sum(
            math.prod(p.shape[1:]) for n, p in everything.items() if ".blocks." in n
        )
        table = config.vocab_size * config.width / (1 if config.vocab_size % tensor else tensor)
        gathered = 8 * block_weights / tensor + 12 * table * has_logits
    return Memory(
        parameters=bytes_on_a_device(everything.values()),
        gradients=trained_bytes * (2 if accumulate > 1 and not whole_gradients else 1),
        optimizer=of_the_optimizer(state),
        activations=round(activations + max(logits, block)),  # the logits are freed first
        working=round(copies + gathered),
    )


def of_tables(tables: Parameters, task: SparseTask, batch: Batch, mesh: AnyMesh) -> Memory:
    """For a step that reads only some rows, and keeps one number of state for each."""
    read = jax.eval_shape(task.rows_read, batch)
    rows = sum(4 * ids.size * tables[name].shape[1] for name, ids in read.items())
    rows //= row_devices(mesh)
    sums = sum(4 * table.shape[0] for table in tables.values())
    return Memory(bytes_on_a_device(tables.values()), rows, sums, rows, 0)


def _kept_for_backward(step: TrainStep, batch: Batch) -> list[Any]:
    def forward(trained: Parameters, frozen: Parameters, batch: Batch) -> Any:
        key = jax.random.key(0)
        return jax.vjp(lambda p: step.loss(p, frozen, batch, key), trained, has_aux=True)[1]

    abstract = step.abstract_state.parameters, step.abstract_frozen
    whole = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, p.dtype), abstract)
    program = jax.make_jaxpr(forward)(*whole, batch).jaxpr
    given = set(map(id, program.invars))
    return list({id(v): v.aval for v in program.outvars if id(v) not in given}.values())


def _shapes_of(name: str, shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Of a matrix either way round; of a stack of them, also without the last, and the last."""
    layers = [shape[:1], (shape[0] - 1,), ()] if ".blocks." in name else [()]
    matrix = shape[len(layers[0]) :]
    if len(matrix) == 2:
        yield from (some + either for some in layers for either in (matrix, matrix[::-1]))
