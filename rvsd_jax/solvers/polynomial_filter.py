"""Rough blocks from one element of the adjoint algebra, which a polynomial filter finds.

Filtering one matrix costs O(m n³) time and O(m n²) memory whatever the number of blocks. Its
eigenvalues gather in one cluster for each block.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    cross,
    inner,
    matmul,
    select,
    single_precision,
    standard_normal,
)
from rvsd_jax.linalg.factors import eigenbasis
from rvsd_jax.linalg.krylov import Filtered, filter_null
from rvsd_jax.linalg.shapes import Flag, Integer, Labels, OnU, OnV, Scalar, Stack, Vector
from rvsd_jax.linalg.stacks import dimensions, identities, scale_columns, sum_outer, times, whiten_v
from rvsd_jax.solvers.mixed_precision import escalate
from rvsd_jax.solvers.normal_form import ReducedForm

_MAX_PASSES = 7
_ROUGH_PASSES = 3  # Later passes are for tiny gaps, which need the working precision.
_SEPARATED = 0.3  # The relative width at which clusters count as separated.


class Clusters(NamedTuple):
    """Eigenvectors sorted by cluster."""

    vectors: OnU
    labels: Labels
    width: Scalar
    """That of the widest cluster of eigenvalues, over the narrowest gap between two."""

    @property
    def separated(self) -> Flag:
        return self.width <= _SEPARATED


def _cluster(element: OnU, count: int, error: Scalar) -> tuple[Clusters, Array]:
    """Cut the spectrum at its widest gaps; also return well-spread values for the next pass."""
    values, vectors = eigenbasis(element)
    order = jnp.argsort(values.real)
    values, vectors = values[order], vectors[:, order]
    gaps = jnp.diff(values.real)
    widest, cuts = lax.top_k(gaps, count - 1)
    labels = jnp.sum(cuts[None, :] < jnp.arange(len(values))[:, None], axis=1, dtype=jnp.int32)
    width = jnp.max(
        jnp.where(labels[:, None] == labels[None, :], jnp.abs(values[:, None] - values[None, :]), 0)
    )
    # A cluster of one has no width to show its error.
    width = jnp.maximum(width, error * jnp.std(values.real))
    spread = jnp.cumsum(jnp.pad(jnp.minimum(gaps / widest[-1], 1), (1, 0)))
    relative = jnp.nan_to_num(width / widest[-1], nan=1e30, posinf=1e30)
    return Clusters(vectors, labels, relative.astype(error.dtype)), spread


class _Pass(NamedTuple):
    """The latest eigenvectors and the values to give them next, and the clearest clusters yet."""

    vectors: OnU
    spread: Vector
    best: Clusters
    number: Integer

    def astype(self, dtype: Any) -> _Pass:
        real, best = jnp.finfo(dtype).dtype, self.best
        best = Clusters(best.vectors.astype(dtype), best.labels, best.width.astype(real))
        return _Pass(self.vectors.astype(dtype), self.spread.astype(real), best, self.number)


def _passes(stack: Stack, count: int, key: Array | None, limit: int, state: _Pass) -> _Pass:
    """Filter in the stack's precision, until the clusters are clear or ``limit`` is reached."""
    form = ReducedForm.of(stack, orthonormal=True)
    coupling = form.coupling
    identity = form.unit
    enough = 1e-11 if stack.dtype == single_precision(stack) else 1e-24

    def run(state: _Pass) -> _Pass:
        # Slow progress may mean a narrow gap and not noise, so each pass filters for longer.
        patience = 2.0 ** state.number.astype(state.spread.dtype)

        def proceed(x: Filtered) -> Array:
            improving = x.energy < x.previous * (1 - 0.2 / patience**2)
            return improving & (x.quotient > enough) & (x.steps < 40 * patience)

        def respaced() -> Array:
            scaled = state.vectors * state.spread.astype(stack.dtype)[None, :]
            return matmul(identity, matmul(scaled, lapack.inverse(state.vectors)))

        start = lax.cond(
            state.number == 0, lambda: standard_normal(key, identity.shape, identity), respaced
        )
        start = start - identity * (jnp.vdot(identity, start) / inner(identity, identity))
        element, filtered = filter_null(coupling.schur, start, proceed)
        element = matmul(coupling.u_map, element) / jnp.sqrt(filtered.norm)
        clusters, spread = _cluster(element, count, jnp.sqrt(jnp.abs(filtered.quotient)))
        best = select(clusters.width <= state.best.width, clusters, state.best)
        return _Pass(clusters.vectors, spread, best, state.number + 1)

    return lax.while_loop(lambda x: (x.best.width > _SEPARATED) & (x.number < limit), run, state)


def rough_clusters(stack: Stack, count: int, may_escalate: bool, key: Array | None) -> Clusters:
    """Filter a random matrix toward the algebra; space its clusters evenly and repeat if needed."""
    size, single = dimensions(stack).u, single_precision(stack)
    nothing = Clusters(identities(stack)[0], jnp.zeros(size, jnp.int32), jnp.asarray(jnp.inf))
    if count == 1:
        return nothing._replace(width=jnp.zeros(()))
    state = _Pass(nothing.vectors, jnp.zeros(size), nothing, jnp.int32(0)).astype(single)
    if stack.dtype == single:
        return _passes(stack, count, key, _MAX_PASSES, state).best
    state = _passes(stack.astype(single), count, key, _ROUGH_PASSES, state).astype(stack.dtype)
    finish = partial(_passes, stack, count, key, _MAX_PASSES)
    return (escalate(state, state.best.separated, finish) if may_escalate else state).best


def image_clusters(stack: Stack, basis: OnU, labels: Labels, count: int) -> tuple[OnV, Labels]:
    """Rows that pick out each V_j, and their labels, given the U_j.

    With S_j = Σ_i B_i U_j (B_i U_j)ᴴ, whose range is V_j, the Hermitian pencil (Σ j S_j, Σ S_j)
    has the eigenvalue j exactly dim V_j times.
    """
    single = single_precision(stack)
    images, v_map = whiten_v(times(stack.astype(single), basis.astype(single)))
    values, vectors = lapack.eigh(sum_outer(scale_columns(images, labels), images))
    found = jnp.clip(jnp.round(jnp.nan_to_num(values)), 0, count - 1).astype(jnp.int32)
    return cross(vectors, v_map).astype(stack.dtype), found
