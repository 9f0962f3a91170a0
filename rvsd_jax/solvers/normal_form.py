"""AᴴA as a Hermitian map on flat vectors: what the null-space solvers work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import Tree, inner, matmul, probe
from rvsd_jax.linalg.stacks import (
    premultiply,
    residual_map,
    residual_map_transpose,
    sum_inner,
    sum_outer,
    times,
    whiten_u,
)
from rvsd_jax.solvers.coupling import Coupling, couple, eliminate, substitute


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FullForm:
    """AᴴA on flat vectors (D, E), scaled so that its eigenvalues average about 1."""

    stack: Array
    coupling: Coupling

    @staticmethod
    def of(stack: Array) -> "FullForm":
        stack = stack / lax.stop_gradient(jnp.sqrt(inner(stack, stack) / stack.shape[2]))
        return FullForm(stack, couple(lax.stop_gradient(stack)))

    def pair(self, x: Array) -> tuple[Array, Array]:
        dim_v, _, dim_u = self.stack.shape
        return x[: dim_u**2].reshape(dim_u, dim_u), x[dim_u**2 :].reshape(dim_v, dim_v)

    def identity(self) -> Array:
        return _flat(*(jnp.eye(n, dtype=self.stack.dtype) for n in self.stack.shape[::-2]))

    def apply(self, x: Array, careful: bool) -> tuple[Array, Array]:
        """AᴴA x, and the residual A x whose norm does not lose half the digits."""
        residuals = residual_map(self.stack, *self.pair(x))
        return _flat(*residual_map_transpose(self.stack, residuals)), residuals

    def precondition(self, solve: Callable[[Array], Array], rows: Array) -> Array:
        """Invert AᴴA on each row, given a solver for the Schur complement on rows."""
        reduced, e = jax.vmap(lambda x: eliminate(self.coupling, *self.pair(x)))(rows)
        d = solve(reduced.reshape(len(rows), -1)).reshape(reduced.shape)
        return jax.vmap(lambda d, e: _flat(*substitute(self.coupling, d, e)))(d, e)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReducedForm:
    """AᴴA on flat vectors D̂, with the best E put in. Its eigenvalues lie in [0, 1]."""

    coupling: Coupling

    @staticmethod
    def of(stack: Array) -> "ReducedForm":
        """The form for a stack with orthonormal rows."""
        left, u_map = whiten_u(stack)
        return ReducedForm(Coupling(left, stack, u_map, jnp.eye(len(stack), dtype=stack.dtype)))

    def pair(self, x: Array) -> tuple[Array, Array]:
        d = x.reshape(self.coupling.u_map.shape)
        return matmul(self.coupling.u_map, d), self.coupling.forward(d)

    def identity(self) -> Array:
        return sum_inner(self.coupling.left, self.coupling.right).ravel()

    def apply(self, x: Array, careful: bool) -> tuple[Array, Array]:
        """AᴴA x, and the residual A x whose norm does not lose half the digits."""
        left, right = self.coupling.left, self.coupling.right

        def off_range(stack: Array) -> Array:
            return stack - premultiply(sum_outer(stack, right), right)

        residuals = off_range(times(left, x.reshape(self.coupling.u_map.shape)))
        # The projection is idempotent; repeating it removes the rounding error in E.
        return sum_inner(left, off_range(residuals) if careful else residuals).ravel(), residuals

    def precondition(self, solve: Callable[[Array], Array], rows: Array) -> Array:
        return solve(rows)


NormalForm = FullForm | ReducedForm


def _flat(d: Array, e: Array) -> Array:
    return jnp.concatenate([d.ravel(), e.ravel()])


def repeated(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)


def apply_columns(form: NormalForm, x: Array, careful: bool = True) -> tuple[Array, Array]:
    """AᴴA applied to each column, and ‖A x‖² for each."""

    def apply(form: NormalForm, column: Array) -> tuple[Array, Array]:
        image, residuals = form.apply(column, careful)
        return image, inner(residuals, residuals)

    # With a copy of the form for each column, the products need no transposes between them.
    image, energies = jax.vmap(apply)(repeated(form, x.shape[1]), x.T)
    return image.T, energies


class Lowest(NamedTuple):
    """Orthonormal columns for the s lowest eigenvalues, and estimates of λ_s and λ_(s+1)."""

    vectors: Array
    last: Array
    following: Array
    converged: Array


def starting_block(form: NormalForm, count: int) -> Array:
    """The identity, which is null whatever the noise, and then fixed random columns."""
    identity = form.identity()
    return jnp.concatenate(
        [identity[:, None], probe((count - 1, len(identity)), identity.dtype).T], 1
    )
