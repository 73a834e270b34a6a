"""Matmuls of bfloat16 operands that are summed in float32, forward and backward.

JAX's own gradient of such a matmul takes a float32 operand. A `custom_vjp` would mend that, but
forbid `jvp`. So this is a primitive, which also lets a CPU have a lowering of its own.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, DTypeLike, Float

Matrices = Float[Array, "*batch _rows _columns"]
Transposed = tuple[bool, bool]
_matmul = Primitive("bfloat16_matmul")


def bfloat16_matmul(
    a: Matrices, b: Matrices, dtype: DTypeLike, transposed: Transposed = (False, False)
) -> Matrices:
    """Return `a b` in `dtype`, with either one transposed. A gradient has its operand's dtype."""
    options: Any = {"dtype": jnp.dtype(dtype), "transposed": transposed}
    mesh = jax.sharding.get_abstract_mesh()
    # Only JAX's own operations know how to broadcast, and how explicit shardings carry over.
    varies = jax.typeof(a).mat != jax.typeof(b).mat
    if a.shape[:-2] != b.shape[:-2] or varies or mesh.explicit_axes:
        return _rounded(a, b, **options)
    return _matmul.bind(jnp.asarray(a), jnp.asarray(b), **options)


@jax.custom_jvp
def add_bias(
    y: Float[Array, "*batch width"], bias: Float[Array, " width"]
) -> Float[Array, "*batch width"]:
    """Add a bias in y's dtype, so that a GPU does it in the matmul. Its gradient is float32."""
    return y + bias.astype(y.dtype)


@add_bias.defjvp
def _with_tangent(inputs: Any, tangents: Any) -> tuple[Array, Array]:
    y = add_bias(*inputs)
    return y, tangents[0] + jnp.broadcast_to(tangents[1], y.shape).astype(y.dtype)


def projections_saveable(primitive: Any, *operands: Any, **options: Any) -> bool:
    """Say whether `jax.checkpoint` keeps a result, as it does for a matmul with weights."""
    if primitive is _matmul:
        return operands[0].ndim == 2
    return jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *operands, **options)


def _product(a: Matrices, b: Matrices, transposed: Transposed, dtype: DTypeLike) -> Matrices:
    axes = f"...{'ki' if transposed[0] else 'ik'},...{'jk' if transposed[1] else 'kj'}->...ij"
    return jnp.einsum(axes, a, b, preferred_element_type=dtype)


def _rounded(a: Matrices, b: Matrices, *, dtype: DTypeLike, transposed: Transposed) -> Matrices:
    return _product(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), transposed, dtype)


def _on_a_cpu(a: Matrices, b: Matrices, *, dtype: DTypeLike, transposed: Transposed) -> Matrices:
    """Multiply in the one form for which XLA has a fast kernel on a CPU.

    That kernel gives a b or a b^T in float32, for two rows or more, stored row by row. Anything
    else is multiplied in float32, at half the speed or far less.
    """
    if a.ndim > 2:  # Attention's matmuls are so small that rounding would cost more than it saves.
        exact = _product(a.astype(jnp.float32), b.astype(jnp.float32), transposed, jnp.float32)
        return exact.astype(dtype)
    # Several devices would each gather all the rows, to meet a constraint on their layout.
    if transposed[0] and jax.sharding.get_abstract_mesh().size <= 1:
        by_rows = partial(with_layout_constraint, layouts=Layout((0, 1)))
        a = by_rows(by_rows(a).T)
    elif transposed[0]:
        a = a.T
    two_rows = jnp.pad(a, ((0, 1), (0, 0))) if len(a) == 1 else a
    product = _rounded(two_rows, b, dtype=jnp.float32, transposed=(False, transposed[1]))
    return product[: len(a)].astype(dtype)


def _result(a: Any, b: Any, *, dtype: DTypeLike, transposed: Transposed) -> Any:
    rows = a.shape[-1 if transposed[0] else -2]
    columns = b.shape[-2 if transposed[1] else -1]
    if a.shape[-2 if transposed[0] else -1] != b.shape[-1 if transposed[1] else -2]:
        raise TypeError(f"Matrices of the shapes {a.shape} and {b.shape} cannot be multiplied.")
    return a.update(shape=(*a.shape[:-2], rows, columns), dtype=dtype, weak_type=False)


def _gradient_of_a(of_product: Array, a: Any, b: Array, *, transposed: Transposed, **_: Any) -> Any:
    if transposed[0]:
        return bfloat16_matmul(b, of_product, a.aval.dtype, (transposed[1], True))
    return bfloat16_matmul(of_product, b, a.aval.dtype, (False, not transposed[1]))


def _gradient_of_b(of_product: Array, a: Array, b: Any, *, transposed: Transposed, **_: Any) -> Any:
    if transposed[1]:
        return bfloat16_matmul(of_product, a, b.aval.dtype, (True, transposed[0]))
    return bfloat16_matmul(a, of_product, b.aval.dtype, (not transposed[0], False))


def _batched(operands: Any, axes: Any, **options: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_rounded, **options), tuple(axes))(*operands), 0


def _eagerly(a: Matrices, b: Matrices, **options: Any) -> Matrices:
    with jax.disable_jit(False):
        return _compiled(a, b, **options)


_compiled = jax.jit(_matmul.bind, static_argnames=("dtype", "transposed"))
_matmul.def_impl(_eagerly)
_matmul.def_abstract_eval(_result)
ad.defbilinear(_matmul, _gradient_of_a, _gradient_of_b)
batching.primitive_batchers[_matmul] = _batched
mlir.register_lowering(_matmul, mlir.lower_fun(_rounded, multiple_results=False))
mlir.register_lowering(_matmul, mlir.lower_fun(_on_a_cpu, multiple_results=False), platform="cpu")
