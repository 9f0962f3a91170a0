"""Products and factorisations on stacks of operators.

A stack holds m operators with shape (dim V, m, dim U). In that layout, a product on either side
of all the operators is one matrix product, and needs no transpose.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Inexact, Int, Num

from rvsd_jax.linalg.arrays import cross, dagger, einsum, matmul
from rvsd_jax.linalg.factors import Orthonormalized, orthonormalize
from rvsd_jax.linalg.shapes import Labels, Matrix, OnU, OnV, Operators, Stack

GramSchmidt = Callable[..., Orthonormalized]


def to_stack(operators: Operators) -> Stack:
    """The operators in the stack layout."""
    return jnp.swapaxes(operators, -3, -2)


def to_operators(stack: Stack) -> Operators:
    """A stack in the layout that callers use."""
    return jnp.swapaxes(stack, -3, -2)


class Dimensions(NamedTuple):
    """The number of operators, dim U and dim V."""

    m: int
    u: int
    v: int


def dimensions(stack: Stack) -> Dimensions:
    """The sizes of a stack, whatever its layout."""
    dim_v, m, dim_u = stack.shape[-3:]
    return Dimensions(m, dim_u, dim_v)


def identities(stack: Stack) -> tuple[OnU, OnV]:
    """The identity on U and on V."""
    _, dim_u, dim_v = dimensions(stack)
    return jnp.eye(dim_u, dtype=stack.dtype), jnp.eye(dim_v, dtype=stack.dtype)


def tall(stack: Stack) -> Inexact[Array, "v*m u"]:
    """All the operators' rows, as one matrix with dim U columns."""
    return stack.reshape(-1, stack.shape[-1])


def wide(stack: Stack) -> Inexact[Array, "v m*u"]:
    """The operators side by side, as one matrix with dim V rows."""
    return stack.reshape(stack.shape[0], -1)


def times(stack: Stack, right: Inexact[Array, "u k"]) -> Inexact[Array, "v m k"]:
    """The stack of B_i · right."""
    return matmul(tall(stack), right).reshape(*stack.shape[:2], -1)


def premultiply(left: Inexact[Array, "k v"], stack: Stack) -> Inexact[Array, "k m u"]:
    """The stack of left · B_i."""
    return matmul(left, wide(stack)).reshape(-1, *stack.shape[1:])


def project(columns: Inexact[Array, "v k"], stack: Stack) -> Inexact[Array, "k m u"]:
    """The stack of columnsᴴ · B_i."""
    return cross(columns, wide(stack)).reshape(-1, *stack.shape[1:])


def sum_inner(a: Stack, b: Stack) -> OnU:
    """Σ A_iᴴ B_i."""
    return cross(tall(a), tall(b))


def sum_outer(a: Stack, b: Stack) -> OnV:
    """Σ A_i B_iᴴ."""
    return matmul(wide(a), dagger(wide(b)))


def off_row_space(stack: Stack, rows: Stack) -> Stack:
    """The part of a stack that is not E · rows_i for any E. ``rows`` has orthonormal rows."""
    return stack - premultiply(sum_outer(stack, rows), rows)


def on_blocks(stack: Stack, u_labels: Labels, v_labels: Labels) -> Stack:
    """The stack with its entries off the blocks set to zero."""
    return jnp.where(v_labels[:, None, None] == u_labels[None, None, :], stack, 0)


def scale_columns(stack: Stack, factors: Num[Array, " u"]) -> Stack:
    """The stack of B_i · diag(factors)."""
    return stack * factors.astype(stack.dtype)[None, None, :]


def permute(stack: Stack, u_order: Int[Array, " u"], v_order: Int[Array, " v"]) -> Stack:
    """The operators with their columns and rows in these orders."""
    return stack[v_order][:, :, u_order]


def diagonal_tiles(
    stack: Stack, columns: Int[Array, "k q"], rows: Int[Array, "k p"]
) -> Inexact[Array, "k p m q"]:
    """k smaller stacks, each with its own columns and rows. An index out of range gives zeros."""
    operators = jnp.arange(dimensions(stack).m)[None, None, :, None]
    places = rows[:, :, None, None], operators, columns[:, None, None, :]
    return stack.at[places].get(mode="fill", fill_value=0)


def tile_products(
    a: Inexact[Array, "k p m q"], x: Inexact[Array, "k q k q"], b: Inexact[Array, "k p m q"]
) -> Inexact[Array, "k k p p"]:
    """Entry [l, j] is Σ_i A_ji X_jl B_liᴴ, for the :func:`diagonal_tiles` of two stacks."""
    return einsum("jaikc,kdic->kjad", einsum("jaib,jbkc->jaikc", a, x), b.conj())


def adjoint_tiles(tiles: Inexact[Array, "k p m q"]) -> Inexact[Array, "k q m p"]:
    """The tiles of the B_iᴴ."""
    return jnp.swapaxes(tiles, 1, 3).conj()


def residual_map(stack: Stack, d: OnU, e: OnV) -> Stack:
    """The adjoint operator: the stack of B_i D − E B_i."""
    return times(stack, d) - premultiply(e, stack)


def residual_map_transpose(stack: Stack, residuals: Stack) -> tuple[OnU, OnV]:
    """The Hermitian adjoint of :func:`residual_map`: (Σ B_iᴴ R_i, −Σ R_i B_iᴴ)."""
    return sum_inner(stack, residuals), -sum_outer(residuals, stack)


def residual_map_matrix(stack: Stack) -> Matrix:
    """The matrix of :func:`residual_map`, on D and E flattened by rows and concatenated."""
    eye_u, eye_v = identities(stack)
    on_d = einsum("aib,cd->iacbd", stack, eye_u).reshape(stack.size, -1)
    on_e = einsum("ab,dic->iacbd", eye_v, stack).reshape(stack.size, -1)
    return jnp.concatenate([on_d, -on_e], axis=1)


def kronecker_sum(a: Stack, b: Stack) -> Inexact[Array, "v v u u"]:
    """Σ A_i ⊗ conj(B_i), which is the matrix of X ↦ Σ A_i X B_iᴴ."""
    return einsum("pia,qib->pqab", a, b.conj())


def kronecker_gram(a: Stack, b: Stack) -> Inexact[Array, "u*u u*u"]:
    """KᴴK for K = Σ A_i ⊗ conj(B_i)."""
    m, dim_u, dim_v = dimensions(a)
    if m <= dim_v:  # A sum of m² Kronecker products is the cheaper way.
        on_left = einsum("aib,akc->ikbc", a.conj(), a)
        on_right = einsum("aib,akc->ikbc", b, b.conj())
        # Reversing the terms keeps these transposes from XLA's tiled code, slow on short rows.
        gram = einsum("ikac,ikbd->abcd", on_left[::-1], on_right[::-1])
    else:
        matrix = kronecker_sum(a, b)
        gram = einsum("pqab,pqcd->abcd", matrix.conj(), matrix)
    return gram.reshape(dim_u**2, dim_u**2)


def whiten_u(stack: Stack, method: GramSchmidt = orthonormalize) -> tuple[Stack, OnU]:
    """The stack B_i W with Σ (B_i W)ᴴ (B_i W) = I, and W."""
    basis, transform = method(tall(stack))
    return basis.reshape(stack.shape), transform


def whiten_v(stack: Stack, method: GramSchmidt = orthonormalize) -> tuple[Stack, OnV]:
    """The stack W B_i with Σ (W B_i)(W B_i)ᴴ = I, and W."""
    basis, transform = method(dagger(wide(stack)))
    return dagger(basis).reshape(stack.shape), dagger(transform)
