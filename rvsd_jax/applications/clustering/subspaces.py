"""The subspace of each cluster, fitted without its stray points, and its uncertainty."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import constants
from rvsd_jax.applications.clustering.graphs import unit_rows
from rvsd_jax.discovery.thresholds import ROUNDING
from rvsd_jax.lowrank.rank import widest_gap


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
    def contrast(self) -> float:
        """How far the subspace stands above what is left: its gap, if that looks like white noise.

        A spectrum that goes on falling may be more structure, and needs a wider gap to be noise.
        """
        values = _reliable(self.values, self.size)
        if not 0 < self.dim < len(values) or self.size < self.dim + 2:
            return 0.0
        sides = self.size - self.dim, len(self.centre) - self.dim
        edge = 1 + np.sqrt(min(sides) / max(sides))  # Of Marchenko and Pastur's law.
        colour = max(values[self.dim] / np.median(values[self.dim :]) / edge, 1)
        return float(values[self.dim - 1] / values[self.dim] / colour**2)

    @property
    def uncertainty(self) -> float:
        """The expected sines of its angles to the true subspace, in root sum of squares, up to 1.

        It is Anderson's first-order variance of principal axes, summed across the gap.
        """
        inside, outside = self.values[: self.dim, None], self.values[self.dim :]
        if not self.determined or not self.dim or (len(outside) and inside[-1] <= outside[0]):
            return 1.0
        freedom = self.size - self.dim - bool(self.centre.any())
        sines = inside * outside / (inside**2 - outside**2)
        return min(float(np.linalg.norm(sines) / np.sqrt(freedom)), 1.0)

    def leverages(self, x: np.ndarray) -> np.ndarray:
        """The diagonal of the hat matrix: near 1 for a point that alone fixes a direction."""
        whitened = (x - self.centre) @ self.basis / self.values[: self.dim]
        return np.sum(whitened**2, axis=1) + bool(self.centre.any()) / self.size

    def residuals(self, x: np.ndarray) -> np.ndarray:
        return x - self.centre - (x - self.centre) @ self.basis @ self.basis.T


def _reliable(values: np.ndarray, size: int) -> np.ndarray:
    """The last singular values of a nearly square matrix are small by chance."""
    return values[: max(2, int(constants.CORE * size))]


def _dimension(factor: np.ndarray, values: np.ndarray, rounding: float) -> int:
    """Where the reliable singular ``values`` of the points' triangular factor have their gap.

    A column in other units, or a constant one, opens a gap of its own. So among several clear
    gaps, the one that counts is the widest once the columns have one length.
    """
    clear = np.flatnonzero(values[:-1] > constants.CLEAR * values[1:]) + 1
    if len(clear) > 1:
        lengths = np.linalg.norm(factor, axis=0)
        columns = factor[:, lengths > rounding] / lengths[lengths > rounding]
        dim, ratio = widest_gap(np.linalg.svd(columns, compute_uv=False)[: len(values)], ROUNDING)
        if ratio > constants.CLEAR and dim in clear:
            return int(dim)
    return int(widest_gap(values)[0])


def fit(
    x: np.ndarray, affine: bool | None, dim: int | None = None, span: int | None = None
) -> Subspace:
    """With no ``dim``, it ends at the widest gap among the first ``span`` singular values.

    With ``affine=None`` the data decide whether it passes through the origin.
    """
    if len(x) < 2:
        return Subspace(x.sum(axis=0), np.zeros((x.shape[1], 0)), np.ones(1), len(x))
    centre = np.zeros(x.shape[1]) if affine is False else x.mean(axis=0)
    factor = np.asarray(np.linalg.qr(x - centre, mode="r"))
    _, values, rows = np.linalg.svd(factor, full_matrices=False)
    rounding = ROUNDING * (np.abs(x).max() or 1)
    values = np.maximum(values[: len(x) - (affine is not False)], rounding)
    dim = dim or _dimension(factor, _reliable(values[:span], len(x)), rounding)
    found = Subspace(centre, rows[:dim].T, values, len(x))
    # An offset within the noise is no offset.
    noise = np.linalg.norm(values[dim:]) / len(x) ** 0.5 + constants.CLEAR * rounding
    return fit(x, False, dim) if affine is None and np.linalg.norm(found.offset) <= noise else found


def _core(x: np.ndarray, affine: bool | None) -> Subspace:
    """The subspace of the points that agree best.

    A first choice needs no dimension. Rows of one length give axes that no point dominates, and a
    stray lies far out along one of them, in units of a quantile of the others (Maronna and Zamar).
    """
    apart = x if affine is False else x - np.median(x, axis=0)
    coordinates = np.abs(apart @ np.linalg.svd(unit_rows(apart), full_matrices=False)[2].T)
    scales = np.quantile(coordinates, constants.CORE, axis=0)
    distances = np.linalg.norm(
        coordinates / np.maximum(scales, ROUNDING * scales.max() or 1), axis=1
    )
    x = x[distances <= np.quantile(distances, constants.CORE)]
    core = fit(x, affine is not False)
    # Among few points those axes are poor, and a stray that slips in has a direction to itself.
    shared = core.leverages(x) < 1 - 1 / constants.CLEAR**2
    return (
        core
        if shared.all() or shared.mean() < constants.CORE
        else fit(x[shared], affine is not False)
    )


def remote(apart: np.ndarray) -> np.ndarray:
    """Which points lie so far from a centre that they would make the rest look like noise."""
    radii = np.linalg.norm(apart, axis=1)
    return radii > constants.CLEAR**2 * (
        np.quantile(radii, constants.CORE, method="lower") or np.inf
    )


def strays(x: np.ndarray, affine: bool | None) -> np.ndarray:
    """Which points lie far from the subspace of the others, and share no structure."""
    if len(x) * (1 - constants.CORE) < 2:  # Too few for a core.
        return remote(x - np.median(x, axis=0)) if len(x) else np.zeros(0, bool)
    core = _core(x[:: -(-len(x) // constants.SAMPLE)], affine)
    residuals = core.residuals(x)
    distances = np.linalg.norm(residuals, axis=1)
    rounding = constants.CLEAR**2 * ROUNDING * (core.values[0] + np.linalg.norm(core.centre))
    limit = constants.CLEAR * max(np.quantile(distances, constants.CORE), rounding)
    far = (distances > limit) | remote(x - core.centre)
    if far.sum() > 2:
        values = np.linalg.svd(residuals[far][: constants.SAMPLE], compute_uv=False)
        added = np.sum(values > limit / 2 * min(far.sum(), constants.SAMPLE) ** 0.5)
        # Many points along a few more directions are part of the subspace.
        if added < min(far.sum() / 2 - 1, x.shape[1] - core.dim - 1):
            return np.zeros(len(x), bool)
    return far
