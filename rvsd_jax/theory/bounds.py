"""The error of the "published" method, bounded link by link. docs/theory.md has the proofs."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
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
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, einsum, epsilon, inner, matmul, tolerance
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.stacks import tall, to_stack, wide
from rvsd_jax.theory.lemmas import (
    Link,
    eigenvector_shift,
    null_space_shift,
    smallest_gap,
    spectral_norm,
)

Spaces = tuple[Array | None, Array | None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ErrorBound:
    """The chain of bounds. Each link holds its largest value over the blocks."""

    applies: Array
    """Whether every hypothesis holds."""
    operator: Link
    """‖A − Ã‖."""
    null_space: Link
    """The distance between the adjoint algebra and its estimate."""
    projectors: Link
    """‖(P_j, Π_j) − (P̃_j, Π̃_j)‖_F."""
    subspaces: Link
    """dist(U_j, Ũ_j). The bound holds for the V_j too."""
    sigma: Array
    """The (s+1)-th smallest singular value of A."""
    eigenvalue_gap: Array
    """Of the random element, scaled to norm 1."""
    kappa: Array
    """The condition number of the block projectors, as a basis of unit vectors."""
    result: Decomposition = field(repr=False)
    """The answer of the "published" method, whose error is bounded."""

    @property
    def bound(self) -> Array:
        """No U_j or V_j is further than this from the truth. Infinite unless ``applies``."""
        return jnp.where(self.applies, self.subspaces.bound, jnp.inf)

    @property
    def links(self) -> dict[str, Link]:
        """The four links by name, in order."""
        names = "operator", "null_space", "projectors", "subspaces"
        return {name: getattr(self, name) for name in names}


def operator_link(change: Array) -> Link:
    """‖A − Ã‖ and its bound, for a change in the stack of operators."""
    scale = jnp.max(jnp.abs(change))
    gram = AdjointOperator(change / jnp.where(scale > 0, scale, 1)).gram()
    bound = jnp.hypot(spectral_norm(tall(change)), spectral_norm(wide(change)))
    return Link(scale * jnp.sqrt(lapack.eigenvalue(gram, -1)), bound)


class _Reference(NamedTuple):
    """The exact decomposition of the clean operators."""

    algebra: Array
    """An orthonormal basis, as rows."""
    coordinates: Array
    """Of each pair of projectors, as columns."""
    sigma: Array
    floor: Array
    weakest: Array
    """The smallest nonzero singular value of any projector."""
    u_basis: Array
    u_labels: Array


def _reference(stack: Array, count: int) -> _Reference:
    adjoint = AdjointOperator(stack)
    space = null_space(adjoint, count, solver="dense")
    coordinates = spaced_idempotents(space, None)
    split = eigen_split(space)
    gram = adjoint.gram()
    # Rounding in AᴴA must never make σ look larger than it is.
    rounding = 16 * epsilon(stack) * jnp.max(jnp.sum(jnp.abs(gram), axis=1))
    sigma = jnp.sqrt(jnp.maximum(lapack.eigenvalue(gram, count) - rounding, 0))
    floor = jnp.sqrt(jnp.sum(abs2(jax.vmap(adjoint)(space.d, space.e))))

    def weakest(basis: Array) -> Array:
        projectors = einsum("aj,aik->jik", coordinates, basis)
        squares = jax.vmap(lambda p: lapack.eigvalsh(cross(p, p)))(projectors)
        return jnp.sqrt(jnp.min(jnp.where(squares > 0.5, squares, jnp.inf)))

    least = jnp.minimum(weakest(space.d), weakest(space.e))
    return _Reference(space.rows, coordinates, sigma, floor, least, split.u_basis, split.u_labels)


def _projector_bound(clean: _Reference, element: Array, sine: Array) -> tuple[Array, Array, Array]:
    """The bound on each pair of projectors, δ and κ, for an element with these coordinates."""
    norms = jnp.linalg.norm(clean.coordinates, axis=0)
    dual = lapack.inverse(clean.coordinates)
    gap, inverse_norm = smallest_gap(matmul(dual, element)), spectral_norm(dual * norms[:, None])
    kappa = spectral_norm(clean.coordinates / norms[None, :]) * inverse_norm
    tangent = sine / jnp.sqrt(jnp.maximum(1 - sine**2, 0))
    shift = eigenvector_shift(kappa, 2 * tangent + sine**2, gap)
    growth = inverse_norm * len(norms) ** 0.5 * shift
    within = jnp.linalg.norm(norms) * growth / jnp.maximum(1 - growth, 0) + norms * shift
    return within + tangent * (norms + within), gap, kappa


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
    operators: Array,
    perturbed: Array,
    spaces: Spaces,
    noisy_spaces: Spaces,
    key: Array | None,
    first: Link | None = None,
) -> ErrorBound:
    """The whole chain. A caller that scales one perturbation may pass its ``first`` link."""
    operators, perturbed, spaces, noisy_spaces = lax.stop_gradient(
        (operators, perturbed, spaces, noisy_spaces)
    )
    count, problem = plan.num_blocks, prepare(plan, perturbed, *noisy_spaces)
    estimate = null_space(
        AdjointOperator(problem.stack),
        count,
        solver="dense" if plan.solver == "dense" else "iterative",
    )
    result = report(problem, read_blocks(problem, eigen_split(estimate, key=key)))

    u, u_moved = _aligned(spaces[0], problem.given[0], plan.dim_u)
    v, v_moved = _aligned(spaces[1], problem.given[1], plan.dim_v)
    scale = jnp.max(jnp.abs(operators))
    stack = restrict(to_stack(operators).astype(problem.stack.dtype) / scale, u, v)
    clean = _reference(stack, count)
    if first is None:
        first = operator_link(restrict(to_stack(perturbed), *problem.given) - stack * scale)
    norm = jnp.sqrt(inner(stack, stack))
    size = first.bound / scale + 8 * epsilon(stack) * norm
    sine = null_space_shift(size + clean.floor, clean.sigma) + 32 * tolerance(stack)

    element = random_element(estimate, key)
    element = element / jnp.linalg.norm(element)
    overlap = matmul(estimate.rows, clean.algebra.T.conj())
    moved, gap, kappa = _projector_bound(clean, matmul(element, overlap), sine)
    sizes_right = max(stack.shape[::2]) ** 0.5 * jnp.sum(moved) + count / 1000 < 0.25
    exact = clean.floor <= 32 * tolerance(stack) * norm

    found = matmul(idempotents(estimate, element)[1].T, estimate.rows)
    true = matmul(clean.coordinates.T, clean.algebra)
    apart = jnp.sqrt(jnp.sum(abs2(true[:, None] - found[None, :]), axis=2))
    basis = u.embed(clean.u_basis)
    truth = Blocks(basis, clean.u_labels, basis, clean.u_labels, count, None)
    last = 2 * jnp.max(moved) / clean.weakest + jnp.maximum(u_moved, v_moved)
    return ErrorBound(
        applies=exact & sizes_right & estimate.converged & jnp.isfinite(last),
        operator=Link(first.measured, size * scale),
        null_space=Link(spectral_norm(estimate.rows - matmul(overlap, clean.algebra)), sine),
        projectors=Link(jnp.max(jnp.min(apart, axis=1)), jnp.max(moved)),
        subspaces=Link(jnp.max(match_blocks(result, truth).distances), last),
        sigma=clean.sigma * scale,
        eigenvalue_gap=gap,
        kappa=kappa,
        result=result,
    )


@entry_point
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

    Works under jit and vmap, in O(n⁶) time and O(n⁴) memory. It has no derivative.

    Args:
        operators: The clean operators, which must have exactly ``num_blocks`` blocks.
        perturbed: The noisy ones.
        num_blocks: Static, and at least 2.
        key: Of the random element, as in ``decompose``.
        domain: Columns that span the true U, if it lies in a larger space.
        codomain: Columns that span the true V.
        perturbed_domain: The noisy U that ``decompose`` is given; ``domain`` if None.
        perturbed_codomain: The noisy V; ``codomain`` if None.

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
