"""Stage 2: the s lowest right singular vectors of the adjoint operator."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Inexact

from rvsd_jax.backend.compiling import quick_jit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.adjoint import AdjointOperator
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.core.margins import MARGINS, HasMargins, Margins
from rvsd_jax.core.options import Dims, Solver, check_sizes, check_tol
from rvsd_jax.core.plan import START_TOL, choose_solver
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import orthonormalize
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Sizes
from rvsd_jax.linalg.stacks import dimensions
from rvsd_jax.linalg.whitening import Frame, balance, whiten
from rvsd_jax.solvers.eigenspace import Search, lowest_eigenspace
from rvsd_jax.solvers.normal_form import FullForm, ReducedForm
from rvsd_jax.solvers.one_element import common_eigenbasis


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NullSpace(HasMargins):
    """A basis of the estimated adjoint algebra: the pairs (d[a], e[a]).

    :func:`null_space` gives an orthonormal one. That basis is arbitrary, and its derivative holds
    for quantities that depend on its span. ``NullSpace(d, e)`` takes any basis of your own.

    Attributes:
        d: Shape (s, dim U, dim U).
        e: Shape (s, dim V, dim V).
        margins: The solver's :class:`Margins`, or None.
        frame: How to undo the whitening, or None if the operator was not whitened.
    """

    d: Inexact[Array, "s u u"] = field(repr=False)
    e: Inexact[Array, "s v v"] = field(repr=False)
    margins: Margins | None = None
    frame: Frame | None = field(default=None, repr=False)

    @staticmethod
    @entry_point
    def of(vectors: ArrayLike, operator: AdjointOperator) -> NullSpace:
        """The span of null vectors of ``operator.dense()`` that another solver has found.

        Args:
            vectors: Shape (dim U² + dim V², s), with independent columns.
            operator: The adjoint operator, whitened or not.

        Returns:
            A :class:`NullSpace` for :func:`eigen_split`.

        >>> import rvsd_jax as rv, scipy.linalg
        >>> adjoint = rv.adjoint_operator([[[1, 0], [0, 2]], [[3, 0], [0, 1]]])
        >>> NullSpace.of(scipy.linalg.null_space(adjoint.dense()), adjoint).d.shape
        (2, 2, 2)
        """
        columns, (_, dim_u, dim_v) = as_inexact(vectors, "vectors"), dimensions(operator.stack)
        if columns.ndim != 2 or len(columns) != operator.shape[1] or not columns.size:
            raise ValueError(
                f"vectors must be columns of length {operator.shape[1]}, not shape {columns.shape}"
            )
        return NullSpace(*_pairs(columns.T, dim_u, dim_v), None, operator.frame)

    @property
    def rows(self) -> Inexact[Array, "s u*u+v*v"]:
        """The basis with each pair flattened into one row."""
        return jnp.concatenate([x.reshape(len(x), -1) for x in (self.d, self.e)], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FactoredNullSpace(HasMargins):
    """The span of s pairs of block projectors, held in O(n²) memory as their common eigenvectors.

    Attributes:
        eigenvectors: :class:`Blocks` in whitened coordinates. Their ``u_projectors`` and
            ``v_projectors`` are a basis of the null space.
        margins: The solver's :class:`Margins`.
        frame: How to undo the whitening.
    """

    eigenvectors: Blocks = field(repr=False)
    margins: Margins
    frame: Frame = field(repr=False)


def _pairs(rows: Array, dim_u: int, dim_v: int) -> tuple[Array, Array]:
    d, e = jnp.split(rows, [dim_u**2], axis=1)
    return d.reshape(-1, dim_u, dim_u), e.reshape(-1, dim_v, dim_v)


def orthonormal_pairs(space: NullSpace) -> tuple[Array, Array]:
    """The arrays d and e of an orthonormal basis of the same span."""
    return _pairs(orthonormalize(space.rows.T).basis.T, space.d.shape[1], space.e.shape[1])


@overload
def null_space(
    operator: AdjointOperator,
    num_blocks: int,
    *,
    reduced: bool = ...,
    solver: Literal["auto", "dense", "iterative"] = ...,
) -> NullSpace: ...
@overload
def null_space(
    operator: AdjointOperator,
    num_blocks: int,
    *,
    reduced: bool = ...,
    solver: Solver,
    dims: Dims | None = ...,
    tol: float | None = ...,
    escalate: bool = ...,
    key: Array | None = ...,
) -> NullSpace | FactoredNullSpace: ...
@entry_point
@maskable
def null_space(
    operator: AdjointOperator,
    num_blocks: int,
    *,
    reduced: bool = False,
    solver: Solver = "auto",
    dims: Dims | None = None,
    tol: float | None = None,
    escalate: bool = True,
    key: Array | None = None,
) -> NullSpace | FactoredNullSpace:
    """The span of the ``num_blocks`` lowest right singular vectors of an adjoint operator.

    Args:
        operator: From :func:`adjoint_operator`.
        num_blocks: The dimension s of the span, static.
        reduced: Whether to eliminate E, and minimise min_E ‖A(D, E)‖ / ‖(B_i D)_i‖ in place of
            ‖A(D, E)‖ / ‖(D, E)‖. On exact data the span is the same.
        solver: "dense" is inverse iteration with a Cholesky factor of dim U² rows, "iterative"
            is matrix-free LOBPCG, and "auto" picks between those two by size. "element" always
            whitens and reduces. It diagonalises one element of the algebra and corrects the
            eigenvectors by Gauss–Newton steps, so its cost does not grow with s, but it needs
            distinct blocks and bears less noise.
        dims: The block sizes, if they are known. They only make "element" quicker.
        tol: The share of the residual at which "iterative" and "element" stop. If it is None,
            "element" stops at 0.03, which serves to start a fit, and "iterative" goes on to
            rounding, as "dense" always does.
        escalate: Whether "dense" and "element" go on in the working precision if their steps in
            single precision fall short. If not, ``converged`` says whether those were enough.
        key: For the random element of "element". None stands for one fixed key.

    Returns:
        A :class:`NullSpace`, with ``d`` of shape (s, dim U, dim U) and ``e`` of shape
        (s, dim V, dim V); or from "element", a :class:`FactoredNullSpace`.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> algebra = null_space(rv.adjoint_operator(truth.operators), 2)
    >>> algebra.d.shape, bool(algebra.floor < algebra.gap / 100)
    ((2, 5, 5), True)
    """
    stack, count = operator.stack, positive_integer("num_blocks", num_blocks)
    _, dim_u, dim_v = dimensions(stack)
    most = min(dim_u, dim_v) if solver == "element" else max(1, min(dim_u, dim_v) ** 2 - 1)
    if count > most:
        raise ValueError(f"operators of this size have room for {most} null vectors, not {count}")
    sizes = check_sizes(dims, (count, dim_u, dim_v))
    solver = choose_solver(solver, dimensions(stack), stack.dtype, count)
    tol, escalate = check_tol(tol), bool(escalate)
    if solver == "element":
        return _factored(operator, count, sizes, START_TOL if tol is None else tol, escalate, key)
    if solver == "dense":
        return _explicit(operator, count, bool(reduced), Search(True, escalate=escalate))
    return _explicit(operator, count, bool(reduced), Search(False, tol=tol or 0.0))


@partial(quick_jit, static_argnums=(1, 2, 3))
def _explicit(operator: AdjointOperator, count: int, reduced: bool, search: Search) -> NullSpace:
    stack, frame = operator.stack, operator.frame
    form = ReducedForm.of(stack, orthonormal=frame is not None) if reduced else FullForm.of(stack)
    found = lowest_eigenspace(form, count, search)
    maps = frame or lax.stop_gradient((form.coupling.u_map, form.coupling.v_map))
    floor, gap = jnp.sqrt(found.last), jnp.sqrt(found.following)
    margins = Margins(
        floor, gap, found.converged, balance(*maps), jnp.asarray(reduced), jnp.asarray(False)
    )
    d, e = orthonormal_pairs(NullSpace(*jax.vmap(form.pair)(found.vectors.T)))
    return NullSpace(d, e, no_derivative(MARGINS, margins, stack), frame)


@partial(quick_jit, static_argnums=(1, 2, 3, 4))
def _factored(
    operator: AdjointOperator,
    count: int,
    sizes: Sizes | None,
    tol: float,
    escalate: bool,
    key: Array | None,
) -> FactoredNullSpace:
    stack, frame = (operator.stack, operator.frame) if operator.frame else whiten(operator.stack)
    found, yes = common_eigenbasis(stack, count, sizes, tol, escalate, key), jnp.asarray(True)
    margins = Margins(found.floor, found.gap, found.converged, balance(*frame), yes, yes)
    return FactoredNullSpace(
        Blocks(found.u_basis, found.u_labels, found.v_basis, found.v_labels, count, None),
        no_derivative(MARGINS, margins, stack),
        frame,
    )
