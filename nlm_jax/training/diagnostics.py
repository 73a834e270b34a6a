"""What each layer does in a step, and in which one a number first stops being finite."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from nlm_jax.errors import listing
from nlm_jax.layers.hooks import SITES, Hook, Hooks
from nlm_jax.layers.stack import stacks_by_path
from nlm_jax.runtime.hosts import on_host
from nlm_jax.training.interface import Batch
from nlm_jax.training.step import Outcome, State, TrainStep

ByLayer = dict[str, float]  # by a layer's name, such as "stack.0" or "embeddings"
Measure = Callable[[Array, Hook], Float[Array, ""]]
# Scores and weights would take the most memory, and a variant may hide the hidden layer.
CHECKED = [site for site in SITES if not site.endswith(("scores", "weights", "feed_forward"))]


def _rms(x: Float[Array, "batch length width"], hook: Hook) -> Float[Array, ""]:
    squares = jnp.square(x.astype(jnp.float32)).mean(-1)
    return jnp.sqrt(squares.mean(where=_is_token(hook)))


def _entropy(weights: Float[Array, "batch heads query key"], hook: Hook) -> Float[Array, ""]:
    """Return the mean of `-sum_i alpha_i log alpha_i`, which is 0 if each query picks one key."""
    weights = weights.astype(jnp.float32)
    total = weights.sum(-1, keepdims=True)  # Dropout leaves it other than 1.
    entropies = jax.scipy.special.entr(weights / jnp.where(total > 0, total, 1)).sum(-1)
    return entropies.mean(1).mean(where=_is_token(hook))


def _is_token(hook: Hook) -> Bool[Array, "batch length"]:
    return jnp.asarray(hook.segments) != 0


def _largest(x: Float[Array, "*shape"], _: Hook) -> Float[Array, ""]:
    return jnp.where(jnp.isfinite(x).all(), jnp.abs(x).max(), jnp.nan).astype(jnp.float32)


class Probe:
    """A step's forward pass, which reports one number for each of some sites in every block.

    The numbers leave through callbacks, since a loss may run its model within loops of its own.
    """

    def __init__(self, train_step: TrainStep, measures: Mapping[str, Measure]) -> None:
        self._measures = measures
        self._found: dict[tuple[int, int, int], tuple[str, str, float]] = {}
        self._forward = train_step.forward(self._attach)

    def __call__(
        self, state: State, batch: Batch, step: int, part: int = 0
    ) -> list[tuple[str, str, float]]:
        """Return each layer's name, site and number, in the order in which they are computed."""
        self._found = {}
        jax.block_until_ready(self._forward(state, batch, step, part))
        jax.effects_barrier()
        return [self._found[place] for place in sorted(self._found)]

    def _attach(self, module: nnx.Module) -> None:
        called: list[str] = []  # the stacks, in their order
        turns = itertools.count()

        def observe(path: str, site: str, x: Array, hook: Hook) -> None:
            if path not in called:
                called.append(path)
            order, turn = called.index(path), next(turns)

            def record(layer: Any, number: Any) -> None:
                name = f"{path}.{int(layer)}".lstrip(".")
                self._found[order, int(layer), turn] = name, site, float(number)

            jax.debug.callback(record, hook.layer, self._measures[site](x, hook))

        for path, stack in stacks_by_path(module).items():
            observer = partial(observe, path)
            stack.hooks = Hooks(stack.hooks.edits, tuple(self._measures), observer=observer)


class Diagnostics:
    def __init__(self, train_step: TrainStep) -> None:
        self._step = train_step
        self._watching = Probe(train_step, {"residual": _rms, "attention_weights": _entropy})

    def of_activations(self, state: State, batch: Batch, step: int) -> dict[str, ByLayer]:
        """Measure a step's first micro-batch, before that step is taken."""
        names = {"residual": "activation_rms", "attention_weights": "attention_entropy"}
        found = defaultdict[str, ByLayer](dict)
        for layer, site, number in self._watching(state, batch, step):
            found[names[site]][layer] = number
        return dict(found)

    def of_parameters(self, outcome: Outcome) -> dict[str, ByLayer]:
        """Return each layer's norms of its gradients, its update and its weights."""
        return {name: self._norms(squares) for name, squares in outcome.squares.items()}

    def origin(self, state: State, batch: Batch, step: int, parts: int) -> str:
        """Take a step's passes again, and say where the first number that is not finite arises."""
        # Every host must run each pass, though only the first hears what the probe finds.
        probe = Probe(self._step, dict.fromkeys(CHECKED, _largest))
        found = [each for part in range(parts) for each in probe(state, batch, step, part)]
        (loss_sum, _, _), gradients, _ = self._step.gradients(state, batch, step)
        spoiled, too_large = map(self._not_finite, (gradients, state.parameters))
        for at, (layer, site, largest) in enumerate(found):
            if np.isfinite(largest):
                continue
            if site == "residual_in":
                return f"It first arises before {layer}, in that block's input."
            _, earlier, size = found[at - 1]
            before = f"The largest number in {earlier}, just before, is {size:.3g}."
            return f"It first arises in {layer}, at {site}. {before}"
        if not np.isfinite(float(loss_sum)):
            if found:
                return "It first arises after the last block, in the output layer or the loss."
            if too_large:
                return f"The weights of {listing(too_large)} are too large, or not finite."
            return "It arises in the forward pass. JAX_DEBUG_NANS=1 finds the line."
        if not spoiled:
            return "The loss and each gradient are finite, but the gradients' norm is not."
        # The backward pass runs from the top, and spoils every layer below the cause.
        blocks = [layer for layer, _, _ in found if layer in spoiled]
        layers = blocks[-1] if blocks else listing(spoiled)
        return f"The forward pass is finite. The backward pass stops being so in {layers}."

    def _not_finite(self, arrays: Any) -> list[str]:
        norms = self._norms(jax.jit(self._step.squares)(arrays))
        return [layer for layer, norm in norms.items() if not np.isfinite(norm)]

    def _norms(self, squares: Mapping[str, Float[Array, "*layers"]]) -> ByLayer:
        sums = defaultdict[str, float](float)
        for name, array in squares.items():
            for layer, square in _layers_of(name, on_host(array)):
                sums[layer] += square
        return {layer: total**0.5 for layer, total in sums.items()}


def _layers_of(
    parameter: str, squares: Float[np.ndarray, "*layers"]
) -> Iterator[tuple[str, float]]:
    """Name the layer of a parameter, or each layer of one that is stacked."""
    if squares.ndim:
        stack = parameter.rpartition("blocks.")[0]
        yield from ((f"{stack}{layer}", square) for layer, square in enumerate(squares.tolist()))
    elif numbered := re.match(r"(.*?\.)?\d+(?=\.)", parameter):  # It is in a list of layers.
        yield numbered[0], float(squares)
    else:
        yield parameter.rpartition(".")[0] or parameter, float(squares)
