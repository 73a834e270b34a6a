"""One optimizer step, compiled once for each shape of batch."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax import heap
from nlm_jax.errors import NlmError, listing
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers.stack import configured, stacks_by_path
from nlm_jax.parameters import AuxiliaryLoss, Parameters, split_parameters
from nlm_jax.runtime.hardware import Devices, compiler_options, present_devices
from nlm_jax.runtime.sharding import (
    AnyMesh,
    batch_shardings,
    on_each_share,
    platform,
    put,
    replicated,
    row_axes,
    tracing_on,
)
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.interface import Batch, Loss
from nlm_jax.training.partition import Partition
from nlm_jax.training.programs import lowered
from nlm_jax.training.rates import Rates

LOGGED_ALREADY = {"step", "loss", "gradient_norm"}
Scalar = Float[Array, ""]
# The loss, its weight and any metrics; the gradients; and the buffers.
Sums = tuple[tuple[Scalar, Scalar, dict[str, Scalar]], Parameters, Parameters]


class State(NamedTuple):
    parameters: Parameters
    optimizer: Any
    buffers: Parameters  # the module's other state, such as batch statistics
    average: Parameters  # of the parameters over the steps; empty without `optim.ema`

    @property
    def weights(self) -> Parameters:
        """The arrays that are evaluated and kept."""
        average = {n: a.astype(self.parameters[n].dtype) for n, a in self.average.items()}
        return (average or self.parameters) | self.buffers


class Outcome(NamedTuple):
    loss_sum: Float[Array, ""]
    weight: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    metrics: dict[str, Float[Array, ""]]  # further numbers that the loss gives, for the log
    # With `watch_every`: each parameter's sums of squares, under the name of the norm they give.
    squares: Mapping[str, Parameters] = {}


def signature(batch: Batch) -> tuple[Any, ...]:
    """Return the structure, shapes and dtypes for which a program is compiled."""
    arrays, tree = jax.tree.flatten(batch)
    return tree, *((array.shape, array.dtype) for array in arrays)


class TrainStep:
    """Maps a state and a batch to the next state, reusing the old state's memory.

    It is two programs, so that each new shape of batch compiles the gradients but not the update.
    """

    def __init__(
        self,
        parts: Partition,
        loss: Loss,
        config: TrainerConfig,
        mesh: AnyMesh,
        devices: Devices | None = None,
        cache: dict[Any, Any] | None = None,
    ) -> None:
        """Keep a parameter in its shards, and with it its gradient and its optimizer state."""
        self._parts, self._loss, self._config, self._mesh = parts, loss, config, mesh
        parameters, self._frozen, self._buffers = parts.trained, parts.frozen, parts.buffers
        self._rates = Rates.of(parts, config)
        count = sum(array.size for array in (parameters | self._frozen).values())
        self.can_gather = (devices or present_devices()).holds_unsharded(
            count / mesh.shape["tensor"]
        )
        like, like_buffers = _abstract(parameters, mesh), _abstract(self._buffers, mesh)
        optimizer = jax.eval_shape(config.optimizer().init, like)
        self._like = State(like, optimizer, like_buffers, jax.eval_shape(self._first_average, like))

        def sharding(path: Any, array: Any) -> jax.NamedSharding:
            # A moment has its parameter's name and shape. A count or a factored moment has not.
            parameter = like.get(getattr(path[-1], "key", ""))
            is_alike = parameter is not None and parameter.shape == array.shape
            return like[path[-1].key].sharding if is_alike else replicated(mesh)

        self._shardings: State = jax.tree.map_with_path(sharding, self._like)
        self._options = compiler_options(platform(mesh), mesh.size, config.deterministic)
        # The programs depend on these, and not on the learning rates or on what is logged.
        of_config = (
            repr(replace(config.optim, lr=None, schedule_steps=None)),
            config.custom_optimizer,
            config.seed,
            config.precision,
            config.deterministic,
            config.accumulate,
            config.freeze_layers,
            bool(config.watch_every),
            config.layer_changes,
        )
        arrays = signature((parameters, self._frozen, self._buffers))
        identity = loss, parts.graph, parts.lora_scale, of_config, mesh, arrays
        self._programs: dict[Any, jax.stages.Compiled] = {}
        if cache is not None:
            self._programs = cache.setdefault(identity, {})
        # Each step writes its gradients over the last step's. A CPU would otherwise fetch and
        # zero their pages afresh every time.
        self._gradients: Parameters | None = None
        self._is_finite: Any = np.True_  # whether every step has been so far
        self._stacked = tuple(
            f"{path}.blocks.".lstrip(".") for path in stacks_by_path(parts.outline())
        )

    def initial_state(self, parameters: Parameters) -> State:
        def start(parameters: Parameters, buffers: Parameters) -> tuple[Any, ...]:
            average = self._first_average(parameters)
            # A step donates each array, so no two may be the same one.
            return jax.tree.map(
                jnp.copy, (self._config.optimizer().init(parameters), buffers, average)
            )

        parameters = jax.device_put(parameters, self._shardings.parameters)
        traced = jax.jit(start, out_shardings=self._shardings[1:]).trace(parameters, self._buffers)
        return State(parameters, *lowered(traced)()(parameters, self._buffers))

    def _first_average(self, parameters: Parameters) -> Parameters:
        """Start the moving average in float32, since 16 bits would round its steps away."""
        return optax.tree.cast(parameters, jnp.float32) if self._config.optim.ema else {}

    def is_compiled(self, batch: Batch) -> bool:
        return signature(batch) in self._programs

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """Trace the program of the gradients. This needs no devices."""
        mesh, like = self._mesh, self._like
        sharded, whole = self._shardings.parameters, replicated(mesh)
        frozen = {name: array.sharding for name, array in self.abstract_frozen.items()}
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
        """Trace the program of the optimizer's update. This needs no devices either."""
        whole, state, like = replicated(self._mesh), self._shardings, self._like
        return jax.jit(
            self._updated,
            in_shardings=(state, state.parameters, *[whole] * 5),
            out_shardings=(state, whole, whole, whole),
            donate_argnums=0,
            compiler_options=self._options,
        ).trace(like, like.parameters, *np.zeros(4, np.float32), np.True_)

    def compile(self, batch: Batch) -> None:
        if "update" in self._programs:
            (self._programs[signature(batch)],) = _compile(self._options, self.trace(batch))
            return
        like, sharded = self._like.parameters, self._shardings.parameters
        zeros = jax.jit(lambda: _zeros(like), out_shardings=sharded).trace()
        programs = _compile(self._options, self.trace(batch), self.trace_update(), zeros)
        self._programs.update(zip((signature(batch), "update", "zeros"), programs, strict=True))

    def __call__(self, state: State, batch: Batch, step: int) -> tuple[State, Outcome]:
        (loss_sum, weight, metrics), gradients, buffers = self.gradients(state, batch, step)
        rates = self._config.learning_rate(step), self._config.average_share(step)
        state, gradient_norm, self._is_finite, squares = self._programs["update"](
            state._replace(buffers=buffers),
            gradients,
            loss_sum,
            weight,
            *map(np.float32, rates),
            self._is_finite,
        )
        return state, Outcome(loss_sum, weight, gradient_norm, metrics, squares)

    def gradients(self, state: State, batch: Batch, step: int) -> Sums:
        """Run a step's forward and backward passes. The next call writes over their gradients."""
        spare = self._gradients or self._programs["zeros"]()
        backward = self._programs[signature(batch)]
        numbers, self._gradients, buffers = backward(
            state.parameters, spare, self._frozen, *self._placed(batch, step), state.buffers
        )
        return numbers, self._gradients, buffers

    def forward(self, prepare: Callable[[nnx.Module], None]) -> Callable[..., Scalar]:
        """Return the loss of a state, a batch, a step and a micro-batch, for a prepared module."""
        parts = self._config.accumulate

        @jax.jit
        def loss(trained: Parameters, others: Parameters, batch: Batch, *place: Array) -> Scalar:
            step, part = place
            key = self._key(step)
            if parts > 1:
                batch, key = jax.tree.map(lambda x: x[part], _dealt_out(batch, key, parts))
            with tracing_on(self._mesh):
                return self.loss(trained, others, batch, key, prepare)[0]

        return lambda state, batch, step, part: loss(
            state.parameters, self._frozen | state.buffers, *self._placed(batch, step), part
        )

    def squares(self, arrays: Parameters) -> Parameters:
        """Sum the squares of each array, layer by layer if it is of a stack."""

        def summed(name: str, array: Array) -> Float[Array, "*layers"]:
            first = 1 if name.startswith(self._stacked) else 0
            return jnp.square(array.astype(jnp.float32)).sum(tuple(range(first, array.ndim)))

        return {name: summed(name, array) for name, array in arrays.items()}

    def _placed(self, batch: Batch, step: int) -> tuple[Batch, np.int32]:
        """Put a batch on the devices, and find its step's place in the schedule."""
        rows = jax.tree.map(put, batch, batch_shardings(batch, self._mesh))
        return rows, np.int32(self._config.in_schedule(step))

    def _key(self, step: Int[Array, ""]) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self._config.seed), step)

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
        self,
        trained: Parameters,
        others: Parameters,
        batch: Batch,
        key: PRNGKeyArray,
        prepare: Callable[[nnx.Module], None] = lambda module: None,
    ) -> tuple[Scalar, tuple[Scalar, dict[str, Scalar], Parameters]]:
        """Return the summed loss, and then its weight, any metrics and the new buffers."""
        model = self._parts.module(self._rates.holding_still(trained) | others)
        changes = dict(self._config.layer_changes)
        if changes and isinstance(batch, dict) and "layout" in batch:
            changes |= vars(batch["layout"])  # What the rows promise spares cuDNN a mask.
        if changes:
            model = configured(model, **changes)
        model.set_attributes(is_in_training=True, raise_if_not_found=False)
        prepare(model)
        loss_sum, weight, metrics = _sum_weight_and_metrics(self._loss(model, batch, key))
        if sown := jax.tree.leaves(nnx.state(model, AuxiliaryLoss)):
            metrics["auxiliary_loss"] = auxiliary = jnp.stack(list(map(jnp.sum, sown))).sum()
            # Only its gradient is added, so that the logged loss stays the task's own.
            loss_sum += weight * (auxiliary - jax.lax.stop_gradient(auxiliary))
        after = split_parameters(model)[1] if self._buffers else {}
        buffers = {name: after[name] for name in self._buffers}
        return loss_sum, (weight, metrics, _with_dtypes(buffers, self._like.buffers))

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
        key = self._key(step)
        with tracing_on(self._mesh):
            if self._config.accumulate == 1:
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
        """Sum the gradients of the micro-batches, and return the loss and metrics of each."""
        (parameters, frozen, buffers, key), parts = whole, self._config.accumulate
        if shares := jax.sharding.get_abstract_mesh().manual_axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(shares))

        def add(so_far: tuple[Parameters, Parameters], part: Any) -> tuple[Any, Any]:
            numbers, gradients, buffers = self._sums(parameters, frozen, so_far[1], *part)
            return (optax.tree.add(so_far[0], gradients), buffers), numbers

        (gradients, buffers), numbers = jax.lax.scan(
            add, (_zeros(parameters), buffers), _dealt_out(batch, key, parts)
        )
        return numbers, gradients, buffers

    @jax.named_scope("optimizer")
    def _updated(
        self,
        state: State,
        summed: Parameters,
        loss_sum: Scalar,
        weight: Scalar,
        lr: Scalar,
        average_share: Scalar,
        was_finite: Bool[Array, ""],
    ) -> tuple[State, Scalar, Bool[Array, ""], dict[str, Parameters]]:
        """Return the next state, the mean gradient's norm, whether all is finite, and `squares`."""
        config, weight = self._config, jnp.where(weight > 0, weight, 1)
        norm = optax.tree.norm(summed) / weight
        # Averaging and clipping are one factor, so the gradients are read once more, not copied.
        clipping = 1 if config.custom_optimizer else jnp.minimum(1, config.optim.clip / norm)
        gradients = optax.tree.scale(clipping / weight, summed)
        updates, optimizer = config.optimizer(lr, self._shardings.parameters).update(
            gradients, state.optimizer, state.parameters, value=loss_sum / weight
        )
        updates = self._rates.scaled(updates)
        # The host learns of a NaN a step late, and needs the weights that gave it to find where.
        is_finite = was_finite & jnp.isfinite(loss_sum + norm)
        moved = optax.apply_updates(state.parameters, updates)
        parameters = optax.tree.where(is_finite, moved, state.parameters)
        average = {
            name: old + average_share * (parameters[name] - old)
            for name, old in state.average.items()
        }
        watched = {}
        if config.watch_every:
            mean = optax.tree.scale(1 / weight, summed)
            watched = {"gradient_norm": mean, "update_norm": updates, "weight_norm": parameters}
        after = _with_dtypes(State(parameters, optimizer, state.buffers, average), state)
        return after, norm, is_finite, {name: self.squares(some) for name, some in watched.items()}


def _dealt_out(batch: Batch, key: PRNGKeyArray, parts: int) -> tuple[Batch, Any]:
    """Stack the micro-batches and their keys. Rows go in turn, so each has some on every device."""
    micro = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
    return micro, split_key(key, parts)


def _sum_weight_and_metrics(given: Any) -> tuple[Scalar, Scalar, dict[str, Scalar]]:
    """Bring each form that a loss may return to the fullest one."""
    parts = list(given) if isinstance(given, tuple) else [given]
    metrics = dict(parts.pop()) if isinstance(parts[-1], Mapping) else {}
    numbers = jax.tree.leaves(parts)
    if len(numbers) not in (1, 2) or any(map(jnp.ndim, (*numbers, *metrics.values()))):
        raise NlmError(
            f"The loss gives the shapes {jax.tree.map(jnp.shape, given)}.\nReturn a mean, or "
            "a sum and its weight, and after either perhaps a dict of single numbers."
        )
    if taken := sorted(LOGGED_ALREADY & metrics.keys()):
        raise NlmError(f"The log has {listing(taken)} already.\nGive yours another name.")
    total, weight = (*numbers, 1)[:2]
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (total, weight, metrics))


def _compile(options: dict[str, Any], *programs: jax.stages.Traced) -> list[jax.stages.Compiled]:
    """Compile side by side, since much of a compilation uses only one core."""
    with ThreadPoolExecutor(2) as pool:
        pending = [pool.submit(lowered(program, options)) for program in programs]
    heap.return_freed_memory()
    return [program.result() for program in pending]


def _abstract(parameters: Parameters, mesh: AnyMesh) -> Parameters:
    """Return shapes and shardings. An array that is not on the mesh, as LoRA's, is replicated."""

    def abstract(array: Any) -> jax.ShapeDtypeStruct:
        on_mesh = getattr(array.sharding, "mesh", None) == mesh
        sharding = array.sharding if on_mesh else replicated(mesh)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(abstract, parameters)


def _zeros(parameters: Parameters) -> Parameters:
    return jax.tree.map(jnp.zeros_like, parameters)


def _with_dtypes(arrays: Any, like: Any) -> Any:
    """Narrow any 16-bit array that arithmetic widened, since the step takes its own results."""
    return jax.tree.map(
        lambda a, old: a if a.dtype == old.dtype else a.astype(old.dtype), arrays, like
    )
