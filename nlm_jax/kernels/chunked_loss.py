"""A loss over a vocabulary, a few positions at a time: its logits may be a step's largest array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nlm_jax.kernels.blockwise import TILE, padded
from nlm_jax.runtime.sharding import RULES, on_each_share, platform, row_axes

LOGITS_AT_ONCE = 2**23  # on a CPU, whose caches they should fit
LOGITS_ON_AN_ACCELERATOR = 2**28
MOST_CHUNKS = 16  # Each adds to the whole table's gradient.
OutputLayer = tuple[Float[Array, "vocabulary width"], Float[Array, " vocabulary"] | None]


def in_chunks(
    loss: Callable[..., Float[Array, ""]],
    x: Float[Array, "batch length width"],
    layer: OutputLayer,
    labels: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
) -> Float[Array, ""]:
    """Compute loss(x, layer, labels, weights), which is a weighted sum over the positions."""
    axes = row_axes() if _chunks(labels, layer[0]) > 1 else ()
    rows = x, labels, weights.astype(jnp.float32)
    return on_each_share(partial(_of_a_share, loss), layer, rows, axes).sum()


def in_whole_tiles(table: Float[Array, "vocabulary width"]) -> Float[Array, "padded width"]:
    """Add rows of zeros, since an accelerator's matmuls are slower on a size such as 50,257."""
    is_split = jax.sharding.get_abstract_mesh().shape.get(RULES["vocabulary"], 1) > 1
    if platform() == "cpu" or is_split:  # Padding would move rows between the devices.
        return table
    return jnp.pad(jnp.asarray(table), ((0, -len(table) % TILE), (0, 0)))


def logits_at_once(platform: str) -> int:
    return LOGITS_AT_ONCE if platform == "cpu" else LOGITS_ON_AN_ACCELERATOR


def chunk_count(logits: int, length: int, platform: str) -> int:
    """Return the number of chunks, which is a power of two since that divides most rows."""
    wanted = min(logits // logits_at_once(platform), MOST_CHUNKS, length)
    return 1 << max(0, wanted.bit_length() - 1)


def _chunks(labels: Array, table: Array) -> int:
    return chunk_count(labels.size * len(table), labels.shape[1], platform())


def _of_a_share(loss: Callable[..., Array], layer: OutputLayer, rows: tuple[Array, ...]) -> Array:
    x, labels, weights = rows
    chunks = _chunks(labels, layer[0])
    if chunks < 2:
        return loss(x, layer, labels, weights)

    def cut(a: Array) -> Array:
        return padded(a, chunks).reshape(len(a), chunks, -1, *a.shape[2:]).swapaxes(0, 1)

    return _summed(loss, cut(x), layer, cut(labels), cut(weights))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(loss: Callable[..., Array], xs: Array, layer: OutputLayer, *rest: Array) -> Array:
    return jax.lax.map(lambda chunk: loss(chunk[0], layer, *chunk[1:]), (xs, *rest)).sum()


@_summed.defjvp
def _with_tangent(loss: Callable[..., Array], inputs: Any, tangents: Any) -> tuple[Array, Array]:
    """Take each chunk's gradients while its logits are at hand, so none is computed twice."""
    xs, layer, labels, weights = inputs

    def add(total: OutputLayer, chunk: Any) -> tuple[OutputLayer, Any]:
        # Each chunk waits for the one before it. A GPU would otherwise compute all logits first.
        total, chunk = jax.lax.optimization_barrier((total, chunk))
        value, found = jax.value_and_grad(loss, (0, 1, 3))(chunk[0], layer, *chunk[1:])
        return jax.tree.map(jnp.add, total, found[1]), (value, found[0], found[2])

    # On a GPU, a loop would keep an array of zeros that is as large as a chunk's logits.
    of_layer, each = jax.lax.scan(
        add, jax.tree.map(jnp.zeros_like, layer), (xs, labels, weights), unroll=platform() == "gpu"
    )
    values, of_xs, of_weights = each
    gradients = (of_xs, of_layer, of_weights)
    directions = (*tangents[:2], tangents[3])
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(directions), strict=True)
    terms = [(gradient * tangent).sum(dtype=jnp.float32) for gradient, tangent in pairs]
    return values.sum(), sum(terms[1:], terms[0])
