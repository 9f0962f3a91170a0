"""``cluster_subspaces``."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.clustering import algebraic
from rvsd_jax.applications.clustering.flats import Flats
from rvsd_jax.applications.clustering.selection import best_model
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status
from rvsd_jax.linalg.arrays import abs2, generator, is_traced, matmul
from rvsd_jax.linalg.checks import positive_integer, require_finite
from rvsd_jax.linalg.inputs import as_inexact, as_numbers, double_precision, working_dtype
from rvsd_jax.linalg.threads import with_serial_blas
from rvsd_jax.lowrank.rank import effective_rank

_DEPENDENT = (
    "the subspaces are not independent at this degree, they intersect, or dims are wrong; try a "
    "higher degree, or polish=True"
)
CAUSES = {
    Status.RANK_DEFICIENT: _DEPENDENT,
    Status.DEGENERATE: _DEPENDENT,
    Status.WRONG_SIZES: "the subspaces found do not have these dims; try polish=True",
    Status.TOO_NOISY: (
        "no clear split into this many subspaces: they intersect or are too noisy, the number of "
        "clusters is wrong, or the points do not lie near subspaces; check=False returns a guess"
    ),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clustering(Verdict):
    """Cluster j lies near ``offsets[j]`` plus the span of ``bases[j]``."""

    labels: Array = field(repr=False)
    bases: list[Array] = field(repr=False)
    """Orthonormal columns for each subspace."""
    offsets: Array = field(repr=False)
    """The point of each subspace nearest the origin, which is 0 for a linear one."""
    status: Array
    model: Flats | None = field(default=None, repr=False)

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimension of each subspace."""
        return tuple(basis.shape[-1] for basis in self.bases)

    @entry_point
    def predict(self, points: Any) -> Array:
        """The labels of new points."""
        if np.ndim(points) != 2 or np.shape(points)[1] != self.offsets.shape[1]:
            raise ValueError(f"points must be rows of length {self.offsets.shape[1]}")
        if self.model is not None:
            return jnp.asarray(self.model.predict(_finite(points)), jnp.int32)
        apart = [as_inexact(points, "points") - offset[None] for offset in self.offsets]
        pairs = zip(apart, self.bases, strict=True)
        errors = [jnp.sum(abs2(x - matmul(matmul(x, b), b.T)), axis=1) for x, b in pairs]
        return jnp.argmin(jnp.stack(errors), axis=0).astype(jnp.int32)


def _finite(points: Any) -> np.ndarray:
    x = double_precision(points, "points")
    require_finite("the points", x)
    return x


def _subspace(
    x: np.ndarray, affine: bool | None, dim: int | None
) -> tuple[np.ndarray, np.ndarray, float]:
    """One cluster's basis and offset, and its least singular value over its largest."""
    if len(x) < 2:
        return np.zeros((x.shape[1], 0)), x.sum(axis=0), 1.0
    centre = np.zeros(x.shape[1]) if affine is False else x.mean(axis=0)
    _, values, rows = np.linalg.svd(np.linalg.qr(x - centre, mode="r"), full_matrices=False)
    values = np.maximum(values[: len(x) - (affine is not False)], 1e-13 * np.abs(x).max())
    reliable = values[: max(2, 2 * len(x) // 3)]
    dim = dim or int(effective_rank(reliable))
    basis, rest = rows[:dim].T, np.linalg.norm(values[dim:])
    offset = centre - basis @ (centre @ basis)
    # An offset within the noise is no offset.
    if affine is None and np.linalg.norm(offset) <= rest / len(x) ** 0.5 + 1e-12 * np.abs(x).max():
        return _subspace(x, False, dim)
    return basis, offset, reliable[-1] / reliable[0]


def _polished(
    points: Any,
    count: int | None,
    dims: tuple[int, ...] | None,
    affine: bool | None,
    key: Array | None,
) -> Clustering:
    x, dtype = _finite(points), working_dtype(np.asarray(points).dtype)
    if not np.ptp(x, axis=0).any():
        raise ValueError("the points are all the same, or there is only 1 sample")
    scale = np.abs(x).max()
    model, cut = best_model(x / scale, count, affine, generator(key))
    model = model._replace(origin=model.origin * scale, projection=model.projection / scale)
    labels, count = model.predict(x), len(model.centres)
    groups = [x[labels == j][:100_000] for j in range(count)]
    found = [_subspace(group, affine, None) for group in groups]
    order = np.argsort([basis.shape[1] for basis, _, _ in found], kind="stable")
    if dims is None:
        found = [found[j] for j in order]
    else:
        order = order[np.argsort(np.argsort(dims, kind="stable"))]
        found = [_subspace(groups[j], affine, dim) for j, dim in zip(order, dims, strict=True)]
    model = model._replace(
        **{x: getattr(model, x)[order] for x in ("centres", "maps", "constants")}
    )
    bases, offsets, thickness = zip(*found, strict=True)
    clear = min(map(len, groups)) > 0 and (cut <= (1 - 1 / count) / 2 or max(thickness) < 0.1)
    return Clustering(
        jax.device_put(np.argsort(order).astype(np.int32)[labels]),
        [jax.device_put(basis.astype(dtype)) for basis in bases],
        jax.device_put(np.array(offsets, dtype)),
        jax.device_put(np.int32(Status.OK if clear else Status.TOO_NOISY)),
        model,
    )


@partial(jax.jit, static_argnums=(1, 2, 3))
def _algebraic(
    points: Array, dims: tuple[int, ...], affine: bool, degree: int | None, key: Array | None
) -> Clustering:
    n = points.shape[1]
    if affine:
        centre = jnp.mean(points, axis=0)
        height = jnp.sqrt(jnp.mean(abs2(points - centre[None])) * n)
        points = jnp.column_stack([points - centre[None], jnp.full(len(points), height)])
    spans = tuple(dim + affine for dim in dims)
    degree = algebraic.least_degree(spans, n + affine) if degree is None else degree
    labels, bases, status, _ = algebraic.separate(points, spans, degree, key)
    if not affine:
        return Clustering(labels, bases, jnp.zeros((len(dims), n), points.dtype), status)
    flats = [algebraic.flatten(basis, centre, height) for basis in bases]
    return Clustering(labels, [x[0] for x in flats], jnp.stack([x[1] for x in flats]), status)


@entry_point
@maskable
def cluster_subspaces(
    points: Any,
    num_clusters: int | None = None,
    *,
    dims: Sequence[int] | None = None,
    affine: bool | None = None,
    polish: bool = True,
    degree: int | None = None,
    key: Array | None = None,
    check: bool = True,
) -> Clustering:
    """Group points that lie near a union of linear or affine subspaces.

    Args:
        points: Real, with a row for each point.
        num_clusters: If None, the length of ``dims``, or else chosen from the data.
        dims: The subspaces' dimensions, in the order wanted. If None they come from the data.
        affine: Whether the subspaces miss the origin. None allows both, or means False without
            ``polish``.
        polish: True chooses degree and ranks from the data, adds spectral candidates and refines
            by EM; it is a plain call, linear in the number of points. False is the decomposition
            alone, which needs ``dims`` and works under jit, vmap and grad.
        degree: Without ``polish``: 2 needs independent subspaces, and higher degrees allow more.
            None takes the least that the dimensions allow.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.

    >>> t = np.arange(1.0, 21.0)[:, None]
    >>> labels = cluster_subspaces(np.vstack([t * [1, 0, 1], t * [0, 1, 1]]), 2).labels
    >>> len(set(labels[:20].tolist())), len(set(labels.tolist()))
    (1, 2)
    """
    points = (as_inexact if is_traced(points) else as_numbers)(points, "points")
    shape = points.shape
    if len(shape) != 2 or 0 in shape or jnp.iscomplexobj(points):
        raise ValueError(f"points must be a real matrix with a row for each, not shape {shape}")
    dims = None if dims is None else tuple(positive_integer("dims", dim) for dim in dims)
    count = None if num_clusters is None else positive_integer("num_clusters", num_clusters)
    if dims is not None:
        if count not in (None, len(dims)) or not dims or max(dims) >= shape[1]:
            raise ValueError(
                f"dims must give each cluster a dimension below {shape[1]}, not {dims}"
            )
        count = len(dims)
    if (count or 1) > shape[0]:
        raise ValueError(f"{shape[0]} sample(s) cannot form {count} clusters")
    if degree is not None and (polish or positive_integer("degree", degree) < 2):
        raise ValueError("degree must be at least 2, and applies only with polish=False")
    if polish and not is_traced(points, key):
        result = with_serial_blas(_polished, points, count, dims, affine, key)
    elif polish or dims is None:
        raise ValueError("under jit, vmap or grad use polish=False, which needs dims")
    else:
        result = _algebraic(as_inexact(points, "points"), dims, bool(affine), degree, key)
    return checked(result, ("bases", "offsets"), CAUSES) if check else result
