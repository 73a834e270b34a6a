"""What a run needs on each device. `nlm plan` prints this, and the run's defaults follow it."""

import math
from typing import Any, NamedTuple

import jax

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.inference.forward import capacity_for
from nlm_jax.kernels.chunked_loss import chunk_count
from nlm_jax.models.cost import FLOAT32, Rows, in_one_block, item_size, kept_by_block
from nlm_jax.parameters import Parameters
from nlm_jax.runtime.hardware import Devices
from nlm_jax.runtime.sharding import AnyMesh, bytes_on_a_device, platform, row_devices
from nlm_jax.training.interface import Batch, SparseLoss
from nlm_jax.training.muon import is_orthogonalised
from nlm_jax.training.step import TrainStep


class Load(NamedTuple):
    """What a step's batch holds, as far as its memory goes."""

    rows: int
    length: int  # of each, which is that of the longest example
    logit_share: float = 0.0  # of the tokens, which get logits over the vocabulary
    has_source: bool = False  # of about as many tokens again, for an encoder
    texts: int = 1  # in a row, at most
    models_kept: int = 0  # while another is trained, as in cross-validation


class Memory(NamedTuple):
    """The bytes on one device: the first three throughout a step, and the others in one phase."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int  # of the backward pass
    working: int  # weights that the backward pass gathers or rounds, and partial gradients
    update: int = 0
    evaluation: int = 0
    saving: int = 0

    @property
    def in_a_step(self) -> int:
        in_passing = max(self.activations + self.working, self.update)
        return self.parameters + self.optimizer + self.gradients + in_passing

    @property
    def between_steps(self) -> int:
        """The peak while the model is evaluated or saved, when the gradients have been freed."""
        return self.parameters + self.optimizer + max(self.evaluation, self.saving)

    @property
    def total(self) -> int:
        return max(self.in_a_step, self.between_steps)


class RunArrays(NamedTuple):
    """A run's arrays, as shapes with their shardings."""

    trained: Parameters
    frozen: Parameters
    optimizer: int  # its bytes on a device
    can_gather: bool  # whether micro-batches share one unsharded copy of the weights

    @staticmethod
    def of(step: TrainStep) -> "RunArrays":
        arrays = step.abstract_state
        optimizer = bytes_on_a_device((arrays.optimizer, arrays.average))
        return RunArrays(arrays.parameters, step.abstract_frozen, optimizer, step.can_gather)


def estimate(
    config: RunConfig,
    network: NetworkConfig,
    load: Load,
    arrays: RunArrays,
    mesh: AnyMesh,
    devices: Devices,
) -> Memory:
    """Estimate the memory of each phase of a run whose settings are all resolved."""
    everything = arrays.trained | arrays.frozen
    trained = bytes_on_a_device(arrays.trained)
    held = bytes_on_a_device(everything)
    return Memory(
        parameters=held + load.models_kept * trained,
        gradients=trained,
        optimizer=arrays.optimizer,
        activations=activations(config, network, load, mesh),
        working=round(_working(config, network, load, arrays, mesh)),
        update=round(_update(config, network, arrays, mesh)),
        evaluation=round(_evaluation(network, load, arrays, mesh, devices)),
        # One layer's matrix, or one table, is gathered and perhaps has LoRA's update added.
        saving=2 * FLOAT32 * max(_layer_size(name, p) for name, p in everything.items()),
    )


def of_tables(tables: Parameters, loss: SparseLoss, batch: Batch, mesh: AnyMesh) -> Memory:
    """Estimate for a step that reads only some rows, and keeps one number of state for each."""
    read = jax.eval_shape(loss.rows_read, batch)
    rows = sum(FLOAT32 * ids.size * tables[name].shape[1] for name, ids in read.items())
    rows //= row_devices(mesh)
    sums = sum(FLOAT32 * table.shape[0] for table in tables.values())
    return Memory(bytes_on_a_device(tables), rows, sums, rows, 0)


def activations(config: RunConfig, network: NetworkConfig, load: Load, mesh: AnyMesh) -> int:
    """Estimate the peak of one micro-batch's activations."""
    train = config.train
    rows = _rows(load, mesh)
    stacks = stacks_in(network, load.has_source)
    # A device has whole rows of each micro-batch.
    parts = row_devices(mesh) * (train.accumulate or 1)
    tokens = load.length * math.ceil(load.rows / parts)
    kept = sum((s.layers or 1) * kept_by_block(s, rows, bool(train.lora_rank)) for s in stacks)
    # An accelerator has a recomputed block's activations beside their gradients.
    copies = 2 if train.rematerialize is True and rows.platform != "cpu" else 1
    running = max(in_one_block(stack, rows, copies) for stack in stacks)
    if train.freeze:  # No gradient goes through the blocks.
        return round(tokens * running)
    # The logits are freed before the last block's backward pass.
    return round(tokens * kept + max(tokens * running, _logits(network, load, tokens, mesh)))


def _rows(load: Load, mesh: AnyMesh) -> Rows:
    return Rows(load.length, platform(mesh), mesh.shape["tensor"], load.texts)


def stacks_in(network: NetworkConfig, has_source: bool) -> list[NetworkConfig]:
    """Return the config of each stack of layers."""
    if not isinstance(network, TransformerConfig):
        return [network, network] if has_source else [network]
    return [network, network.of_decoder()] if has_source or network.through_decoder else [network]


def _logits(network: NetworkConfig, load: Load, tokens: int, mesh: AnyMesh) -> float:
    """Count the logits that exist at once, with their gradients."""
    count = load.logit_share * tokens * network.vocab_size / _vocabulary_split(network, mesh)
    if load.logit_share < 1:  # Masked tokens get all their logits at once.
        return 2 * FLOAT32 * count
    chunks = chunk_count(tokens * network.vocab_size, load.length, platform(mesh))
    return 2 * item_size(network, platform(mesh)) * count / chunks


def _vocabulary_split(network: NetworkConfig, mesh: AnyMesh) -> int:
    return 1 if network.vocab_size % mesh.shape["tensor"] else mesh.shape["tensor"]


def _working(
    config: RunConfig, network: NetworkConfig, load: Load, arrays: RunArrays, mesh: AnyMesh
) -> float:
    """Count the weights that the backward pass gathers or rounds, and its partial gradients."""
    is_sharded = mesh.shape["fsdp"] > 1
    has_parts = (config.train.accumulate or 1) > 1
    gradients = bytes_on_a_device(arrays.trained)
    if is_sharded and has_parts and arrays.can_gather:
        # Each device has all the weights, their gradients and the sum of those.
        return mesh.shape["fsdp"] * (
            bytes_on_a_device(arrays.trained | arrays.frozen) + 2 * gradients
        )
    gathered = _gathered(network, load, arrays, mesh, 0 if arrays.frozen else FLOAT32)
    return gathered + gradients * (2 if is_sharded else 1) if has_parts else gathered


def _gathered(
    network: NetworkConfig, load: Load, arrays: RunArrays, mesh: AnyMesh, of_a_gradient: int
) -> float:
    """Count the weights that are gathered from their shards: a block's, or the logits' table."""
    if mesh.shape["fsdp"] == 1:
        return 0
    size = item_size(network, platform(mesh))
    stacks = {n: p for n, p in (arrays.trained | arrays.frozen).items() if ".blocks." in n}
    block = sum(_layer_size(name, p) for name, p in stacks.items()) / mesh.shape["tensor"]
    table = network.vocab_size * network.width if load.logit_share else 0
    largest = max(block, table / _vocabulary_split(network, mesh))
    # A stack that is sharded along its last axis is first copied into another layout.
    copied = (p for p in stacks.values() if p.sharding.spec[-1:] == ("fsdp",))
    copies = size * sum(math.prod(p.sharding.shard_shape(p.shape)) for p in copied)
    # Experts are picked out of their stack before they are rounded, and are copied for each round.
    experts = [p for p in stacks.values() if p.ndim > 3]
    copies += (2 if of_a_gradient else 1) * bytes_on_a_device(experts)
    copies += of_a_gradient * sum(math.prod(p.shape[1:]) for p in experts) / mesh.shape["tensor"]
    return copies + largest * (2 * size + of_a_gradient)


def _update(config: RunConfig, network: NetworkConfig, arrays: RunArrays, mesh: AnyMesh) -> float:
    if config.code.optimizer or config.optim.name == "adafactor":
        return bytes_on_a_device(arrays.trained)  # The updates may all exist before any is applied.
    if not config.optim.name.endswith("muon"):
        return 0
    hidden = (p for n, p in arrays.trained.items() if is_orthogonalised(n, p, config.optim.muon_on))
    stacks = list(map(_whole_matrices, hidden))
    if mesh.shape["fsdp"] * mesh.shape["tensor"] > 1:  # Trading a stack takes three more copies.
        stacks.append(3 * max(stacks, default=0))
    return item_size(network, platform(mesh)) * sum(stacks)


def _whole_matrices(stack: Any) -> int:
    """Count the elements of the matrices that one device orthogonalises."""
    shard = stack.sharding.shard_shape(stack.shape)
    matrix = math.prod(stack.shape[-2:])
    return math.ceil(math.prod(shard) / matrix) * matrix


def _evaluation(
    network: NetworkConfig, load: Load, arrays: RunArrays, mesh: AnyMesh, devices: Devices
) -> float:
    everything = arrays.trained | arrays.frozen
    held = bytes_on_a_device(everything)
    tokens = max(load.length, capacity_for(network, held, mesh, devices).tokens)
    rows = _rows(load, mesh)._replace(texts=1)
    running = tokens * max(in_one_block(s, rows) for s in stacks_in(network, load.has_source))
    needed = max(running, _logits(network, load, tokens, mesh) / 2)
    # The saved model is loaded again to be scored, and only a writer's base stays in bfloat16.
    if network.precision == "float32" or load.logit_share < 1:
        widened = sum(bytes_on_a_device(p) for p in arrays.frozen.values() if p.dtype.itemsize == 2)
        needed += max(0, widened - arrays.optimizer)
    return needed + _gathered(network, load, arrays, mesh, of_a_gradient=0)


def _layer_size(name: str, parameter: Any) -> int:
    return math.prod(parameter.shape[1:] if ".blocks." in name else parameter.shape)
