"""Stage 2: the s lowest right singular vectors of the adjoint operator."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.adjoint import AdjointOperator
from rvsd_jax.core.options import Solver, choose_solver
from rvsd_jax.core.whitening import Frame, balance
from rvsd_jax.linalg.arrays import cross, matmul
from rvsd_jax.linalg.batching import chunked
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import orthonormalize
from rvsd_jax.linalg.implicit import as_root, solve_to_rounding
from rvsd_jax.linalg.invariant import invariant_equation
from rvsd_jax.solvers import inverse_iteration, lobpcg
from rvsd_jax.solvers.normal_form import FullForm, Lowest, NormalForm, ReducedForm, apply_columns
from rvsd_jax.solvers.preconditioners import factored


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NullSpace:
    """An orthonormal basis of the estimated adjoint algebra: the pairs (d[a], e[a]).

    The basis is arbitrary, and its derivative holds for quantities that depend on its span.
    """

    d: Array = field(repr=False)
    """Shape (s, dim U, dim U)."""
    e: Array = field(repr=False)
    """Shape (s, dim V, dim V)."""
    floor: Array
    """Estimate of the s-th smallest singular value, on a scale where typical ones are 1."""
    gap: Array
    """Estimate of the next singular value, on the same scale."""
    converged: Array
    balance: Array
    """Falls to rounding level if the operators share a kernel or do not fill V."""
    frame: Frame | None = field(default=None, repr=False)
    """How to undo the whitening, if the operator was whitened."""

    @property
    def rows(self) -> Array:
        """The basis with each pair flattened into one row."""
        return jnp.concatenate([x.reshape(len(x), -1) for x in (self.d, self.e)], axis=1)


@entry_point
@maskable
@partial(jax.jit, static_argnames=("num_blocks", "solver"))
def null_space(operator: AdjointOperator, num_blocks: int, *, solver: Solver = "auto") -> NullSpace:
    """The span of the ``num_blocks`` lowest right singular vectors of an adjoint operator.

    For a whitened operator the singular vectors are those of D ↦ min over E of A(D, E).
    ``"dense"`` factors a matrix with (dim U)² rows; ``"iterative"`` is matrix-free.
    """
    stack = operator.stack
    most = max(1, min(stack.shape[::2]) ** 2 - 1)
    if positive_integer("num_blocks", num_blocks) > most:
        raise ValueError(
            f"operators of this size have room for {most} null vectors, not {num_blocks}"
        )
    form = FullForm.of(stack) if operator.frame is None else ReducedForm.of(stack)
    fixed = lax.stop_gradient(form)
    dense = choose_solver(solver, stack.shape, stack.dtype, num_blocks) == "dense"
    identity = fixed.identity()
    if len(identity) == 1:
        one = jnp.ones((), stack.real.dtype)
        found = Lowest(jnp.ones_like(identity)[:, None], 0 * one, one, jnp.asarray(True))
    else:
        found = (inverse_iteration if dense else lobpcg).lowest(fixed, num_blocks)

    start = found.vectors
    vectors = as_root(
        lambda x: invariant_equation(start, x, apply_columns(form, x)[0]),
        start,
        lambda _, b: (_dense_sylvester if dense else _iterative_sylvester)(fixed, start, b),
    )
    d, e = jax.vmap(form.pair)(vectors.T)
    flat = jnp.concatenate([d.reshape(num_blocks, -1), e.reshape(num_blocks, -1)], axis=1)
    d_rows, e_rows = jnp.split(orthonormalize(flat.T).basis.T, [d[0].size], axis=1)
    return NullSpace(
        d=d_rows.reshape(d.shape),
        e=e_rows.reshape(e.shape),
        floor=jnp.sqrt(found.last),
        gap=jnp.sqrt(found.following),
        converged=found.converged,
        balance=balance(*(operator.frame or (fixed.coupling.u_map, fixed.coupling.v_map))),
        frame=operator.frame,
    )


def _sylvester(dense: bool, form: NormalForm, basis: Array, b: Array) -> Array:
    """Solve H x − x (basisᴴ H basis) = b across the gap, and x = b along the basis."""
    precondition = factored(form) if dense else lobpcg.preconditioner(form)
    ritz = cross(basis, apply_columns(form, basis)[0])

    def across(x: Array) -> Array:
        return x - matmul(basis, cross(basis, x))

    x = solve_to_rounding(
        lambda x: across(apply_columns(form, x)[0] - matmul(x, ritz)),
        across(across(b)),
        lambda r: across(precondition(across(r))),
        lobpcg.MAX_STEPS,
    )
    return x + b - across(b)


_dense_sylvester = chunked(partial(_sylvester, True), inverse_iteration.chunk_size)
_iterative_sylvester = partial(_sylvester, False)
