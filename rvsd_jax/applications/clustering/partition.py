"""From the best model to subspaces and a verdict, with another try once strays are set aside."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import subspaces
from rvsd_jax.applications.clustering.candidates import Solve
from rvsd_jax.applications.clustering.flats import Flats
from rvsd_jax.applications.clustering.selection import best_model
from rvsd_jax.applications.clustering.subspaces import Subspace
from rvsd_jax.core.result import Decomposition

_MOST_POINTS = 100_000
_TRIES = 3


class Partition(NamedTuple):
    model: Flats
    labels: np.ndarray
    subspaces: list[Subspace]
    clear: bool
    decomposition: Decomposition | None


def partition(
    x: np.ndarray,
    count: int | None,
    dims: tuple[int, ...] | None,
    affine: bool | None,
    solve: Solve,
    rng: np.random.Generator,
) -> Partition:
    """Clusters in the order of ``dims``, or of rising dimension. Strays get the likeliest label."""
    sound = np.ones(len(x), bool)
    for _ in range(_TRIES):
        model, cut, blocks = best_model(x if sound.all() else x[sound], count, affine, solve, rng)
        labels, size, before = model.predict(x), len(model.centres), sound.sum()
        members = [np.flatnonzero(sound & (labels == j))[:_MOST_POINTS] for j in range(size)]
        for rows in members:
            sound[rows] = ~subspaces.strays(x[rows], affine)
        groups = [x[rows[sound[rows]]] for rows in members]
        found = [subspaces.fit(group, affine, None) for group in groups]
        order = np.argsort([subspace.dim for subspace in found], kind="stable")
        if dims is not None:
            order = order[np.argsort(np.argsort(dims, kind="stable"))]
            for j, dim in zip(order, dims, strict=True):
                found[j] = subspaces.fit(groups[j], affine, dim)
        separate = cut <= (1 - 1 / size) / 2 or max(each.thickness for each in found) < 0.1
        spare = subspaces.spare(found, groups)
        for rows, subspace in zip(members, found, strict=True):
            sound[rows] &= subspace.determined
        # Strays can take a cluster for themselves, and they hide the count.
        doubtful = spare or count is None
        if not doubtful or sound.sum() == before or sound.sum() < max(size + 1, len(x) / 2):
            break
    model = model._replace(
        centres=model.centres[order], maps=model.maps[order], constants=model.constants[order]
    )
    clear = separate and not spare
    return Partition(model, np.argsort(order)[labels], [found[j] for j in order], clear, blocks)
