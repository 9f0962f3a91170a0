"""Large problems, first half: rough blocks from one element of the adjoint algebra.

Filtering one matrix costs O(m n³) time and O(m n²) memory whatever the number of blocks. Its
eigenvalues gather in one cluster for each block.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.core.coupling import QuickCoupling
from rvsd_jax.core.eigen_split import standard_normal
from rvsd_jax.core.normal_form import ReducedForm
from rvsd_jax.core.whitening import sum_outer, times, whiten_v
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, eye_like, inner, matmul, select, single_precision
from rvsd_jax.linalg.factors import eigenbasis
from rvsd_jax.linalg.krylov import Filtered, filter_null

_MAX_PASSES = 7
_ROUGH_PASSES = 3  # Later passes are for tiny gaps, which need the working precision.
_CLEAR = 0.3


class Clusters(NamedTuple):
    """Eigenvectors sorted by cluster. ``blur`` is a cluster's width over the narrowest gap."""

    vectors: Array
    labels: Array
    blur: Array


def _cluster(element: Array, count: int, error: Array) -> tuple[Clusters, Array]:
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
    blur = jnp.nan_to_num(width / widest[-1], nan=1e30, posinf=1e30)
    return Clusters(vectors, labels, blur.astype(error.dtype)), spread


def rough_clusters(form: ReducedForm, count: int, key: Array | None) -> Clusters:
    """Filter a random matrix toward the algebra; space its clusters evenly and repeat if needed."""
    coupling = form.coupling
    identity = form.identity().reshape(coupling.u_map.shape)
    size = len(identity)

    def run(state: tuple[Array, Clusters, Array]) -> tuple[Array, Clusters, Array]:
        start, best, number = state
        rough = number < _ROUGH_PASSES
        # Each pass is more patient, in case slow progress means a narrow gap rather than noise.
        patience = 2.0 ** number.astype(best.blur.dtype)
        enough = jnp.where(rough, 1e-11, 1e-24 if start.dtype != single_precision(start) else 1e-12)

        def proceed(x: Filtered) -> Array:
            improving = x.energy < x.previous * (1 - 0.2 / patience**2)
            return improving & (x.quotient > enough) & (x.steps < 40 * patience)

        start = start - identity * (jnp.vdot(identity, start) / inner(identity, identity))
        element, filtered = filter_null(QuickCoupling(coupling, rough).schur, start, proceed)
        element = matmul(coupling.u_map, element) / jnp.sqrt(filtered.norm)
        error = jnp.sqrt(jnp.abs(filtered.quotient))
        clusters, spread = _cluster(element, count, error)
        best = select(clusters.blur <= best.blur, clusters, best)
        vectors = clusters.vectors
        respaced = matmul(vectors * spread.astype(vectors.dtype)[None, :], lapack.inverse(vectors))
        return matmul(identity, respaced), best, number + 1

    def unfinished(state: tuple[Array, Clusters, Array]) -> Array:
        _, best, number = state
        return (best.blur > _CLEAR) & (number < _MAX_PASSES)

    nothing = Clusters(
        eye_like(identity), jnp.zeros(size, jnp.int32), jnp.full((), jnp.inf, identity.real.dtype)
    )
    if count == 1:
        return nothing._replace(blur=jnp.zeros_like(nothing.blur))
    start = standard_normal(key, (size, size), identity)
    return lax.while_loop(unfinished, run, (start, nothing, jnp.int32(0)))[1]


def image_clusters(stack: Array, basis: Array, labels: Array, count: int) -> tuple[Array, Array]:
    """Rows that pick out each V_j, and their labels, given the U_j.

    With S_j = Σ_i B_i U_j (B_i U_j)ᴴ, whose range is V_j, the Hermitian pencil (Σ j S_j, Σ S_j)
    has the eigenvalue j exactly dim V_j times.
    """
    single = single_precision(stack)
    images, v_map = whiten_v(times(stack.astype(single), basis.astype(single)))
    values, vectors = lapack.eigh(
        sum_outer(images * labels.astype(images.dtype)[None, None, :], images)
    )
    found = jnp.clip(jnp.round(jnp.nan_to_num(values)), 0, count - 1).astype(jnp.int32)
    return cross(vectors, v_map).astype(stack.dtype), found
