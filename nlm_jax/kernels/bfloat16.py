"""Matrix products of bfloat16 operands, forward and backward, summed in float32.

XLA's fast CPU kernel takes a b and a b^T, of two rows or more, with both stored row by row.
It multiplies anything else in float32, at half the speed or far less.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import platform_dependent
from jaxtyping import Array, Float

Matrices = Float[Array, "*batch _rows _columns"]


def bfloat16_product(a: Matrices, b: Matrices, *, transposed: bool) -> Matrices:
    """a b or, if `transposed`, a b^T."""
    return _product(a.astype(jnp.float32), b.astype(jnp.float32), transposed)


def _rounded(a: Matrices, b: Matrices, transposed: bool) -> Matrices:
    if a.shape[:-1] == (1,):
        return _rounded(jnp.pad(a, ((0, 1), (0, 0))), b, transposed)[:1]

    def product(kind: type, a: Matrices, b: Matrices) -> Matrices:
        axes = "...ik,...jk->...ij" if transposed else "...ik,...kj->...ij"
        return jnp.einsum(axes, a.astype(kind), b.astype(kind), preferred_element_type=jnp.float32)

    rounded, exact = partial(product, jnp.bfloat16), partial(product, jnp.float32)
    # Attention's products are so small that a CPU would spend more on rounding than it saves.
    return platform_dependent(a, b, cpu=exact, default=rounded) if a.ndim > 2 else rounded(a, b)


def _forward(a: Matrices, b: Matrices, transposed: bool) -> tuple[Array, tuple[Array, Array]]:
    # They are kept as they are, since rounded copies of the weights would be new memory.
    return _rounded(a, b, transposed), (a, b)


def _backward(
    transposed: bool, operands: tuple[Matrices, Matrices], gradient: Matrices
) -> tuple[Matrices, Matrices]:
    a, b = operands
    left, right = (gradient, a) if transposed else (a, gradient)
    return _rounded(gradient, b, not transposed), _rounded(_turned(left), right, False)


def _turned(x: Matrices) -> Matrices:
    # Several devices would each gather all the rows, to meet a constraint on their layout.
    if x.ndim > 2 or jax.sharding.get_abstract_mesh().size > 1:
        return x.mT
    by_rows = partial(with_layout_constraint, layouts=Layout((0, 1)))
    return platform_dependent(x, cpu=lambda x: by_rows(by_rows(x).T), default=jnp.transpose)


# JAX's own rule would leave the gradient in float32, and two products in three with it.
_product = jax.custom_vjp(_rounded, nondiff_argnums=(2,))
_product.defvjp(_forward, _backward)
