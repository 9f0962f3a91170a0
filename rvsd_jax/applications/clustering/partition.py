"""The default clustering: starts, polish, each cluster's subspace, and the verdict."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import constants, flats, selection, subspaces, verdict
from rvsd_jax.applications.clustering.decomposed import Decomposed
from rvsd_jax.applications.clustering.graphs import Sample
from rvsd_jax.applications.clustering.subspaces import Subspace
from rvsd_jax.applications.starts import Start
from rvsd_jax.core.result import Decomposition
from rvsd_jax.discovery.thresholds import ROUNDING


class Task(NamedTuple):
    points: np.ndarray
    dims: tuple[int, ...] | None
    affine: bool | None
    sample: Sample
    rng: np.random.Generator


class Partition(NamedTuple):
    """Clusters in the order of ``dims``, or else of rising dimension."""

    start: Start
    decomposition: Decomposition | None
    model: flats.Flats
    labels: np.ndarray
    subspaces: list[Subspace]
    overlap: np.ndarray
    distinct: bool
    evident: bool
    """Whether the clusters are distinct subspaces, each clear of its noise."""


def _sample(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    many = len(rows) > constants.SAMPLE
    return np.sort(rng.choice(rows, constants.SAMPLE, replace=False)) if many else rows


def _without_remote(x: np.ndarray, count: int) -> np.ndarray:
    """A few points far beyond the rest would take the leading axes for themselves."""
    kept = ~subspaces.remote(x - np.median(x, axis=0))
    few = len(x) - kept.sum() < min(constants.NEIGHBOURS, kept.sum() - count)
    return x[kept] if few and np.ptp(x[kept], axis=0).any() else x


def _label_all(task: Task, choice: selection.Choice) -> tuple[flats.Flats, np.ndarray]:
    """The model and the labels of all the points. Beyond the sample, small clusters gain points."""
    points, origin, axes = (
        task.points,
        task.sample.origin,
        task.sample.centred.axes[:, : choice.width],
    )
    model = flats.Flats(origin, axes, choice.fit.parts, choice.fit.floor)
    labels = model.predict(points)
    members = [np.flatnonzero(labels == j) for j in range(len(model.parts))]
    if len(points) <= constants.SAMPLE or not all(map(len, members)):
        return model, labels
    rows = np.concatenate([_sample(each, task.rng) for each in members])
    fit = flats.fit((points[rows] - origin) @ axes, labels[rows])
    parts = [part._replace(size=len(each)) for part, each in zip(fit.parts, members, strict=True)]
    model = model._replace(parts=parts, floor=fit.floor)
    return model, model.predict(points)


def _distinct(
    task: Task, model: flats.Flats, groups: list[np.ndarray], found: list[Subspace]
) -> tuple[bool, list[Subspace]]:
    """The verdict, and the subspaces once any that only share their columns are read again."""
    if len(groups) == 1 or not all(map(len, groups)):
        return len(groups) == 1, found
    shown = [group[:: -(-len(group) // constants.SAMPLE)] for group in groups]
    x, labels = np.vstack(shown), np.repeat(range(len(shown)), list(map(len, shown)))
    y = (x - model.origin) @ model.projection
    guests = verdict.hosted(x, y, labels, found)
    shared = verdict.within_one_span(found, guests, len(task.sample.centred.values))
    if shared and task.dims is None:
        found = [
            subspaces.fit(groups[j], task.affine, span=each.dim) if j in shared else each
            for j, each in enumerate(found)
        ]
        guests = verdict.hosted(x, y, labels, found)
    return not (verdict.has_spare_cluster(found, guests) or verdict.is_one_blob(y, labels)), found


def _all_clear(found: list[Subspace]) -> bool:
    return all(each.contrast > constants.CLEAR for each in found)


def _distinct_without_units(
    task: Task, model: flats.Flats, groups: list[np.ndarray], found: list[Subspace]
) -> bool | None:
    """The verdict with all columns equally spread, if the subspaces are clear of the noise there.

    Noise that was white before a change of units looks like more structure after it.
    """
    spreads = np.linalg.norm(task.sample.centred.axes * task.sample.centred.values, axis=1)
    spreads = np.where(spreads > ROUNDING * spreads.max(), spreads, spreads.max())
    groups = [group / spreads for group in groups]
    found = [
        subspaces.fit(group, task.affine, each.dim)
        for group, each in zip(groups, found, strict=True)
    ]
    if not _all_clear(found):
        return None
    model = model._replace(
        origin=model.origin / spreads, projection=model.projection * spreads[:, None]
    )
    distinct, found = _distinct(task, model, groups, found)
    return distinct if _all_clear(found) else None


def _judged(task: Task, choice: selection.Choice, decomposition: Decomposition | None) -> Partition:
    model, labels = _label_all(task, choice)
    groups = [task.points[labels == j] for j in range(len(model.parts))]
    groups = [group[~subspaces.strays(group, task.affine)] for group in groups]
    found = [subspaces.fit(group, task.affine) for group in groups]
    order = np.argsort([each.dim for each in found], kind="stable")
    if task.dims is not None:
        order = order[np.argsort(np.argsort(task.dims, kind="stable"))]
        for j, dim in zip(order, task.dims, strict=True):
            found[j] = subspaces.fit(groups[j], task.affine, dim)
    distinct, found = _distinct(task, model, groups, found)
    clear = _all_clear(found)
    if not clear and (second := _distinct_without_units(task, model, groups, found)) is not None:
        distinct, clear = second, True
    if task.dims is None:
        order = np.argsort([each.dim for each in found], kind="stable")
    return Partition(
        choice.start,
        decomposition,
        model._replace(parts=[model.parts[j] for j in order]),
        np.argsort(order)[labels],
        [found[j] for j in order],
        choice.fit.overlap[order],
        distinct,
        distinct and clear,
    )


def _with_count(task: Task, count: int, decomposed: Iterable[Decomposed]) -> Partition:
    """A decomposition into evident subspaces stands. Failing that, graphs give it rivals."""
    if count == 1:
        labels = np.zeros(task.sample.size, int)
        return _judged(task, selection.from_labels(Start.SPECTRAL, task.sample, labels, 0), None)
    starts, last = [], None
    for each in decomposed:
        last = each.decomposition
        if each.num_clusters == count:
            starts.append(each)
            choice = selection.from_labels(Start.DECOMPOSITION, task.sample, each.labels, each.rank)
            if (found := _judged(task, choice, last)).evident:
                return found
    given = [(Start.DECOMPOSITION, each.labels) for each in starts]
    choice = selection.choose(task.sample, count, task.affine, given, task.rng)
    return _judged(task, choice, starts[0].decomposition if starts else last)


def _without_count(task: Task, decomposed: list[Decomposed]) -> Partition:
    """Decompositions and graphs propose counts, and the largest that is evident stands.

    A low degree may separate only some of the subspaces, and too many clusters are not distinct.
    """
    likely = selection.likely_counts(task.sample, task.rng)
    proposed = {*likely, *(each.num_clusters for each in decomposed), 2, 1}
    rough: dict[int, Partition] = {}
    for count in sorted(proposed, reverse=True):
        found = _with_count(task, count, decomposed)
        # Points on one subspace may well form several clusters, so two are always tried.
        if found.evident and (count > 1 or not rough):
            return found
        if found.distinct:
            rough[count] = found
    return rough[next((count for count in likely if count in rough), min(rough))]._replace(
        distinct=False
    )


def partition(
    points: np.ndarray,
    count: int | None,
    dims: tuple[int, ...] | None,
    affine: bool | None,
    decompose: Callable[[np.ndarray, Sample], Iterable[Decomposed]],
    rng: np.random.Generator,
) -> Partition:
    """``decompose`` gives decompositions of a sample. Stray points get the likeliest label."""
    sample = _without_remote(points[_sample(np.arange(len(points)), rng)], count or 1)
    if not np.ptp(sample, axis=0).any():
        raise ValueError("all or nearly all the points are the same, or there is only 1 sample")
    task = Task(points, dims, affine, Sample.of(sample), rng)
    decomposed = decompose(sample, task.sample)
    if count is None:
        return _without_count(task, list(decomposed))
    return _with_count(task, count, decomposed)
