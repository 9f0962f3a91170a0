"""The subspace of each cluster, fitted without its stray points, and whether two are the same."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering.candidates import unit_rows
from rvsd_jax.discovery.thresholds import ROUNDING
from rvsd_jax.lowrank.rank import effective_rank, widest_gap

_CORE_SAMPLE = 1000
_CORE = 0.75
"""The share of a cluster that is taken to be sound; the rest may be strays."""
_STRAY = 5
"""A stray is this many times as far from the core's subspace as any point of the core."""
_CLEAR_GAP = 10


class Subspace(NamedTuple):
    """The least-squares subspace through ``centre``, which is 0 for a linear one."""

    centre: np.ndarray
    basis: np.ndarray
    values: np.ndarray
    """The singular values of the points about the centre, none below rounding."""
    size: int
    """The number of points."""

    @property
    def dim(self) -> int:
        return self.basis.shape[1]

    @property
    def offset(self) -> np.ndarray:
        return self.centre - self.basis @ (self.centre @ self.basis)

    @property
    def determined(self) -> bool:
        """Whether there are more points than any subspace of this kind would pass through."""
        return self.size > self.dim + bool(self.centre.any())

    @property
    def thickness(self) -> float:
        """The least reliable singular value over the largest."""
        return float(_reliable(self.values, self.size)[-1] / self.values[0])

    @property
    def gap(self) -> float:
        """The ratio of the last singular value inside the subspace to the first outside."""
        inside = 0 < self.dim < len(self.values)
        return float(self.values[self.dim - 1] / self.values[self.dim]) if inside else 1.0

    def leverages(self, x: np.ndarray) -> np.ndarray:
        """The diagonal of the hat matrix: near 1 for a point that alone fixes a direction."""
        whitened = (x - self.centre) @ self.basis / self.values[: self.dim]
        return np.sum(whitened**2, axis=1) + bool(self.centre.any()) / self.size

    def residuals(self, x: np.ndarray) -> np.ndarray:
        return x - self.centre - (x - self.centre) @ self.basis @ self.basis.T


def _reliable(values: np.ndarray, size: int) -> np.ndarray:
    """The last singular values of a nearly square matrix are small by chance."""
    return values[: max(2, 2 * size // 3)]


def _dimension(factor: np.ndarray, values: np.ndarray, rounding: float) -> int:
    """Where the reliable singular ``values`` of the points' triangular factor have their gap.

    A column in other units, or a constant one, opens a gap of its own. So among several clear
    gaps, the one that counts is the widest once the columns have one length.
    """
    clear = np.flatnonzero(values[:-1] > _CLEAR_GAP * values[1:]) + 1
    if len(clear) > 1:
        lengths = np.linalg.norm(factor, axis=0)
        columns = factor[:, lengths > rounding] / lengths[lengths > rounding]
        dim, ratio = widest_gap(np.linalg.svd(columns, compute_uv=False)[: len(values)], ROUNDING)
        if ratio > _CLEAR_GAP and dim in clear:
            return int(dim)
    return int(effective_rank(values))


def fit(x: np.ndarray, affine: bool | None, dim: int | None) -> Subspace:
    """With no ``dim``, it ends at the widest gap. With ``affine=None`` the data decide that too."""
    if len(x) < 2:
        return Subspace(x.sum(axis=0), np.zeros((x.shape[1], 0)), np.ones(1), len(x))
    centre = np.zeros(x.shape[1]) if affine is False else x.mean(axis=0)
    factor = np.asarray(np.linalg.qr(x - centre, mode="r"))
    _, values, rows = np.linalg.svd(factor, full_matrices=False)
    rounding = ROUNDING * (np.abs(x).max() or 1)
    values = np.maximum(values[: len(x) - (affine is not False)], rounding)
    dim = dim or _dimension(factor, _reliable(values, len(x)), rounding)
    found = Subspace(centre, rows[:dim].T, values, len(x))
    # An offset within the noise is no offset.
    noise = np.linalg.norm(values[dim:]) / len(x) ** 0.5 + 10 * rounding
    return fit(x, False, dim) if affine is None and np.linalg.norm(found.offset) <= noise else found


def _core(x: np.ndarray, affine: bool | None) -> Subspace:
    """The subspace of the points that agree best.

    A first choice needs no dimension. Rows of one length give axes that no point dominates, and a
    stray lies far out along one of them, in units of a quantile of the others (Maronna and Zamar).
    """
    apart = x if affine is False else x - np.median(x, axis=0)
    coordinates = np.abs(apart @ np.linalg.svd(unit_rows(apart), full_matrices=False)[2].T)
    scales = np.quantile(coordinates, _CORE, axis=0)
    distances = np.linalg.norm(
        coordinates / np.maximum(scales, ROUNDING * scales.max() or 1), axis=1
    )
    x = x[distances <= np.quantile(distances, _CORE)]
    core = fit(x, affine is not False, None)
    # Among few points those axes are poor, and a stray that slips in has a direction to itself.
    shared = core.leverages(x) < 1 - 1 / _CLEAR_GAP**2
    return (
        core if shared.all() or shared.mean() < _CORE else fit(x[shared], affine is not False, None)
    )


def strays(x: np.ndarray, affine: bool | None) -> np.ndarray:
    """Which points lie far from the subspace of the others, and share no structure."""
    if len(x) < 3:
        return np.zeros(len(x), bool)
    if len(x) < 8:  # Too few for a core.
        radii = np.linalg.norm(x - np.median(x, axis=0), axis=1)
        return radii > _STRAY**2 * (np.median(radii) or np.inf)
    core = _core(x[:: -(-len(x) // _CORE_SAMPLE)], affine)
    residuals, radii = core.residuals(x), np.linalg.norm(x - core.centre, axis=1)
    distances, radius = np.linalg.norm(residuals, axis=1), np.quantile(radii, _CORE)
    rounding = 100 * ROUNDING * (radius + np.linalg.norm(core.centre))
    limit = _STRAY * max(np.quantile(distances, _CORE), rounding)
    # Far out within the subspace, one point would make the rest look like noise.
    far = (distances > limit) | (radii > _STRAY**2 * radius)
    if far.sum() > 2:
        values = np.linalg.svd(residuals[far][:_CORE_SAMPLE], compute_uv=False)
        added = np.sum(values > limit / 2 * min(far.sum(), _CORE_SAMPLE) ** 0.5)
        # Many points along a few more directions are part of the subspace.
        if added < min(far.sum() / 2 - 1, x.shape[1] - core.dim - 1):
            return np.zeros(len(x), bool)
    return far


def _explains(host: Subspace, other: Subspace, x: np.ndarray) -> bool:
    """Whether the points ``x`` of another cluster are as near to ``host`` as its noise allows."""
    outside, freedom = host.values[host.dim :], host.size - host.dim - 1
    if not len(outside) or freedom < 1:
        return False
    codim, own = x.shape[1] - host.dim, np.sum(outside**2) / freedom
    # Residuals far below the subspace and near each other are noise, white or not. Otherwise the
    # leading ones may be structure, and the median shows the noise.
    median = np.median(outside)
    is_noise = host.gap > _CLEAR_GAP**2 and outside[0] < _CLEAR_GAP * median
    level = outside[0] if is_noise else median
    variance = level**2 / max(freedom, codim)
    if other.dim < host.dim and other.gap > _CLEAR_GAP and other.size > 4 * (other.dim + 1):
        thin = np.sum(other.values[other.dim :] ** 2) / other.size < 2 * own * (1 + 1 / codim)
        if thin:  # A subspace of its own within the host.
            return False
    # Three deviations of one point, and as many of the mean; then the error of the host's fit.
    allowed = 9 + 3 * (2 * codim / len(x)) ** 0.5 + 2 * codim * host.leverages(x).mean()
    return bool(np.sum(host.residuals(x) ** 2) / len(x) - own < allowed * variance)


def spare(found: list[Subspace], groups: list[np.ndarray]) -> int:
    """How many clusters determine no subspace, or repeat that of a larger one."""
    order = np.argsort([-subspace.size for subspace in found], kind="stable")
    return sum(
        not found[j].determined
        or any(_explains(found[i], found[j], groups[j][:_CORE_SAMPLE]) for i in order[:place])
        for place, j in enumerate(order)
    )
