"""`nlm plan`: what a run would be and need, on these devices or others, with nothing allocated."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from nlm_jax import hardware
from nlm_jax.api import absent_gpus, defaults, hlo, memory
from nlm_jax.api.preparation import prepare
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_settings
from nlm_jax.data.packing import round_up
from nlm_jax.errors import NlmError
from nlm_jax.layers.kernel_choice import choose_kernel
from nlm_jax.layers.stack import configured
from nlm_jax.models.cost import block_activation_bytes, training_flops
from nlm_jax.parameters import count_parameters, join_parameters, parameter_axes, split_parameters
from nlm_jax.sharding import RULES, AnyMesh, abstract_mesh_for, mesh_over, row_devices
from nlm_jax.tasks import task_of
from nlm_jax.tasks.base.job import training_config
from nlm_jax.tasks.base.start import open_without_weights
from nlm_jax.tasks.base.task import Task
from nlm_jax.training.adaptation import Adaptation
from nlm_jax.training.schedule import Schedule
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Batch, SparseTask

LONGEST = 2048  # tokens in a row, with no data to go by, unless data.max_length says otherwise


@dataclasses.dataclass(frozen=True)
class Planned:
    config: RunConfig
    network: NetworkConfig
    model: Any  # of abstract arrays
    task: Any
    batch: Batch  # the largest
    accumulate: int  # the parts into which the trainer divides it
    flops: float  # of a step
    mesh: AnyMesh
    devices: hardware.Devices

    def step(self) -> TrainStep:
        graph, parameters = split_parameters(self.model)
        adaptation = Adaptation.of(self.config.train)
        trained, frozen = jax.eval_shape(lambda p: adaptation.split(p, 0), parameters)
        trained, frozen = (
            {n: parameters.get(n, a) for n, a in d.items()} for d in (trained, frozen)
        )
        schedule = Schedule(
            steps=1,
            optim=dataclasses.replace(self.config.optim, beta2=0.0),  # which changes no shape
            accumulate=self.accumulate,
            adaptation=adaptation,
        )
        return TrainStep(graph, self.task, schedule, self.mesh, trained, frozen, None, self.devices)

    def on(self, devices: Sequence[Any]) -> Self:
        """Moved from its imagined mesh to one of these devices, still with nothing allocated."""
        mesh = mesh_over(devices, tuple(self.mesh.shape.values()))
        graph, outlines = split_parameters(self.model)
        placed = {
            name: outline.update(sharding=jax.NamedSharding(mesh, outline.sharding.spec))
            for name, outline in outlines.items()
        }
        return dataclasses.replace(self, mesh=mesh, model=join_parameters(graph, placed))

    def compiled(self) -> tuple[dict[str, Any], str]:
        """What XLA makes of the gradients' program: some figures, and its optimised HLO."""
        if isinstance(self.task, SparseTask):
            raise NlmError(f"--compile is not for {self.config.task}.\nLeave it out.")
        is_here = self.devices == hardware.present_devices()
        step = self.on(jax.devices() if is_here else absent_gpus.stand_ins(self.devices)).step()
        program = step.trace(self.batch).lower().compile()
        text, found, state = str(program.as_text()), program.memory_analysis(), step.abstract_state
        assert found is not None
        needed = {
            "arguments": found.argument_size_in_bytes,  # the parameters, gradients and batch
            "temporary": found.temp_size_in_bytes,
            "optimizer": memory.of_the_optimizer(state),
        }
        return {
            "memory_per_device": needed | {"total": sum(needed.values())},
            "collectives": hlo.collectives(text),
            "attention_kernel": hlo.attention_kernel(text),
        }, text

    def summary(self) -> dict[str, Any]:
        needed = self._memory()
        return {
            "config": {"task": self.config.task} | as_settings(self.config),
            "devices": dataclasses.asdict(self.devices),
            "mesh": dict(self.mesh.shape),
            "attention": choose_kernel(
                self.network, self.devices, self.config.train.attention_kernel
            ).describe(),
            "parameters": count_parameters(self.model),
            "sharding": self._sharding(),
            "memory_per_device": needed._asdict() | {"total": sum(needed)},
            "flops_per_step": self.flops,
        }

    def _memory(self) -> memory.Memory:
        if isinstance(self.task, SparseTask):
            return memory.of_tables(
                split_parameters(self.model)[1], self.task, self.batch, self.mesh
            )
        step, accumulate = self.step(), self.config.train.accumulate or 1
        if getattr(self.network, "attention_kernel", None) == "cudnn":
            # Only a machine with cuDNN can trace that kernel. Splash keeps the same arrays.
            model = configured(nnx.clone(self.model), attention_kernel="splash")
            step = dataclasses.replace(self, model=model).step()
        return memory.estimate(step, self.batch, accumulate, self.network, self.mesh)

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
    model = job.set_up(config, mesh)
    batch = max(job.example_batches(), key=lambda b: sum(a.size for a in jax.tree.leaves(b)))
    flops = job.work().flops * job.order(config).batch_size
    parts = job.schedule().accumulate
    return Planned(config, job.network, model, job, batch, parts, flops, mesh, machine)


def _without_data(
    task: Task, config: RunConfig, mesh: AnyMesh, machine: hardware.Devices
) -> Planned:
    start, train, family = open_without_weights(task, config), config.train, task.family
    shape, devices = start.config.network, row_devices(mesh)
    defaults.check_mesh(config, shape, mesh)
    start.check_length(length := config.data.max_length or min(shape.max_positions, LONGEST))
    size = train.batch_size or max(math.ceil((train.batch_tokens or 0) / length), devices)
    blocks = (shape.layers or 1) * (2.5 if family == "encoder-decoder" else 1)
    for_one = blocks * length * block_activation_bytes(shape, length)
    known = {
        "model.name": start.name,
        "data.max_length": length,
        "train.batch_size": size,
        "train.precision": train.precision or machine.precision,
        "mesh.data": mesh.shape["data"],
    }
    config = defaults.with_usual_optimizer(config, task, start)
    config = apply(config, known | defaults.fitting(config, shape, for_one, size, mesh, machine))
    config = defaults.with_kernel(config, start, machine)

    parts = config.train.accumulate or 1
    ids = np.ones((round_up(size, devices * parts), length), np.int32)
    network = training_config(start, config, packed=False)
    sketch = task.sketch(start, network, mesh, ids, train)
    source_length = length * (family == "encoder-decoder")
    flops = size * training_flops(shape, length, source_length, sketch.logit_share)
    return Planned(config, network, sketch.model, sketch, sketch.batch, parts, flops, mesh, machine)
