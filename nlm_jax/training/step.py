"""One AdamW step, compiled once for each shape of batch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import heap
from nlm_jax.ops.noise import split_key
from nlm_jax.parameters import Parameters, join_parameters
from nlm_jax.sharding import AnyMesh, Shardings, by_rows, put, replicated, tracing_on
from nlm_jax.training.schedule import Schedule
from nlm_jax.training.task import Batch, Task


class State(NamedTuple):
    parameters: Parameters
    optimizer: Any


class Outcome(NamedTuple):
    loss_sum: Float[Array, ""]
    weight: Float[Array, ""]
    gradient_norm: Float[Array, ""]


def adamw(schedule: Schedule, lr: Float[Array, ""] | float) -> optax.GradientTransformation:
    def decays(parameters: Parameters) -> dict[str, bool]:
        # By name, since a stack of biases or norms has as many axes as one matrix.
        return {name: not name.endswith(("bias", "scale")) for name in parameters}

    return optax.adamw(lr, b2=schedule.beta2, weight_decay=schedule.weight_decay, mask=decays)


class TrainStep:
    """Maps a state and a batch to the next state, reusing the old state's buffers.

    It is two programs, so that each new shape of batch compiles the gradients but not the update.
    """

    def __init__(
        self,
        graph: nnx.GraphDef,
        task: Task,
        schedule: Schedule,
        mesh: AnyMesh,
        parameters: Parameters,
        frozen: Parameters | None = None,
    ) -> None:
        """A parameter stays in its shards, and so do its gradient and its optimizer state."""
        self._graph, self._task, self._schedule, self._mesh = graph, task, schedule, mesh
        self._like, self._frozen = _outlines(parameters, mesh), frozen or {}
        whole, own = replicated(mesh), _shardings(self._like)
        adam = jax.eval_shape(adamw(schedule, 0.0).init, self._like)
        # A moment has its parameter's name. The count of steps has none.
        moments = jax.tree.map_with_path(
            lambda path, _: own.get(getattr(path[-1], "key", ""), whole), adam
        )
        self._state, self._state_like = State(own, moments), State(self._like, adam)
        self._backward = jax.jit(
            self._summed_gradients,
            in_shardings=(
                own,
                own,
                _shardings(_outlines(self._frozen, mesh)),
                by_rows(mesh),
                whole,
            ),
            out_shardings=(whole, own),
            donate_argnums=1,
            keep_unused=True,
        )
        self._backward_for: dict[Any, jax.stages.Compiled] = {}
        self._update: jax.stages.Compiled | None = None
        # Each step writes its gradients over the last step's. A CPU would otherwise fetch and
        # zero their pages afresh every time.
        self._gradients: Parameters | None = None

    def trainable(self, parameters: Parameters) -> Parameters:
        """Those of a whole model that this step trains."""
        return self._schedule.adaptation.split(parameters, self._schedule.seed)[0]

    def initial_state(self, parameters: Parameters) -> State:
        parameters = jax.device_put(parameters, self._state.parameters)
        start = jax.jit(adamw(self._schedule, 0.0).init, out_shardings=self._state.optimizer)
        return State(parameters, start(parameters))

    def is_compiled(self, batch: Batch) -> bool:
        return shapes_in(batch) in self._backward_for

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The program of the gradients. This needs no devices."""
        rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), batch)
        return self._backward.trace(self._like, self._like, self._frozen, rows, np.int32(0))

    def compile(self, batch: Batch) -> None:
        if self._update is not None:
            (self._backward_for[shapes_in(batch)],) = _compile(self.trace(batch))
            return
        whole, state, number = replicated(self._mesh), self._state, np.float32(0)
        update = jax.jit(
            self._updated,
            in_shardings=(state, state.parameters, whole, whole),
            out_shardings=(state, whole),
            donate_argnums=0,
        ).trace(self._state_like, self._like, number, number)
        zeros = jax.jit(lambda: _zeros(self._like), out_shardings=state.parameters).trace()
        programs = _compile(self.trace(batch), update, zeros)
        self._backward_for[shapes_in(batch)], self._update, self._zeros = programs

    def __call__(self, state: State, batch: Batch, step: int) -> tuple[State, Outcome]:
        assert self._update is not None
        spare = self._gradients or self._zeros()
        backward = self._backward_for[shapes_in(batch)]
        (loss_sum, weight), self._gradients = backward(
            state.parameters, spare, self._frozen, put(batch, by_rows(self._mesh)), np.int32(step)
        )
        lr = np.float32(self._schedule.learning_rate(step))
        state, gradient_norm = self._update(state, self._gradients, weight, lr)
        return state, Outcome(loss_sum, weight, gradient_norm)

    @property
    def outlines(self) -> tuple[Parameters, Parameters]:
        """The shapes and shardings of what is trained, and of what is frozen."""
        return self._like, _outlines(self._frozen, self._mesh)

    def loss(
        self, trained: Parameters, frozen: Parameters, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        return self._task.loss(self._joined(trained, frozen), batch, key)

    def model(self, trained: Parameters) -> nnx.Module:
        """The whole model, its frozen parameters included."""
        return self._joined(trained, self._frozen)

    def _joined(self, trained: Parameters, frozen: Parameters) -> nnx.Module:
        return join_parameters(self._graph, self._schedule.adaptation.merged(trained, frozen))

    def release_memory(self) -> None:
        """Give up the gradients' buffers until the next step, to make room for other work."""
        self._gradients = None
        heap.return_freed_memory()

    def _summed_gradients(
        self,
        parameters: Parameters,
        _spare: Parameters,
        frozen: Parameters,
        batch: Batch,
        step: Int[Array, ""],
    ) -> tuple[tuple[Array, Array], Parameters]:
        def sums(parameters: Parameters, batch: Batch, key: PRNGKeyArray) -> Any:
            with tracing_on(self._mesh):
                return jax.value_and_grad(self.loss, has_aux=True)(parameters, frozen, batch, key)

        key = jax.random.fold_in(jax.random.key(self._schedule.seed), step)
        parts = self._schedule.accumulate
        if parts == 1:
            return sums(parameters, batch, key)

        def add(total: Any, part: Any) -> tuple[Any, None]:
            return optax.tree.add(total, sums(parameters, *part)), None

        # Rows are dealt out in turn, so each micro-batch has rows on every device.
        micro = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        zero = (jnp.zeros(()), jnp.zeros(())), _zeros(parameters)
        return jax.lax.scan(add, zero, (micro, split_key(key, parts)))[0]

    def _updated(
        self, state: State, summed: Parameters, weight: Float[Array, ""], lr: Float[Array, ""]
    ) -> tuple[State, Float[Array, ""]]:
        """The next state, and the norm of the mean gradient."""
        weight = jnp.where(weight > 0, weight, 1)
        norm = optax.tree.norm(summed) / weight
        # Averaging and clipping are one factor, so the gradients are read once more, not copied.
        factor = jnp.minimum(1, self._schedule.clip / norm) / weight
        updates, optimizer = adamw(self._schedule, lr).update(
            optax.tree.scale(factor, summed), state.optimizer, state.parameters
        )
        return State(optax.apply_updates(state.parameters, updates), optimizer), norm


def _compile(*programs: jax.stages.Traced) -> list[jax.stages.Compiled]:
    """Side by side, since much of a compilation uses only one core."""
    with ThreadPoolExecutor(2) as pool:
        pending = [pool.submit(program.lower().compile) for program in programs]
    heap.return_freed_memory()
    return [program.result() for program in pending]


def _outlines(parameters: Parameters, mesh: AnyMesh) -> Parameters:
    """One that is not on the mesh yet, as LoRA's are not, is to be whole on every device."""

    def outline(array: Any) -> jax.ShapeDtypeStruct:
        on_mesh = getattr(array.sharding, "mesh", None) == mesh
        sharding = array.sharding if on_mesh else replicated(mesh)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(outline, parameters)


def _shardings(outlines: Parameters) -> Shardings:
    return {name: outline.sharding for name, outline in outlines.items()}


def _zeros(parameters: Parameters) -> Parameters:
    return jax.tree.map(jnp.zeros_like, parameters)


def shapes_in(batch: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in jax.tree.leaves(batch))
