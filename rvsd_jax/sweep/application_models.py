"""The models of clustering, tensors and mixtures: planted data, and the error of their answer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.applications.clustering.algebraic import least_degree
from rvsd_jax.applications.clustering.cluster import cluster_subspaces
from rvsd_jax.applications.clustering.operators import monomials
from rvsd_jax.applications.clustering.planted import planted_subspaces, symmetric_power
from rvsd_jax.applications.mixtures.mixture import gaussian_mixture
from rvsd_jax.applications.mixtures.planted import PlantedMixture, planted_mixture
from rvsd_jax.applications.starts import Start
from rvsd_jax.applications.tensors.cp import cp
from rvsd_jax.applications.tensors.planted import planted_tensor
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import rounding_level
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.sweep.measure import Application, Columns, gap_column, worst_distance
from rvsd_jax.sweep.ranges import repeated_sizes


def _least_total(costs: Array) -> Array:
    """The entries of the cheapest pairing of rows with columns."""
    from optax.assignment import hungarian_algorithm  # Importing optax takes half a second.

    return costs[hungarian_algorithm(jnp.nan_to_num(costs, nan=1))]


def clustering(
    key: Array,
    dims: str = "2,2,2",
    s: int = 0,
    n: int = 6,
    points: int = 50,
    degree: int = 2,
    smoothing: float = 10.0,
    noise: float = 0.0,
    polish: bool = False,
    dtype: str = "float64",
) -> Application:
    """Subspaces of R^n that are ``smoothing`` apart, with this many points on each."""
    sizes = tuple(u for u, _ in repeated_sizes(dims, s))
    truth = planted_subspaces(key, sizes, n, points, smoothing=smoothing, noise=noise, dtype=dtype)
    if polish and degree != least_degree(sizes, n):
        raise ValueError(f"polish takes the least degree, which is {least_degree(sizes, n)}")

    def solve(method: Any, key: Array) -> Columns:
        options: Any = {"degree": None if polish else degree, "polish": polish, "check": False}
        found = cluster_subspaces(truth.points, dims=sizes, method=method, key=key, **options)
        members = jax.nn.one_hot(found.labels, len(sizes), dtype=dtype)
        shares = members.reshape(len(sizes), points, -1).mean(axis=1)
        assert found.decomposition is not None
        return gap_column(method, found.decomposition) | {
            "error": worst_distance(found.bases, truth.bases),
            "misclassified": jnp.mean(_least_total(1 - shares)),
            "ok": found.ok,
        }

    return Application(solve, lambda: truth.instance(degree), ("domain", "codomain"))


def independence(
    key: Array,
    dims: str = "2",
    s: int = 3,
    n: int = 6,
    degree: int = 2,
    smoothing: float = 10.0,
    dtype: str = "float64",
) -> Columns:
    """Whether clustering's V_j form a direct sum. If they do, so do the U_j."""
    sizes = tuple(u for u, _ in repeated_sizes(dims, s))
    if degree < 2:
        raise ValueError("degree must be at least 2")
    rows = monomials(n, degree - 1)
    require_memory(4 * (n + len(sizes)) * rows**2, dtype, f"degree {degree} in R^{n}")
    bases = planted_subspaces(key, sizes, n, 1, smoothing=smoothing, dtype=dtype).bases
    spaces = jnp.hstack([orthonormal(symmetric_power(basis, degree - 1)) for basis in bases])
    # Rows of zeros give a wide matrix a singular value for each of its columns.
    least = lapack.svd(jnp.pad(spaces, ((0, max(0, spaces.shape[1] - rows)), (0, 0))))[1][-1]
    return {"least_singular_value": least, "independent": least > rounding_level(spaces)}


def _tensor(key: Array, n: int, order: int, rank: int, polish: bool, **options: Any) -> Application:
    require_memory(8 * float(n) ** min(order, 64), float, "this tensor")
    truth = planted_tensor(key, (n,) * order, rank, **options)

    def solve(method: Any, key: Array) -> Columns:
        found = cp(truth.tensor, rank, method=method, polish=polish, key=key, check=False)
        return {
            "error": worst_distance(list(found.factors[0].T), list(truth.factors[0].T)),
            "tensor_residual": found.residual,
            "from_decomposition": found.start_code == int(Start.DECOMPOSITION),
            "ok": found.ok,
        }

    return Application(solve, truth.instance, ("operators", "domain", "codomain"))


def tensor(
    key: Array,
    n: int = 10,
    order: int = 3,
    rank: int = 4,
    cosine: float = 0.0,
    noise: float = 0.0,
    polish: bool = False,
    dtype: str = "float64",
) -> Application:
    """CP of a cube whose factors have this cosine between columns."""
    return _tensor(key, n, order, rank, polish, cosine=cosine, noise=noise, dtype=dtype)


def smoothed_tensor(
    key: Array,
    n: int = 10,
    order: int = 3,
    rank: int = 4,
    smoothing: float = 0.1,
    noise: float = 0.0,
    polish: bool = False,
    dtype: str = "float64",
) -> Application:
    """CP of a cube whose terms are perturbed copies of one."""
    return _tensor(key, n, order, rank, polish, smoothing=smoothing, noise=noise, dtype=dtype)


def _mixture(truth: PlantedMixture, polish: bool) -> Application:
    s, n = truth.means.shape
    ranks = [max(1, n // s)] * s if truth.model == "low_rank" else None

    def solve(method: Any, key: Array) -> Columns:
        options: Any = {"ranks": ranks, "method": method, "polish": polish, "check": False}
        found = gaussian_mixture(truth.samples, s, model=truth.model, key=key, **options)
        a, b = (jnp.hstack([c.means, c.covariances.reshape(s, -1)]) for c in (found, truth))
        costs = jnp.sum((a[:, None] - b[None]) ** 2, axis=2) / jnp.sum(b**2)
        return {
            "parameter_error": jnp.sqrt(jnp.sum(_least_total(costs))),
            "from_decomposition": found.start_code == int(Start.DECOMPOSITION),
            "ok": found.ok,
        }

    return Application(solve, truth.instance, ("operators",))


def mixture(
    key: Array,
    family: Any = "spherical",
    n: int = 8,
    s: int = 3,
    samples: int = 10_000,
    polish: bool = False,
    dtype: str = "float64",
) -> Application:
    """A Gaussian mixture."""
    return _mixture(planted_mixture(key, s, n, samples, model=family, dtype=dtype), polish)


def smoothed_mixture(
    key: Array,
    family: Any = "spherical",
    n: int = 8,
    s: int = 3,
    samples: int = 10_000,
    smoothing: float = 0.5,
    polish: bool = False,
    dtype: str = "float64",
) -> Application:
    """A Gaussian mixture whose components are perturbed copies of one."""
    truth = planted_mixture(key, s, n, samples, model=family, smoothing=smoothing, dtype=dtype)
    return _mixture(truth, polish)
