"""`nlm plan`: what a run would be and need, on these devices or others, with nothing allocated."""

import dataclasses
import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from nlm_jax import hardware
from nlm_jax.api import defaults, memory
from nlm_jax.api.jobs import prepare
from nlm_jax.api.jobs.job import training_config
from nlm_jax.api.jobs.start import FAMILIES, open_outline
from nlm_jax.api.kernel_choice import choose_kernel
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_settings
from nlm_jax.config.task_names import check_task
from nlm_jax.errors import NlmError
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.models.cost import block_activation_bytes, training_flops
from nlm_jax.parameters import count_parameters, parameter_axes, split_parameters
from nlm_jax.sharding import RULES, AnyMesh, imagined_mesh, row_devices
from nlm_jax.tasks.next_token import summed_loss
from nlm_jax.training.adaptation import Adaptation
from nlm_jax.training.schedule import Schedule
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Batch, SparseTask

NEXT_TOKEN = ("lm", "translate", "bilm")
LONGEST = 2048  # tokens in a row, with no data to go by, unless data.max_length says otherwise


@dataclasses.dataclass(frozen=True)
class Planned:
    config: RunConfig
    network: NetworkConfig
    model: Any  # of outlines
    task: Any
    batch: Batch  # the largest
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
            accumulate=self.config.train.accumulate or 1,
            adaptation=adaptation,
        )
        return TrainStep(graph, self.task, schedule, self.mesh, trained, frozen)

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
        is_cudnn = self.config.train.attention_kernel == "cudnn"
        with as_if_cudnn_were_here() if is_cudnn else nullcontext():
            accumulate = self.config.train.accumulate or 1
            return memory.estimate(self.step(), self.batch, accumulate, self.network, self.mesh)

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


def as_if_cudnn_were_here() -> AbstractContextManager[Any]:
    """JAX asks for cuDNN's version even to trace its kernel, which would need a GPU."""
    check = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    return mock.patch(check, return_value=91100)


def plan(config: RunConfig, devices: str | None = None) -> Planned:
    """Without data, every example is taken to be as long as it may be."""
    check_task(config.task)
    machine = hardware.named_devices(devices) if devices else hardware.present_devices()
    mesh = imagined_mesh(machine.count, **vars(config.mesh))
    if config.data.train is None and config.task == "word2vec":
        raise NlmError("The size of word2vec's tables depends on the text.\nName it with --data.")
    if config.data.train is None:
        return _without_data(config, mesh, machine)
    with TemporaryDirectory() as scratch:
        job = prepare(config, Path(scratch, "tokenizer"))
    config = defaults.resolve(config, job, mesh, machine)
    model, task = job.set_up(config, mesh)
    batch = max(task.batch_outlines(), key=lambda b: sum(a.size for a in jax.tree.leaves(b)))
    flops = job.work().flops * job.order(config).batch_size
    network = training_config(job.start, config)
    return Planned(config, network, model, task, batch, flops, mesh, machine)


def _without_data(config: RunConfig, mesh: AnyMesh, machine: hardware.Devices) -> Planned:
    start, train, family = open_outline(config), config.train, FAMILIES[config.task]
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
    config = apply(config, known | defaults.fitting(config, shape, for_one, size, mesh, machine))
    config = defaults.with_kernel(config, start, machine)

    parts = devices * (config.train.accumulate or 1)
    ids = np.ones((math.ceil(size / parts) * parts, length), np.int32)
    names = ["ids", "segments", *["source_ids", "source_segments"] * (family == "encoder-decoder")]
    batch: Batch = {"inputs": dict.fromkeys(names, ids), "targets": ids}
    if config.task == "mlm":
        batch["inputs"]["masked"] = ids[:, : math.ceil(train.mask_share * length)]
    network = training_config(start, config)
    read = train.mask_share if config.task == "mlm" else config.task in NEXT_TOKEN
    flops = size * training_flops(shape, length, length * (family == "encoder-decoder"), read)
    model = _outline(start, config.task, network, mesh)
    return Planned(config, network, model, _StandIn(config.task), batch, flops, mesh, machine)


def _outline(start: Blueprint, task: str, config: NetworkConfig, mesh: AnyMesh) -> Any:
    if task in NEXT_TOKEN:
        return start.generator(config, mesh)
    if task == "mlm":
        return start.masked_model(config, start.config.can_tell_next_sentences, mesh)
    outputs = 1 if task in ("regress", "choose") else 2
    return start.classifier(task, config, start.config.head(task, outputs), mesh)


@dataclasses.dataclass
class _StandIn:
    """A loss that costs what the task's does. An encoder's own needs labels, and costs little."""

    task: str

    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        if self.task in NEXT_TOKEN:
            return summed_loss(model, batch, key)
        outputs = jax.tree.leaves(model(**batch["inputs"], key=key))
        return sum(jax.nn.logsumexp(logits, -1).sum() for logits in outputs), 1.0
