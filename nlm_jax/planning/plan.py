"""`nlm plan`: what a run would be and need, on these devices or others, with nothing allocated."""

import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import jax
from flax import nnx

from nlm_jax.config.architecture import NetworkConfig, Word2VecConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_settings
from nlm_jax.data.batching.packing import round_up
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.layers.stack import configured
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import count_parameters, join_parameters, parameter_axes, split_parameters
from nlm_jax.planning import absent_gpus, defaults, hlo, memory
from nlm_jax.planning.abstract import abstract_step, stand_in
from nlm_jax.planning.device_settings import fitted_to, load_of, training_config
from nlm_jax.planning.memory import Load
from nlm_jax.planning.resolved import ResolvedRun
from nlm_jax.runtime import hardware
from nlm_jax.runtime.sharding import RULES, AnyMesh, abstract_mesh_for, mesh_over, row_devices
from nlm_jax.tasks import task_of
from nlm_jax.tasks.base_model import open_without_weights
from nlm_jax.tasks.batches import TrainingData
from nlm_jax.tasks.task import Task
from nlm_jax.training.interface import Batch, Loss, SparseLoss
from nlm_jax.training.step import TrainStep

LONGEST = 2048  # tokens in a row, with no data to go by, unless data.max_length says otherwise


class Compiled(NamedTuple):
    numbers: dict[str, Any]
    gradients: str  # the optimised HLO of each program
    update: str


@dataclasses.dataclass(frozen=True)
class Planned:
    """A run as it would be, with a module of abstract arrays."""

    config: RunConfig
    network: NetworkConfig
    module: nnx.Module
    loss: Loss | SparseLoss
    batch: Batch  # the largest
    accumulate: int  # the parts into which the trainer divides it
    load: Load
    attention: str  # which kernel it takes, and why
    flops: float  # of a step
    mesh: AnyMesh
    devices: hardware.Devices

    def step(self) -> TrainStep:
        """Make the training step, which can be traced but not run."""
        assert not isinstance(self.loss, SparseLoss)
        return abstract_step(
            self.module, self.loss, self.config, self.mesh, self.devices, self.accumulate
        )

    def on(self, devices: Sequence[Any]) -> Self:
        """Move the plan to a mesh of these devices, still with nothing allocated."""
        mesh = mesh_over(devices, tuple(self.mesh.shape.values()))
        graph, outlines = split_parameters(self.module)
        placed = {
            name: outline.update(sharding=jax.NamedSharding(mesh, outline.sharding.spec))
            for name, outline in outlines.items()
        }
        return dataclasses.replace(self, mesh=mesh, module=join_parameters(graph, placed))

    def compiled(self) -> Compiled:
        """Run XLA's compiler on the two programs of a step."""
        if isinstance(self.loss, SparseLoss):
            raise NlmError(f"--compile is not for {self.config.task}.\nLeave it out.")
        here = nullcontext(jax.devices())
        with here if self.devices.are_here else absent_gpus.stand_ins(self.devices) as devices:
            step = self.on(devices).step()
            lowered = step.trace(self.batch).lower(), step.trace_update().lower()
        with ThreadPoolExecutor(2) as pool:
            programs = list(pool.map(jax.stages.Lowered.compile, lowered))
        gradients, update = (str(program.as_text()) for program in programs)
        numbers = {
            "memory_per_device": self._by_xla(*(program.memory_analysis() for program in programs)),
            "collectives": hlo.collectives(gradients),
            "update_collectives": hlo.collectives(update),
            "attention_kernel": hlo.attention_kernel(gradients),
        }
        return Compiled(numbers, gradients, update)

    def _by_xla(self, of_gradients: Any, of_update: Any) -> dict[str, int]:
        estimated = self._memory()
        needed = {
            "arguments": of_gradients.argument_size_in_bytes,  # the parameters, gradients and batch
            "temporary": of_gradients.temp_size_in_bytes,
            "optimizer": estimated.optimizer,
            "update": of_update.temp_size_in_bytes,
        }
        in_passing = max(needed["temporary"], needed["update"])
        in_a_step = needed["arguments"] + needed["optimizer"] + in_passing
        return needed | {"total": max(in_a_step, estimated.between_steps)}

    def summary(self) -> dict[str, Any]:
        """Return what `nlm plan` prints."""
        needed = self._memory()
        return {
            "config": {"task": self.config.task} | as_settings(self.config),
            "devices": dataclasses.asdict(self.devices),
            "mesh": dict(self.mesh.shape),
            "attention": self.attention,
            "parameters": count_parameters(self.module),
            "sharding": self._sharding(),
            "memory_per_device": needed._asdict() | {"total": needed.total},
            "flops_per_step": self.flops,
        }

    def _memory(self) -> memory.Memory:
        if isinstance(self.loss, SparseLoss):
            tables = split_parameters(self.module)[1]
            return memory.of_tables(tables, self.loss, self.batch, self.mesh)
        state = memory.RunArrays.of(self.step())
        return memory.estimate(self.config, self.network, self.load, state, self.mesh, self.devices)

    def _sharding(self) -> dict[str, Any]:
        axes = parameter_axes(self.module)
        found = {}
        for name, array in split_parameters(self.module)[1].items():
            over = tuple(array.sharding.spec)
            wanted = (RULES.get(axis or "") for axis in axes[name])
            found[name] = {
                "shape": array.shape,
                "split_over": over,
                "shard": array.sharding.shard_shape(array.shape),
                "does_not_divide": [
                    axis
                    for axis in wanted
                    if axis and self.mesh.shape[axis] > 1 and axis not in over
                ],
            }
        return found


def plan(config: RunConfig, data: TrainingData | None, devices: str | None = None) -> Planned:
    """Work out a run's settings, sharding, memory and FLOPs, without allocating its model.

    Without `data`, every example is assumed to have the maximum length. `devices` is a count and a
    kind, such as "64xh100", and by default they are this machine's.
    """
    machine = hardware.named_devices(devices) if devices else hardware.present_devices()
    mesh = abstract_mesh_for(machine, **vars(config.mesh))
    if data is None:
        return _without_data(task_of(config), config, mesh, machine)
    config = defaults.resolve_config(config, data, mesh, machine)
    load = load_of(data, config)
    config, attention = fitted_to(load, config, data.task, data.spec, mesh, machine)
    run = ResolvedRun(config, data, mesh)
    return Planned(
        config=config,
        network=run.network,
        module=run.module(),
        loss=run.loss,
        batch=max(run.batches.shapes(), key=lambda b: sum(a.size for a in jax.tree.leaves(b))),
        accumulate=run.accumulate,
        load=load,
        attention=attention,
        flops=(data.work.flops or 0) * data.order(config).batch_size,
        mesh=mesh,
        devices=machine,
    )


def _without_data(
    task: Task, config: RunConfig, mesh: AnyMesh, machine: hardware.Devices
) -> Planned:
    spec = open_without_weights(task, config)
    if isinstance(spec.network, Word2VecConfig):
        raise NlmError("The size of word2vec's tables depends on the text.\nName it with --data.")
    if task.has_classes:  # They are not known, and a head is small whatever their number.
        spec = dataclasses.replace(spec, config=spec.config.with_head(task.name, ("0", "1")))
        task = task.for_model(spec)
    defaults.check_mesh(config, spec.network, mesh)
    config = _with_full_rows(config, task, spec, mesh, machine)
    size, length = config.train.batch_size, config.data.max_length
    assert size and length
    load = Load(size, length, task.logit_share(config.train), task.family == "encoder-decoder")
    config, attention = fitted_to(load, config, task, spec, mesh, machine)

    network = training_config(spec, config)
    module = configured(task.build(spec, network, mesh), packed=False)
    parts = config.train.accumulate or 1
    rows = round_up(size, row_devices(mesh) * parts)
    batch, loss = stand_in(module, rows, length, load.logit_share, load.has_source)
    source_length = length if load.has_source else 0
    flops = size * training_flops(spec.network, length, source_length, load.logit_share)
    return Planned(
        config, network, module, loss, batch, parts, load, attention, flops, mesh, machine
    )


def _with_full_rows(
    config: RunConfig, task: Task, spec: ModelSpec, mesh: AnyMesh, machine: hardware.Devices
) -> RunConfig:
    """Resolve the settings that need no data, for examples that each fill a row."""
    train = config.train
    length = config.data.max_length or min(spec.network.max_positions, LONGEST)
    spec.check_length(length)
    size = train.batch_size or max(math.ceil((train.batch_tokens or 0) / length), row_devices(mesh))
    known = {
        "model.name": spec.name,
        "data.max_length": length,
        "train.batch_size": size,
        "train.precision": train.precision or machine.precision,
        "mesh.data": mesh.shape["data"],
    }
    config = apply(defaults.with_usual_optimizer(config, task, spec), known)
    return defaults.for_a_fused_kernel(config, spec, machine)
