"""AᴴA as a Hermitian map on flat vectors: what the null-space solvers work with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rvsd_jax.backend import cpu
from rvsd_jax.linalg.arrays import inner, matmul, probe
from rvsd_jax.linalg.shapes import Flag, Matrix, OnU, OnV, Scalar, Stack, Vector
from rvsd_jax.linalg.stacks import (
    dimensions,
    identities,
    off_row_space,
    residual_map,
    residual_map_transpose,
    sum_inner,
    times,
    whiten_u,
    whiten_v,
)
from rvsd_jax.solvers.coupling import Coupling, couple, eliminate, substitute


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FullForm:
    """AᴴA on flat vectors (D, E), scaled so that its eigenvalues average about 1."""

    stack: Stack
    coupling: Coupling

    @staticmethod
    def of(stack: Stack) -> FullForm:
        stack = stack / lax.stop_gradient(jnp.sqrt(inner(stack, stack) / dimensions(stack).u))
        return FullForm(stack, couple(lax.stop_gradient(stack)))

    def pair(self, x: Vector) -> tuple[OnU, OnV]:
        _, dim_u, dim_v = dimensions(self.stack)
        return x[: dim_u**2].reshape(dim_u, dim_u), x[dim_u**2 :].reshape(dim_v, dim_v)

    def identity(self) -> Vector:
        return _flat(*identities(self.stack))

    def apply(self, x: Vector, careful: bool) -> tuple[Vector, Stack]:
        """AᴴA x, and the residual A x whose norm does not lose half the digits."""
        residuals = residual_map(self.stack, *self.pair(x))
        return _flat(*residual_map_transpose(self.stack, residuals)), residuals

    def precondition(self, solve: Callable[[Matrix], Matrix], rows: Matrix) -> Matrix:
        """Invert AᴴA on each row, given a solver for the Schur complement on rows."""
        reduced, e = jax.vmap(lambda x: eliminate(self.coupling, *self.pair(x)))(rows)
        d = solve(reduced.reshape(len(rows), -1)).reshape(reduced.shape)
        return jax.vmap(lambda d, e: _flat(*substitute(self.coupling, d, e)))(d, e)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReducedForm:
    """AᴴA on flat vectors D̂, with the best E put in. Its eigenvalues lie in [0, 1]."""

    coupling: Coupling
    unit: OnU
    """The D̂ of D = I."""

    @staticmethod
    def of(stack: Stack, orthonormal: bool) -> ReducedForm:
        """``orthonormal`` says that the stack's rows are, which saves whitening them."""
        if not orthonormal:
            stack = stack / lax.stop_gradient(jnp.max(jnp.abs(stack)))
        left, u_map = whiten_u(stack)
        right, v_map = (stack, identities(stack)[1]) if orthonormal else whiten_v(stack)
        return ReducedForm(Coupling(left, right, u_map, v_map), sum_inner(left, stack))

    def pair(self, x: Vector) -> tuple[OnU, OnV]:
        d = x.reshape(self.coupling.u_map.shape)
        return matmul(self.coupling.u_map, d), matmul(self.coupling.forward(d), self.coupling.v_map)

    def identity(self) -> Vector:
        return self.unit.ravel()

    def apply(self, x: Vector, careful: bool) -> tuple[Vector, Stack]:
        """AᴴA x, and the residual A x whose norm does not lose half the digits."""
        left, right = self.coupling.left, self.coupling.right
        residuals = off_row_space(times(left, x.reshape(self.unit.shape)), right)
        # The projection is idempotent; repeating it removes the rounding error in E.
        projected = off_row_space(residuals, right) if careful else residuals
        return sum_inner(left, projected).ravel(), residuals

    def precondition(self, solve: Callable[[Matrix], Matrix], rows: Matrix) -> Matrix:
        return solve(rows)


NormalForm = FullForm | ReducedForm


def _flat(d: OnU, e: OnV) -> Vector:
    return jnp.concatenate([d.ravel(), e.ravel()])


def repeated[Tree](tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)


def apply_columns(form: NormalForm, x: Matrix, careful: bool = True) -> tuple[Matrix, Vector]:
    """AᴴA applied to each column, and ‖A x‖² for each."""

    def apply(form: NormalForm, column: Vector) -> tuple[Vector, Scalar]:
        image, residuals = form.apply(column, careful)
        return image, inner(residuals, residuals)

    if form.coupling.left.size > cpu.ARITHMETIC_BOUND_ENTRIES:  # Memory for one stack is enough.
        image, energies = lax.map(partial(apply, form), x.T)
    else:  # With a copy of the form for each column, the products need no transposes between them.
        image, energies = jax.vmap(apply)(repeated(form, x.shape[1]), x.T)
    return image.T, energies


class Lowest(NamedTuple):
    """Orthonormal columns for the s lowest eigenvalues, and estimates of λ_s and λ_(s+1)."""

    vectors: Matrix
    last: Scalar
    following: Scalar
    converged: Flag


def starting_block(form: NormalForm, count: int) -> Matrix:
    """The identity, which is null whatever the noise, and then fixed random columns."""
    identity = form.identity()
    return jnp.concatenate(
        [identity[:, None], probe((count - 1, len(identity)), identity.dtype).T], 1
    )
