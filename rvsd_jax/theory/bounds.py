"""The error of the "published" method, bounded link by link. docs/theory.md has the proofs."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike
from jaxtyping import Inexact

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.adjoint import AdjointOperator
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.core.distance import match_blocks
from rvsd_jax.core.eigen_split import (
    eigen_split,
    idempotents,
    random_element,
    spaced_idempotents,
)
from rvsd_jax.core.fit import read_blocks, report
from rvsd_jax.core.null_space import null_space
from rvsd_jax.core.plan import Plan, make_plan
from rvsd_jax.core.problem import WHOLE, Span, prepare, restrict, span
from rvsd_jax.core.result import Decomposition
from rvsd_jax.linalg.arrays import abs2, cross, einsum, epsilon, inner, matmul, safe_sqrt, tolerance
from rvsd_jax.linalg.factors import inverse, orthonormal
from rvsd_jax.linalg.shapes import Flag, Labels, Matrix, Operators, PerBlock, Scalar, Stack, Vector
from rvsd_jax.linalg.stacks import tall, to_stack, wide
from rvsd_jax.theory.extremes import (
    adjoint_singular_value,
    eigenvalue,
    largest_eigenvalue,
    spectral_norm,
)
from rvsd_jax.theory.lemmas import Link, gaps, null_space_shift

Spaces = tuple[Array | None, Array | None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ErrorBound:
    """The chain of bounds. Each link holds its largest value over the blocks.

    Attributes:
        applies: Whether every hypothesis holds.
        operator: ‖A − Ã‖.
        null_space: The distance between the adjoint algebra and its estimate.
        projectors: ‖P_j − P̃_j‖_F, for the pair of projectors on U and V.
        subspaces: dist(U_j, Ũ_j). The bound holds for the V_j too.
        sigma: The (s+1)-th smallest singular value of A.
        eigenvalue_gap: δ, of the random element scaled to norm 1.
        kappa: κ(X), the condition number of the block projectors as a basis of unit vectors.
        result: The answer of the "published" method, whose error is bounded.
    """

    applies: Flag
    operator: Link
    null_space: Link
    projectors: Link
    subspaces: Link
    sigma: Scalar
    eigenvalue_gap: Scalar
    kappa: Scalar
    result: Decomposition = field(repr=False)

    @property
    def bound(self) -> Array:
        """No U_j or V_j is further than this from the truth. Infinite unless ``applies``."""
        return jnp.where(self.applies, self.subspaces.bound, jnp.inf)

    @property
    def links(self) -> dict[str, Link]:
        """The four links by name, in order."""
        names = "operator", "null_space", "projectors", "subspaces"
        return {name: getattr(self, name) for name in names}


def operator_link(change: Stack) -> Link:
    """‖A − Ã‖ and its bound, for a change in the stack of operators."""
    scale = lax.stop_gradient(jnp.max(jnp.abs(change)))
    unit = change / jnp.where(scale > 0, scale, 1)
    bound = safe_sqrt(spectral_norm(tall(unit)) ** 2 + spectral_norm(wide(unit)) ** 2)
    return Link(scale * safe_sqrt(largest_eigenvalue(AdjointOperator(unit).gram())), scale * bound)


class _Reference(NamedTuple):
    """The exact decomposition of the clean operators."""

    algebra: Inexact[Array, "s u*u+v*v"]
    """An orthonormal basis, as rows."""
    coordinates: Inexact[Array, "s s"]
    """Of each pair of projectors, as columns."""
    projectors: Inexact[Array, "s u+v u+v"]
    """Each pair as one block-diagonal matrix."""
    sigma: Scalar
    safe_sigma: Scalar
    """σ less what rounding in AᴴA, which the null-space solver works on, can hide."""
    floor: Scalar
    """How far rounding leaves the clean operators from having blocks."""
    u_basis: Matrix
    u_labels: Labels


def _reference(stack: Stack, count: int) -> _Reference:
    adjoint = AdjointOperator(stack)
    space = null_space(adjoint, count, solver="dense")
    coordinates, split = spaced_idempotents(space, None), eigen_split(space)
    projectors = einsum("aj,aik->jik", coordinates, jax.vmap(block_diag)(space.d, space.e))
    sigma = adjoint_singular_value(stack, count)
    rounding = 16 * epsilon(stack) * jnp.max(jnp.sum(jnp.abs(adjoint.gram()), axis=1))
    floor = jnp.sqrt(jnp.sum(abs2(jax.vmap(adjoint)(space.d, space.e))))
    rounding, floor = lax.stop_gradient((rounding, floor))
    safe = safe_sqrt(sigma**2 - rounding)
    return _Reference(
        space.rows, coordinates, projectors, sigma, safe, floor, split.u_basis, split.u_labels
    )


def _projector_link(clean: _Reference, element: Vector, sine: Scalar) -> tuple[PerBlock, Scalar]:
    """p_j and δ, for an element with these coordinates. p_j is infinite if a hypothesis fails."""
    dual = inverse(clean.coordinates)
    norms, dual_norms = (jnp.sqrt(jnp.sum(abs2(x), axis=0)) for x in (clean.coordinates, dual.T))
    values, tangent = matmul(dual, element), sine / safe_sqrt(1 - sine**2)
    shifted = einsum("jk,kab->jab", values[None, :] - values[:, None], clean.projectors)
    spectral, spread = jax.vmap(jax.vmap(spectral_norm))(jnp.stack([clean.projectors, shifted]))
    residuals = sine * spectral + (spread + sine) * tangent * norms

    # Gershgorin's discs, then each entry of the perturbed eigenvectors, then their scaling.
    apart = gaps(values)
    room = 1 - 2 * jnp.sum(dual_norms * residuals) / jnp.min(apart)
    mixing = dual_norms[:, None] * residuals[None, :] / room / apart
    rows = jnp.sum(mixing, axis=1)
    within = (rows * norms + matmul(norms, mixing)) / (1 - jnp.max(rows))
    holds = (sine < 1) & (room > 0) & (jnp.max(rows) < 1)
    return jnp.where(holds, within + tangent * (norms + within), jnp.inf), jnp.min(apart)


def _weakest(projector: Matrix) -> Scalar:
    """The smallest singular value of a projector but for its zeros."""
    rank = jnp.round(jnp.nan_to_num(jnp.trace(projector).real)).astype(jnp.int32)
    return jnp.sqrt(eigenvalue(cross(projector, projector), len(projector) - rank))


def _condition_number(coordinates: Matrix) -> Scalar:
    unit = coordinates / jnp.sqrt(jnp.sum(abs2(coordinates), axis=0, keepdims=True))
    return jnp.prod(jax.vmap(spectral_norm)(jnp.stack([unit, inverse(unit)])))


def _aligned(columns: Array | None, noisy: Span, rank: int) -> tuple[Span, Array | float]:
    """The basis of the true space that lies beside the noisy one, and the distance between them."""
    if columns is None or noisy.basis is None:
        return WHOLE, 0.0
    true = span(columns.astype(noisy.basis.dtype), rank).basis
    assert true is not None
    basis = matmul(true, orthonormal(cross(true, noisy.basis)))
    return WHOLE._replace(basis=basis), spectral_norm(basis - noisy.basis)


@partial(jax.jit, static_argnums=0)
def chain(
    plan: Plan,
    operators: Operators,
    perturbed: Operators,
    spaces: Spaces,
    noisy_spaces: Spaces,
    key: Array | None,
    first: Link | None = None,
) -> ErrorBound:
    """The whole chain. A caller that scales one perturbation may pass its ``first`` link."""
    count, problem = plan.num_blocks, prepare(plan, perturbed, *noisy_spaces)
    estimate = null_space(
        AdjointOperator(problem.stack),
        count,
        solver="dense" if plan.solver == "dense" else "iterative",
    )
    result = report(problem, read_blocks(problem, eigen_split(estimate, key=key)))

    u, u_moved = _aligned(spaces[0], problem.given[0], plan.dim_u)
    v, v_moved = _aligned(spaces[1], problem.given[1], plan.dim_v)
    scale = lax.stop_gradient(jnp.max(jnp.abs(operators)))
    stack = restrict(to_stack(operators).astype(problem.stack.dtype) / scale, u, v)
    clean = _reference(stack, count)
    if first is None:
        first = operator_link(restrict(to_stack(perturbed), *problem.given) - stack * scale)
    norm = jnp.sqrt(inner(stack, stack))
    size = first.bound / scale + 8 * epsilon(stack) * norm
    sine = null_space_shift(size + clean.floor, clean.safe_sigma) + 32 * tolerance(stack)

    element = random_element(estimate, key)
    element = element / jnp.linalg.norm(element)
    overlap = matmul(estimate.rows, clean.algebra.T.conj())
    moved, gap = _projector_link(clean, matmul(element, overlap), sine)
    sizes_right = max(stack.shape[::2]) ** 0.5 * jnp.sum(moved) + count / 1000 < 0.25
    exact = clean.floor <= 32 * tolerance(stack) * norm

    found = matmul(idempotents(estimate, element)[1].T, estimate.rows)
    true = matmul(clean.coordinates.T, clean.algebra)
    apart = safe_sqrt(jnp.sum(abs2(true[:, None] - found[None, :]), axis=2))
    basis = u.embed(clean.u_basis)
    truth = Blocks(basis, clean.u_labels, basis, clean.u_labels, count, None)
    turned = null_space_shift(moved, jax.vmap(_weakest)(clean.projectors))
    last = jnp.max(turned) + jnp.maximum(u_moved, v_moved)
    return ErrorBound(
        applies=exact & sizes_right & estimate.converged & jnp.isfinite(last),
        operator=Link(first.measured, size * scale),
        null_space=Link(spectral_norm(estimate.rows - matmul(overlap, clean.algebra)), sine),
        projectors=Link(jnp.max(jnp.min(apart, axis=1)), jnp.max(moved)),
        subspaces=Link(jnp.max(match_blocks(result, truth).distances), last),
        sigma=clean.sigma * scale,
        eigenvalue_gap=gap,
        kappa=_condition_number(clean.coordinates),
        result=result,
    )


@entry_point
@maskable
def error_bound(
    operators: ArrayLike,
    perturbed: ArrayLike,
    num_blocks: int,
    key: Array | None = None,
    *,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    perturbed_domain: ArrayLike | None = None,
    perturbed_codomain: ArrayLike | None = None,
) -> ErrorBound:
    """Bound the error of ``decompose(perturbed, num_blocks, method="published", key=key)``.

    Works under jit and vmap, in O(n⁶) time and O(m n⁴) memory, and has first derivatives. It
    needs the true operators: with noisy data alone, use :func:`certify`.

    Args:
        operators: The clean operators, with shape (m, dim V, dim U). They must have exactly
            ``num_blocks`` blocks.
        perturbed: The noisy ones, with the same shape.
        num_blocks: Static, and at least 2.
        key: Of the random element, as in ``decompose``.
        domain: Columns that span the true U, if it lies in a larger space.
        codomain: Columns that span the true V.
        perturbed_domain: The noisy U that ``decompose`` is given; ``domain`` if None.
        perturbed_codomain: The noisy V; ``codomain`` if None.

    Returns:
        An :class:`ErrorBound`: the scalars ``applies`` and ``bound``, and each link of the chain.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), (2, 3), kappa=3, noise=1e-8)
    >>> found = error_bound(truth.clean, truth.operators, 2)
    >>> bool(found.applies), bool(found.subspaces.measured < found.bound < 1e-2)
    (True, True)
    """
    noisy = (
        domain if perturbed_domain is None else perturbed_domain,
        codomain if perturbed_codomain is None else perturbed_codomain,
    )
    _, clean = make_plan(operators, num_blocks, None, domain, codomain, "published", "dense")
    plan, given = make_plan(perturbed, num_blocks, None, *noisy, "published", "dense")
    for name, a, b in zip(("operators", "domain", "codomain"), clean, given, strict=True):
        shapes = [None if x is None else x.shape for x in (a, b)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the clean and perturbed {name} differ in shape: {shapes}")
    if plan.num_blocks < 2:
        raise ValueError("num_blocks must be at least 2: one block is the whole space")
    return chain(plan, clean[0], given[0], clean[1:], given[1:], key)
