"""``cluster_subspaces``."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.clustering import algebraic
from rvsd_jax.applications.clustering.flats import Flats
from rvsd_jax.applications.clustering.partition import partition
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status
from rvsd_jax.linalg.arrays import abs2, generator, is_traced, matmul
from rvsd_jax.linalg.checks import positive_integer, require_finite
from rvsd_jax.linalg.inputs import as_inexact, as_numbers, double_precision, working_dtype

_MOST_CLUSTERS = 200  # Candidates come from 3,000 points at most, which is 15 for each of these.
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


def _polished(
    points: Any,
    count: int | None,
    dims: tuple[int, ...] | None,
    affine: bool | None,
    key: Array | None,
) -> Clustering:
    x, dtype = _finite(points), working_dtype(points.dtype)
    if not np.ptp(x, axis=0).any():
        raise ValueError("the points are all the same, or there is only 1 sample")
    scale = np.abs(x).max()
    x = x / scale
    model, labels, found, clear = partition(x, count, dims, affine, generator(key))
    return Clustering(
        jax.device_put(labels.astype(np.int32)),
        [jax.device_put(subspace.basis.astype(dtype)) for subspace in found],
        jax.device_put(np.array([scale * subspace.offset for subspace in found], dtype)),
        jax.device_put(np.int32(Status.OK if clear else Status.TOO_NOISY)),
        model._replace(origin=model.origin * scale, projection=model.projection / scale),
    )


@partial(jax.jit, static_argnums=(1, 2, 3))
def _algebraic(
    points: Array, dims: tuple[int, ...], affine: bool, degree: int | None, key: Array | None
) -> Clustering:
    n = points.shape[1]
    if affine:
        centre = jnp.mean(points, axis=0)
        largest = jax.lax.stop_gradient(jnp.max(jnp.abs(points - centre[None])))
        height = largest * jnp.sqrt(jnp.mean(abs2((points - centre[None]) / largest)) * n)
        points = jnp.column_stack([points - centre[None], jnp.full(len(points), height)])
    spans = tuple(dim + affine for dim in dims)
    degree = algebraic.least_degree(spans, n + affine) if degree is None else degree
    labels, bases, status, _ = algebraic.separate(points, spans, degree, key)
    if not affine:
        return Clustering(labels, bases, jnp.zeros((len(dims), n), points.dtype), status)
    flats = [algebraic.flatten(basis, centre, height) for basis in bases]
    return Clustering(labels, [x[0] for x in flats], jnp.stack([x[1] for x in flats]), status)


def _unpolished(
    points: Any, dims: tuple[int, ...], affine: bool, degree: int | None, key: Array | None
) -> Clustering:
    """Points on the host lose their offset there, before JAX's dtype can round them."""
    if not affine or is_traced(points) or np.can_cast(points.dtype, working_dtype(points.dtype)):
        return _algebraic(as_inexact(points, "points"), dims, affine, degree, key)
    x = double_precision(points, "points")
    origin = np.nan_to_num(x[0], posinf=0, neginf=0)
    found = _algebraic(as_inexact(x - origin, "points"), dims, affine, degree, key)
    shift = as_inexact(origin, "points")
    shifts = [shift - matmul(basis, matmul(shift, basis)) for basis in found.bases]
    return replace(found, offsets=found.offsets + jnp.stack(shifts))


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
        num_clusters: At most 200. If None, the length of ``dims``, or else chosen from the data.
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

    Returns:
        A :class:`Clustering`. For points of shape (N, n), ``labels`` has shape (N,), ``bases[j]``
        has (n, dims[j]) and ``offsets`` has (num_clusters, n).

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
    if (count or 1) > _MOST_CLUSTERS:
        raise ValueError(f"there can be at most {_MOST_CLUSTERS} clusters, not {count}")
    if degree is not None and (polish or positive_integer("degree", degree) < 2):
        raise ValueError("degree must be at least 2, and applies only with polish=False")
    if polish and not is_traced(points, key):
        result = _polished(points, count, dims, affine, key)
    elif polish or dims is None:
        raise ValueError("under jit, vmap or grad use polish=False, which needs dims")
    else:
        result = _unpolished(points, dims, bool(affine), degree, key)
    return checked(result, ("bases", "offsets"), CAUSES) if check else result
