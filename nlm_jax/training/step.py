"""One optimizer step, compiled once for each shape of batch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import heap
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.parameters import AuxiliaryLoss, Graph, Parameters, join_parameters, split_parameters
from nlm_jax.runtime.hardware import Devices, compiler_options, present_devices
from nlm_jax.runtime.sharding import (
    AnyMesh,
    Shardings,
    batch_shardings,
    on_each_share,
    platform,
    put,
    replicated,
    row_axes,
    tracing_on,
)
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.programs import lowered, run_once
from nlm_jax.training.state import Outcome, State, signature
from nlm_jax.training.task import Batch, Task

Scalar = Float[Array, ""]
# The loss, its weight and any metrics; the gradients; and the buffers.
Sums = tuple[tuple[Scalar, Scalar, dict[str, Scalar]], Parameters, Parameters]


class TrainStep:
    """Maps a state and a batch to the next state, reusing the old state's memory.

    It is two programs, so that each new shape of batch compiles the gradients but not the update.
    """

    def __init__(
        self,
        graph: Graph,
        task: Task,
        schedule: TrainerConfig,
        mesh: AnyMesh,
        parameters: Parameters,
        frozen: Parameters | None = None,
        buffers: Parameters | None = None,
        devices: Devices | None = None,
    ) -> None:
        """A parameter stays in its shards, and so do its gradient and its optimizer state."""
        self._graph, self._task, self._schedule, self._mesh = graph, task, schedule, mesh
        self._frozen, self._buffers = frozen or {}, buffers or {}
        count = sum(array.size for array in (parameters | self._frozen).values())
        self.can_gather = (devices or present_devices()).holds_unsharded(
            count / mesh.shape["tensor"]
        )
        like, like_buffers = _abstract(parameters, mesh), _abstract(self._buffers, mesh)
        optimizer = jax.eval_shape(schedule.optimizer().init, like)
        self._like = State(like, optimizer, like_buffers, jax.eval_shape(self._first_average, like))

        def sharding(path: Any, array: Any) -> jax.NamedSharding:
            # A moment has its parameter's name and shape. A count or a factored moment has not.
            parameter = like.get(getattr(path[-1], "key", ""))
            is_alike = parameter is not None and parameter.shape == array.shape
            return like[path[-1].key].sharding if is_alike else replicated(mesh)

        self._shardings: State = jax.tree.map_with_path(sharding, self._like)
        self._options = compiler_options(platform(mesh), mesh.size, schedule.deterministic)
        self._backward_for: dict[Any, jax.stages.Compiled] = {}
        self._update: jax.stages.Compiled | None = None
        # Each step writes its gradients over the last step's. A CPU would otherwise fetch and
        # zero their pages afresh every time.
        self._gradients: Parameters | None = None

    def trainable(self, parameters: Parameters) -> Parameters:
        """Those of a whole model that this step trains."""
        return self._schedule.adaptation.split(parameters, self._schedule.seed)[0]

    def initial_state(self, parameters: Parameters) -> State:
        def start(parameters: Parameters, buffers: Parameters) -> tuple[Any, ...]:
            average = self._first_average(parameters)
            # A step donates each array, so no two may be the same one.
            return jax.tree.map(
                jnp.copy, (self._schedule.optimizer().init(parameters), buffers, average)
            )

        parameters = jax.device_put(parameters, self._shardings.parameters)
        rest = run_once(start, parameters, self._buffers, out_shardings=self._shardings[1:])
        return State(parameters, *rest)

    def _first_average(self, parameters: Parameters) -> Parameters:
        """It is in float32, since 16 bits would round its small steps away."""
        return optax.tree.cast(parameters, jnp.float32) if self._schedule.optim.ema else {}

    def is_compiled(self, batch: Batch) -> bool:
        return signature(batch) in self._backward_for

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The program of the gradients. This needs no devices."""
        mesh, like = self._mesh, self._like
        sharded, whole = self._shardings.parameters, replicated(mesh)
        frozen = _shardings(_abstract(self._frozen, mesh))
        backward = jax.jit(
            self._summed_gradients,
            in_shardings=(sharded, sharded, frozen, batch_shardings(batch, mesh), whole, whole),
            out_shardings=(whole, sharded, whole),
            donate_argnums=1,
            keep_unused=True,
            compiler_options=self._options,
        )
        rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), batch)
        step = np.int32(0)
        return backward.trace(
            like.parameters, like.parameters, self._frozen, rows, step, like.buffers
        )

    def trace_update(self) -> jax.stages.Traced:
        """The program of the optimizer's update. This needs no devices either."""
        whole, state, like = replicated(self._mesh), self._shardings, self._like
        return jax.jit(
            self._updated,
            in_shardings=(state, state.parameters, *[whole] * 4),
            out_shardings=(state, whole),
            donate_argnums=0,
            compiler_options=self._options,
        ).trace(like, like.parameters, *np.zeros(4, np.float32))

    def compile(self, batch: Batch) -> None:
        if self._update is not None:
            (self._backward_for[signature(batch)],) = _compile(self._options, self.trace(batch))
            return
        like, sharded = self._like.parameters, self._shardings.parameters
        zeros = jax.jit(lambda: _zeros(like), out_shardings=sharded).trace()
        programs = _compile(self._options, self.trace(batch), self.trace_update(), zeros)
        self._backward_for[signature(batch)], self._update, self._zeros = programs

    def __call__(self, state: State, batch: Batch, step: int) -> tuple[State, Outcome]:
        assert self._update is not None
        spare, backward = self._gradients or self._zeros(), self._backward_for[signature(batch)]
        rows = jax.tree.map(put, batch, batch_shardings(batch, self._mesh))
        (loss_sum, weight, metrics), self._gradients, buffers = backward(
            state.parameters, spare, self._frozen, rows, np.int32(step), state.buffers
        )
        rates = self._schedule.learning_rate(step), self._schedule.average_share(step)
        state, gradient_norm = self._update(
            state._replace(buffers=buffers),
            self._gradients,
            loss_sum,
            weight,
            *map(np.float32, rates),
        )
        return state, Outcome(loss_sum, weight, gradient_norm, metrics)

    @property
    def abstract_state(self) -> State:
        """The shapes and shardings of the state."""

        def placed(array: Any, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(placed, self._like, self._shardings)

    @property
    def abstract_frozen(self) -> Parameters:
        return _abstract(self._frozen, self._mesh)

    def loss(
        self, trained: Parameters, others: Parameters, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[Scalar, dict[str, Scalar], Parameters]]:
        """The summed loss; and its weight, any further metrics, and the buffers as it left them."""
        model = join_parameters(self._graph, self._schedule.adaptation.joined(trained, others))
        model.set_attributes(is_in_training=True, raise_if_not_found=False)
        loss_sum, weight, *more = self._task.loss(model, batch, key)
        metrics = dict(*more)
        if sown := jax.tree.leaves(nnx.state(model, AuxiliaryLoss)):
            metrics["auxiliary_loss"] = auxiliary = sum(map(jnp.sum, sown))
            # Only its gradient is added, so that the logged loss stays the task's own.
            loss_sum += weight * (auxiliary - jax.lax.stop_gradient(auxiliary))
        after = split_parameters(model)[1] if self._buffers else {}
        buffers = {name: after[name] for name in self._buffers}
        return loss_sum, (weight, metrics, _with_dtypes(buffers, self._like.buffers))

    def model(self, weights: Parameters) -> nnx.Module:
        """The whole model, its frozen parameters included."""
        return join_parameters(self._graph, self._schedule.adaptation.joined(weights, self._frozen))

    def release_memory(self) -> None:
        """Give up the gradients' memory until the next step, to make room for other work."""
        self._gradients = None
        heap.return_freed_memory()

    def _summed_gradients(
        self,
        parameters: Parameters,
        _spare: Parameters,
        frozen: Parameters,
        batch: Batch,
        step: Int[Array, ""],
        buffers: Parameters,
    ) -> Sums:
        key = jax.random.fold_in(jax.random.key(self._schedule.seed), step)
        with tracing_on(self._mesh):
            if self._schedule.accumulate == 1:
                return self._sums(parameters, frozen, buffers, batch, key)
            # Buffers such as batch statistics must come out the same on every device.
            axes = [a for a in row_axes() if not buffers and (a == "data" or self.can_gather)]
            whole = parameters, frozen, buffers, key
            (losses, weights, metrics), gradients, buffers = on_each_share(
                self._accumulated, whole, batch, axes
            )
        numbers = losses.sum(), weights.sum(), jax.tree.map(jnp.mean, metrics)
        return (
            numbers,
            jax.tree.map(lambda g: g.sum(0), gradients),
            {n: b[0] for n, b in buffers.items()},
        )

    def _sums(
        self,
        parameters: Parameters,
        frozen: Parameters,
        buffers: Parameters,
        batch: Batch,
        key: PRNGKeyArray,
    ) -> Sums:
        (loss_sum, (weight, metrics, buffers)), gradients = jax.value_and_grad(
            self.loss, has_aux=True
        )(parameters, frozen | buffers, batch, key)
        return (loss_sum, weight, metrics), gradients, buffers

    def _accumulated(self, whole: Any, batch: Batch) -> Sums:
        """The gradients of all the micro-batches, and the loss and metrics of each."""
        (parameters, frozen, buffers, key), parts = whole, self._schedule.accumulate
        if shares := jax.sharding.get_abstract_mesh().manual_axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(shares))

        def add(so_far: tuple[Parameters, Parameters], part: Any) -> tuple[Any, Any]:
            numbers, gradients, buffers = self._sums(parameters, frozen, so_far[1], *part)
            return (optax.tree.add(so_far[0], gradients), buffers), numbers

        # Rows are dealt out in turn, so each micro-batch has rows on every device.
        micro = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        (gradients, buffers), numbers = jax.lax.scan(
            add, (_zeros(parameters), buffers), (micro, split_key(key, parts))
        )
        return numbers, gradients, buffers

    def _updated(
        self,
        state: State,
        summed: Parameters,
        loss_sum: Scalar,
        weight: Scalar,
        lr: Scalar,
        average_share: Scalar,
    ) -> tuple[State, Scalar]:
        """The next state, and the norm of the mean gradient."""
        schedule, weight = self._schedule, jnp.where(weight > 0, weight, 1)
        norm = optax.tree.norm(summed) / weight
        # Averaging and clipping are one factor, so the gradients are read once more, not copied.
        clipping = 1 if schedule.custom_optimizer else jnp.minimum(1, schedule.optim.clip / norm)
        gradients = optax.tree.scale(clipping / weight, summed)
        updates, optimizer = schedule.optimizer(lr, self._shardings.parameters).update(
            gradients, state.optimizer, state.parameters, value=loss_sum / weight
        )
        parameters = optax.apply_updates(state.parameters, updates)
        average = {
            name: old + average_share * (parameters[name] - old)
            for name, old in state.average.items()
        }
        return _with_dtypes(State(parameters, optimizer, state.buffers, average), state), norm


def _compile(options: dict[str, Any], *programs: jax.stages.Traced) -> list[jax.stages.Compiled]:
    """Compile side by side, since much of a compilation uses only one core."""
    with ThreadPoolExecutor(2) as pool:
        pending = [pool.submit(lowered(program, options)) for program in programs]
    heap.return_freed_memory()
    return [program.result() for program in pending]


def _abstract(parameters: Parameters, mesh: AnyMesh) -> Parameters:
    """One that is not on the mesh yet, as LoRA's are not, is to be whole on every device."""

    def abstract(array: Any) -> jax.ShapeDtypeStruct:
        on_mesh = getattr(array.sharding, "mesh", None) == mesh
        sharding = array.sharding if on_mesh else replicated(mesh)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(abstract, parameters)


def _shardings(arrays: Parameters) -> Shardings:
    return {name: array.sharding for name, array in arrays.items()}


def _zeros(parameters: Parameters) -> Parameters:
    return jax.tree.map(jnp.zeros_like, parameters)


def _with_dtypes(arrays: Any, like: Any) -> Any:
    """The compiled step takes its own results, so arithmetic must not widen a 16-bit array."""
    return jax.tree.map(
        lambda a, old: a if a.dtype == old.dtype else a.astype(old.dtype), arrays, like
    )
