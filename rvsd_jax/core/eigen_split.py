"""Stage 3: from the adjoint algebra to the blocks."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.null_space import NullSpace
from rvsd_jax.core.options import Dims, block_sizes
from rvsd_jax.core.whitening import Frame
from rvsd_jax.linalg.arrays import as_key, einsum, matmul, probe
from rvsd_jax.linalg.factors import orthonormalize, simple_eigenvectors
from rvsd_jax.linalg.invariant import dominant_projector
from rvsd_jax.linalg.shapes import Sizes, size_labels

_SQUARINGS = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """Bases of U and V whose columns are grouped by block and orthonormal within each."""

    u_basis: Array = field(repr=False)
    u_labels: Array
    v_basis: Array = field(repr=False)
    v_labels: Array
    defect: Array
    """How far the estimated projectors are from being projectors; 0 on exact data."""
    sizes_match: Array
    """Whether the sizes found are those asked for."""


def standard_normal(key: Array | None, shape: tuple[int, ...], like: Array) -> Array:
    """Gaussian entries, complex if ``like`` is, and the same in single and double precision."""
    dtype = jnp.complex64 if jnp.iscomplexobj(like) else jnp.float32
    return jax.random.normal(as_key(key), shape, dtype).astype(like.dtype)


def random_element(space: NullSpace, key: Array | None) -> Array:
    """Coordinates of a Gaussian element. It depends on the space, not on the space's basis."""
    basis = space.rows
    return matmul(basis.conj(), standard_normal(key, basis.shape[1:], basis))


def multiplication_map(space: NullSpace, element: Array) -> Array:
    """The s×s matrix of X ↦ Proj(P X), where P has coordinates ``element``."""

    def part(basis: Array) -> Array:
        products = einsum("ij,bjk->bik", einsum("a,aij->ij", element, basis), basis)
        return einsum("aik,bik->ab", basis.conj(), products)

    return part(space.d) + part(space.e)


def idempotents(space: NullSpace, element: Array) -> tuple[Array, Array]:
    """The map's eigenvalues, and its eigenvectors scaled to sum to the identity."""
    values, vectors, dual = simple_eigenvectors(multiplication_map(space, element))
    identity = (_trace(space.d) + _trace(space.e)).conj()
    return values, vectors * matmul(dual, identity)[None, :]


def spaced_idempotents(space: NullSpace, key: Array | None) -> Array:
    """The idempotents again, from an element whose eigenvalues are evenly spaced."""
    values, coordinates = idempotents(space, random_element(space, key))
    return idempotents(space, matmul(coordinates, rank_of(values.real).astype(values.dtype)))[1]


@entry_point
@maskable
def eigen_split(
    space: NullSpace,
    *,
    dims: Dims | None = None,
    key: Array | None = None,
    evenness: Array | float = 0.0,
) -> Split:
    """Split U and V along the eigenvectors of a random element of the adjoint algebra.

    This is the published step: one element, then the top singular vectors of each estimated
    projector. A whitened space gets the "spectral" variant: a second element with evenly spaced
    eigenvalues, then each projector's invariant subspace.

    Blocks come in the order of ``dims``, or else from small to large. Heavy noise scatters the
    traces that give their sizes; an ``evenness`` from 0 to 1 pulls them toward their mean.
    """
    sizes = None if dims is None else block_sizes(dims)
    if sizes is not None:
        asked = (len(sizes), *map(len, size_labels(sizes)))
        held = (*space.d.shape[:2], space.e.shape[1])
        if asked != held:
            raise ValueError(f"dims give (blocks, dim U, dim V) = {asked}; the space has {held}")
    return _split(space, sizes, key, evenness)


@partial(jax.jit, static_argnums=1)
def _split(space: NullSpace, sizes: Sizes | None, key: Array | None, evenness: Array) -> Split:
    if space.frame is None:
        _, coordinates = idempotents(space, random_element(space, key))
    else:
        coordinates = spaced_idempotents(space, key)
    on_u, on_v = (einsum("aj,aik->jik", coordinates, basis) for basis in (space.d, space.e))

    ranks_u, ranks_v = _ranks(on_u, evenness), _ranks(on_v, evenness)
    diagonals = jnp.diagonal(on_u, axis1=1, axis2=2).real
    slots, u_labels, v_labels, sizes_match = arrange(
        ranks_u, ranks_v, diagonals, on_v.shape[1], sizes
    )
    if space.frame is None:
        exact_u, exact_v = (
            jax.vmap(dominant_projector)(p, r) for p, r in ((on_u, ranks_u), (on_v, ranks_v))
        )
    else:
        exact_u, exact_v = _purify(on_u), _purify(on_v)
    u_basis, v_basis = lift(
        space.frame, _ranges(exact_u, slots, u_labels), _ranges(exact_v, slots, v_labels)
    )
    return Split(
        orthonormalize(u_basis, u_labels).basis,
        u_labels,
        orthonormalize(v_basis, v_labels).basis,
        v_labels,
        lax.stop_gradient(jnp.maximum(_defect(on_u, ranks_u), _defect(on_v, ranks_v))),
        sizes_match,
    )


def lift(frame: Frame | None, u: Array, v: Array) -> tuple[Array, Array]:
    """Carry columns from whitened coordinates to the given ones."""
    return (u, v) if frame is None else (matmul(frame.u, u), matmul(frame.v, v))


def rank_of(*keys: Array) -> Array:
    """Each entry's place when sorted by the first key, then the next, and so on."""
    index = jnp.arange(len(keys[0]))
    before = index[None, :] < index[:, None]
    for key in reversed(keys):
        before = (key[None, :] < key[:, None]) | ((key[None, :] == key[:, None]) & before)
    return jnp.sum(before, axis=1, dtype=jnp.int32)


def arrange(
    ranks_u: Array, ranks_v: Array, diagonals: Array, dim_v: int, sizes: Sizes | None
) -> tuple[Array, Array, Array, Array]:
    """Number the blocks: each one's number, the column labels, and whether ``sizes`` fit.

    Blocks of equal size are ordered by where the ``diagonals`` of their projectors lie, so the
    order does not depend on the key, and input that is already block diagonal keeps its own.
    """
    dim_u = diagonals.shape[1]
    position = matmul(diagonals, jnp.arange(dim_u, dtype=diagonals.dtype) ** 1.1)
    slots = rank_of(ranks_u, ranks_v, jnp.nan_to_num(position))
    if sizes is not None:
        slots = jnp.asarray(sorted(range(len(sizes)), key=sizes.__getitem__), jnp.int32)[slots]
        u_labels, v_labels = map(jnp.asarray, size_labels(sizes))
        asked = jnp.asarray(sizes, jnp.int32)[slots]
        return slots, u_labels, v_labels, jnp.all(asked == jnp.stack([ranks_u, ranks_v], axis=1))

    def labels(ranks: Array, dim: int) -> Array:
        ends = jnp.sum(jnp.where(slots[None, :] <= slots[:, None], ranks[None, :], 0), axis=1)
        return jnp.sum(ends[None, :] <= jnp.arange(dim)[:, None], axis=1, dtype=jnp.int32)

    return slots, labels(ranks_u, dim_u), labels(ranks_v, dim_v), jnp.asarray(True)


def _trace(matrices: Array) -> Array:
    return jnp.sum(jnp.diagonal(matrices, axis1=1, axis2=2), axis=1)


def _ranks(projectors: Array, evenness: Array) -> Array:
    """The traces, rounded so that each is at least 1 and they add up to the dimension."""
    count, dim, _ = projectors.shape
    spare = jnp.maximum(jnp.nan_to_num(_trace(projectors).real) - 1, 0) + 1e-3
    spare = spare + evenness * (jnp.mean(spare) - spare)
    ends = jnp.round(jnp.cumsum(spare) * (dim - count) / jnp.sum(spare)).astype(jnp.int32)
    return jnp.diff(ends, prepend=0) + 1


def _defect(projectors: Array, ranks: Array) -> Array:
    """The largest error in trace P or trace P², neither of which depends on the basis."""
    squares = jnp.sum(projectors * jnp.swapaxes(projectors, 1, 2), axis=(1, 2))
    errors = jnp.maximum(jnp.abs(_trace(projectors) - ranks), jnp.abs(squares - ranks) / 2)
    return jnp.where(jnp.any(jnp.isnan(errors)), jnp.inf, jnp.max(errors))


def _purify(projectors: Array) -> Array:
    """A power of P keeps its invariant subspaces and crushes the eigenvalues near 0."""
    for _ in range(_SQUARINGS):
        projectors = matmul(projectors, projectors)
    return projectors


def _ranges(projectors: Array, slots: Array, labels: Array) -> Array:
    """Columns that span each projector's range, and that move smoothly with it."""
    sketches = matmul(projectors, probe(projectors.shape[1:], projectors.dtype, stream=1))
    return jnp.sum(jnp.where(slots[:, None, None] == labels[None, None, :], sketches, 0), axis=0)
