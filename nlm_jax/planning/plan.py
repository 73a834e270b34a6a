"""`nlm plan`: what a run would be and need, on these devices or others, with nothing allocated."""

import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_settings
from nlm_jax.data.batching.packing import round_up
from nlm_jax.errors import NlmError
from nlm_jax.layers.stack import configured
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import count_parameters, join_parameters, parameter_axes, split_parameters
from nlm_jax.planning import absent_gpus, defaults, hlo, memory
from nlm_jax.planning.device_settings import fitted, kernel_for
from nlm_jax.planning.preparation import prepare
from nlm_jax.runtime import hardware
from nlm_jax.runtime.sharding import RULES, AnyMesh, abstract_mesh_for, mesh_over, row_devices
from nlm_jax.tasks import task_of
from nlm_jax.tasks.base.job import Load, training_config
from nlm_jax.tasks.base.start import open_without_weights
from nlm_jax.tasks.base.task import Task
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Batch, SparseTask

LONGEST = 2048  # tokens in a row, with no data to go by, unless data.max_length says otherwise


class Compiled(NamedTuple):
    figures: dict[str, Any]
    gradients: str  # the optimised HLO of each program
    update: str


@dataclasses.dataclass(frozen=True)
class Planned:
    config: RunConfig
    network: NetworkConfig
    model: Any  # of abstract arrays
    task: Any
    batch: Batch  # the largest
    accumulate: int  # the parts into which the trainer divides it
    load: Load
    attention: str  # which kernel it takes, and why
    flops: float  # of a step
    mesh: AnyMesh
    devices: hardware.Devices

    def step(self) -> TrainStep:
        where = self.mesh, self.devices
        return memory.abstract_step(self.model, self.task, self.config, *where, self.accumulate)

    def on(self, devices: Sequence[Any]) -> Self:
        """Moved from its imagined mesh to one of these devices, still with nothing allocated."""
        mesh = mesh_over(devices, tuple(self.mesh.shape.values()))
        graph, outlines = split_parameters(self.model)
        placed = {
            name: outline.update(sharding=jax.NamedSharding(mesh, outline.sharding.spec))
            for name, outline in outlines.items()
        }
        return dataclasses.replace(self, mesh=mesh, model=join_parameters(graph, placed))

    def compiled(self) -> Compiled:
        """Run XLA's compiler on the two programs of a step."""
        if isinstance(self.task, SparseTask):
            raise NlmError(f"--compile is not for {self.config.task}.\nLeave it out.")
        here = nullcontext(jax.devices())
        with here if self.devices.are_here else absent_gpus.stand_ins(self.devices) as devices:
            step = self.on(devices).step()
            lowered = step.trace(self.batch).lower(), step.trace_update().lower()
        with ThreadPoolExecutor(2) as pool:
            programs = list(pool.map(jax.stages.Lowered.compile, lowered))
        gradients, update = (str(program.as_text()) for program in programs)
        figures = {
            "memory_per_device": self._by_xla(*(program.memory_analysis() for program in programs)),
            "collectives": hlo.collectives(gradients),
            "update_collectives": hlo.collectives(update),
            "attention_kernel": hlo.attention_kernel(gradients),
        }
        return Compiled(figures, gradients, update)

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
        needed = self._memory()
        return {
            "config": {"task": self.config.task} | as_settings(self.config),
            "devices": dataclasses.asdict(self.devices),
            "mesh": dict(self.mesh.shape),
            "attention": self.attention,
            "parameters": count_parameters(self.model),
            "sharding": self._sharding(),
            "memory_per_device": needed._asdict() | {"total": needed.total},
            "flops_per_step": self.flops,
        }

    def _memory(self) -> memory.Memory:
        if isinstance(self.task, SparseTask):
            return memory.of_tables(
                split_parameters(self.model)[1], self.task, self.batch, self.mesh
            )
        state = memory.RunArrays.of(self.step())
        return memory.estimate(self.config, self.network, self.load, state, self.mesh, self.devices)

    def _sharding(self) -> dict[str, Any]:
        axes, found = parameter_axes(self.model), {}
        for name, array in split_parameters(self.model)[1].items():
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


def plan(config: RunConfig, devices: str | None = None) -> Planned:
    """Work out a run's settings, sharding, memory and FLOPs, without allocating its model.

    - `config` describes the run. If it names no data, every example is assumed to have the maximum
      length.
    - `devices` is a count and a kind, such as "64xh100". The default is this machine's devices.

    Return a `Planned`, whose `summary()` has what `nlm plan` prints.
    """
    task = task_of(config)
    machine = hardware.named_devices(devices) if devices else hardware.present_devices()
    mesh = abstract_mesh_for(machine, **vars(config.mesh))
    if config.data.train is None:
        return _without_data(task, config, mesh, machine)
    with TemporaryDirectory() as scratch:
        job = prepare(config, Path(scratch, "tokenizer"))
    config = defaults.resolve(config, job, mesh, machine)
    load = job.load(config)
    attention = kernel_for(config, job.start, machine, load.texts).describe()
    config = fitted(config, job.task, job.start, load, mesh, machine)
    model = job.set_up(config, mesh)
    batch = max(job.example_batches(), key=lambda b: sum(a.size for a in jax.tree.leaves(b)))
    flops = job.work().flops * job.order(config).batch_size
    parts = job.schedule().accumulate
    return Planned(
        config, job.network, model, job, batch, parts, load, attention, flops, mesh, machine
    )


def _without_data(
    task: Task, config: RunConfig, mesh: AnyMesh, machine: hardware.Devices
) -> Planned:
    start, train, family = open_without_weights(task, config), config.train, task.family
    shape, devices = start.config.network, row_devices(mesh)
    defaults.check_mesh(config, shape, mesh)
    start.check_length(length := config.data.max_length or min(shape.max_positions, LONGEST))
    size = train.batch_size or max(math.ceil((train.batch_tokens or 0) / length), devices)
    known = {
        "model.name": start.name,
        "data.max_length": length,
        "train.batch_size": size,
        "train.precision": train.precision or machine.precision,
        "mesh.data": mesh.shape["data"],
    }
    config = apply(defaults.with_usual_optimizer(config, task, start), known)
    config = defaults.for_a_fused_kernel(config, start, machine)
    load = Load(size, length, task.logit_share(train), family == "encoder-decoder")
    attention = kernel_for(config, start, machine).describe()
    config = fitted(config, task, start, load, mesh, machine)

    parts = config.train.accumulate or 1
    ids = np.ones((round_up(size, devices * parts), length), np.int32)
    network = training_config(start, config)
    sketch = task.sketch(start, network, mesh, ids, train)
    model = configured(sketch.model, packed=False)
    flops = size * training_flops(shape, length, length * load.has_source, load.logit_share)
    return Planned(
        config, network, model, sketch, sketch.batch, parts, load, attention, flops, mesh, machine
    )
