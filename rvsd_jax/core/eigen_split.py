"""Stage 3: from the adjoint algebra to the blocks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Inexact, Int

from rvsd_jax.backend.compiling import quick_jit
from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, in_order
from rvsd_jax.core.margins import MARGINS, HasMargins, Margins
from rvsd_jax.core.null_space import FactoredNullSpace, NullSpace, orthonormal_pairs
from rvsd_jax.core.options import Dims, check_sizes
from rvsd_jax.linalg.arrays import einsum, matmul, probe, standard_normal
from rvsd_jax.linalg.factors import orient, orthonormalize, simple_eigenvectors
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.invariant import dominant_projector
from rvsd_jax.linalg.labels import arrange, rank_of
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Flag, Labels, Matrix, Scalar, Sizes

Element = Inexact[Array, " s"]
"""The coordinates of an element of the algebra in an orthonormal basis."""
Projectors = Inexact[Array, "s n n"]

_SQUARINGS = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split(Blocks, HasMargins):
    """Bases of U and V, with the fields of :class:`Blocks`, before any fit or verdict.

    Attributes:
        defect: How far the estimated projectors are from being projectors; 0 on exact data.
        sizes_match: Whether the sizes found are those asked for.
        margins: The :class:`Margins` of the null space, or None.
    """

    defect: Scalar
    sizes_match: Flag
    margins: Margins | None


@entry_point
@maskable
def eigen_split(
    space: NullSpace | FactoredNullSpace,
    *,
    dims: Dims | None = None,
    spaced: bool = False,
    evenness: Scalar | float = 0.0,
    key: Array | None = None,
) -> Split:
    """Split U and V along the eigenvectors of a random element of the adjoint algebra.

    The eigenvectors of multiplication by that element are the block projectors. The published
    step takes the top singular vectors of each.

    Args:
        space: From :func:`null_space`, or your own :class:`NullSpace`. A factored one holds its
            eigenvectors already, so only ``dims`` applies to it.
        dims: Static block sizes; the blocks come in this order. If None, the sizes are the traces
            of the projectors, and the blocks come from small to large.
        spaced: Whether to repeat with a second element whose eigenvalues are evenly spaced, and
            to take each projector's dominant invariant subspace. No key is then unlucky.
        evenness: From 0 to 1. It pulls the traces, which heavy noise scatters, to their mean.
        key: For the random element. None stands for one fixed key.

    Returns:
        A :class:`Split` in the coordinates of the operators before any whitening, with
        ``u_basis`` of shape (dim U, dim U) and ``v_basis`` of shape (dim V, dim V).

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> eigen_split(rv.null_space(rv.adjoint_operator(truth.operators), 2)).u_labels.tolist()
    [0, 0, 1, 1, 1]
    """
    if isinstance(space, FactoredNullSpace):
        blocks = space.eigenvectors
        held = blocks.num_blocks, len(blocks.u_labels), len(blocks.v_labels)
        return _unfold(space, check_sizes(dims, held))
    d, e = as_inexact(space.d, "d"), as_inexact(space.e, "e")
    square = all(x.ndim == 3 and x.size and x.shape[1] == x.shape[2] for x in (d, e))
    if not square or len(d) != len(e) or len(d) > min(d.shape[1], e.shape[1]):
        raise ValueError(
            "a null space needs d of shape (s, dim U, dim U) and e of shape (s, dim V, dim V), "
            f"with s at most either dimension, not {d.shape} and {e.shape}"
        )
    sizes = check_sizes(dims, (*d.shape[:2], e.shape[1]))
    return _split(replace(space, d=d, e=e), sizes, bool(spaced), evenness, key)


@partial(quick_jit, static_argnums=(1, 2))
def _split(
    space: NullSpace, sizes: Sizes | None, spaced: bool, evenness: Scalar | float, key: Array | None
) -> Split:
    if space.margins is None:  # A caller's own basis need not be orthonormal.
        space = NullSpace(*orthonormal_pairs(space), None, space.frame)
    if spaced:
        coordinates = spaced_idempotents(space, key)
    else:
        _, coordinates = idempotents(space, random_element(space, key))
    on_u, on_v = (einsum("aj,aik->jik", coordinates, basis) for basis in (space.d, space.e))

    sharpen = _sharpen if spaced and len(on_u[0]) > DENSE_UP_TO else lambda x: x
    ranks_u, ranks_v = _ranks(sharpen(on_u), evenness), _ranks(sharpen(on_v), evenness)
    diagonals, totals = jnp.diagonal(on_u, axis1=1, axis2=2).real, (len(on_u[0]), len(on_v[0]))
    slots, u_labels, v_labels, sizes_match = arrange(ranks_u, ranks_v, diagonals, totals, sizes)

    def basis(projectors: Projectors, ranks: Array, labels: Labels, side: int) -> Matrix:
        exact = _purify(projectors) if spaced else jax.vmap(dominant_projector)(projectors, ranks)
        columns = _ranges(exact, slots, labels)
        columns = columns if space.frame is None else matmul(space.frame[side], columns)
        return orthonormalize(columns, labels).basis

    u_basis, v_basis = basis(on_u, ranks_u, u_labels, 0), basis(on_v, ranks_v, v_labels, 1)
    defect = jnp.maximum(_defect(on_u, ranks_u), _defect(on_v, ranks_v))
    defect = no_derivative(MARGINS, defect, (space.d, space.e))
    return Split(
        u_basis, u_labels, v_basis, v_labels, len(on_u), sizes, defect, sizes_match, space.margins
    )


@partial(quick_jit, static_argnums=1)
def _unfold(space: FactoredNullSpace, sizes: Sizes | None) -> Split:
    """The split of a factored space: its eigenvectors in order, with the whitening undone."""
    blocks, sizes_match = space.eigenvectors, jnp.asarray(True)
    defect = jnp.any(blocks.sizes == 0).astype(space.margins.floor.dtype)
    if sizes is not None:
        blocks, _, _, sizes_match = in_order(blocks, sizes)
    u_basis = orient(matmul(space.frame.u, blocks.u_basis), blocks.u_labels)
    v_basis = orient(matmul(space.frame.v, blocks.v_basis), blocks.v_labels)
    fields = u_basis, blocks.u_labels, v_basis, blocks.v_labels, blocks.num_blocks, sizes
    return Split(*fields, defect, sizes_match, space.margins)


def as_split(blocks: Blocks, dtype: Any) -> Split:
    """Any blocks as a split of this dtype, with sorted labels and orthonormal blocks."""
    real, fields = jnp.finfo(dtype).dtype, []
    for basis, labels in ((blocks.u_basis, blocks.u_labels), (blocks.v_basis, blocks.v_labels)):
        order = jnp.argsort(labels)
        labels = labels[order].astype(jnp.int32)
        fields += [orthonormalize(basis[:, order].astype(dtype), labels).basis, labels]
    u_basis, u_labels, v_basis, v_labels = fields
    known: Any = jnp.zeros((), real), jnp.asarray(True), None
    if isinstance(blocks, Split):
        known = blocks.defect, blocks.sizes_match, blocks.margins
    known = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(real), known)
    return Split(u_basis, u_labels, v_basis, v_labels, blocks.num_blocks, blocks.dims, *known)


def random_element(space: NullSpace, key: Array | None) -> Element:
    """A Gaussian element. It depends on the space, not on the space's basis."""
    basis = space.rows
    return matmul(basis.conj(), standard_normal(key, basis.shape[1:], basis))


def multiplication_map(space: NullSpace, element: Element) -> Inexact[Array, "s s"]:
    """The matrix of X ↦ Proj(P X), where P is the element."""

    def part(basis: Array) -> Array:
        products = einsum("ij,bjk->bik", einsum("a,aij->ij", element, basis), basis)
        return einsum("aik,bik->ab", basis.conj(), products)

    return part(space.d) + part(space.e)


def idempotents(space: NullSpace, element: Element) -> tuple[Array, Inexact[Array, "s s"]]:
    """The map's eigenvalues, and its eigenvectors scaled to sum to the identity."""
    values, vectors, dual = simple_eigenvectors(multiplication_map(space, element))
    identity = (_trace(space.d) + _trace(space.e)).conj()
    return values, vectors * matmul(dual, identity)[None, :]


def spaced_idempotents(space: NullSpace, key: Array | None) -> Inexact[Array, "s s"]:
    """The idempotents again, from an element whose eigenvalues are evenly spaced."""
    values, coordinates = idempotents(space, random_element(space, key))
    return idempotents(space, matmul(coordinates, rank_of(values.real).astype(values.dtype)))[1]


def _trace(matrices: Projectors) -> Inexact[Array, " s"]:
    return jnp.sum(jnp.diagonal(matrices, axis1=1, axis2=2), axis=1)


def _ranks(projectors: Projectors, evenness: Scalar | float) -> Int[Array, " s"]:
    """The traces, rounded so that each is at least 1 and they add up to the dimension."""
    count, dim, _ = projectors.shape
    spare = jnp.maximum(jnp.nan_to_num(_trace(projectors).real) - 1, 0) + 1e-3
    spare = spare + evenness * (jnp.mean(spare) - spare)
    ends = jnp.round(jnp.cumsum(spare) * (dim - count) / jnp.sum(spare)).astype(jnp.int32)
    return jnp.diff(ends, prepend=0) + 1


def _defect(projectors: Projectors, ranks: Int[Array, " s"]) -> Scalar:
    """The largest error in trace P or trace P², neither of which depends on the basis."""
    squares = jnp.sum(projectors * jnp.swapaxes(projectors, 1, 2), axis=(1, 2))
    errors = jnp.maximum(jnp.abs(_trace(projectors) - ranks), jnp.abs(squares - ranks) / 2)
    return jnp.where(jnp.any(jnp.isnan(errors)), jnp.inf, jnp.max(errors))


def _sharpen(projectors: Projectors) -> Projectors:
    """McWeeny's iteration, which takes each eigenvalue toward the nearer of 0 and 1.

    The errors of many eigenvalues add up in a trace, until it no longer rounds to the rank.
    """
    for _ in range(_SQUARINGS):
        squares = matmul(projectors, projectors)
        projectors = 3 * squares - 2 * matmul(squares, projectors)
    return projectors


def _purify(projectors: Projectors) -> Projectors:
    """A power of P keeps its invariant subspaces, and takes the eigenvalues near 0 closer to 0."""
    for _ in range(_SQUARINGS):
        projectors = matmul(projectors, projectors)
    return projectors


def _ranges(projectors: Projectors, slots: Int[Array, " s"], labels: Labels) -> Matrix:
    """Columns that span each projector's range, and that move smoothly with it."""
    sketches = matmul(projectors, probe(projectors.shape[1:], projectors.dtype, stream=1))
    return jnp.sum(jnp.where(slots[:, None, None] == labels[None, None, :], sketches, 0), axis=0)
