"""Of the starts from decompositions and graphs, polish the likely ones and keep the best."""

import math
from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import constants, flats, graphs
from rvsd_jax.applications.clustering.decomposed import Decomposed
from rvsd_jax.applications.clustering.graphs import Sample


class Choice(NamedTuple):
    start: str
    fit: flats.Fit
    width: int
    """The number of principal axes that the fit sees."""


def _leading(sample: Sample, count: int, rank: int) -> np.ndarray:
    """The points on their leading axes: enough for clusters that span this rank together."""
    return (sample.centred.scores * sample.centred.values)[:, : max(constants.WIDTH * count, rank)]


def from_labels(start: str, sample: Sample, labels: np.ndarray, rank: int) -> Choice:
    """The polish of a partition that has no rival."""
    y = _leading(sample, labels.max() + 1, rank)
    return Choice(start, list(flats.polish(y, labels, set()))[-1], y.shape[1])


def _enough_axes(sample: Sample, count: int, labels: np.ndarray) -> np.ndarray:
    """The fewest axes on which the mixture reproduces a partition about as well as on any.

    Weak axes hold ties and correlated errors, by which the likelihood would rather cluster.
    """
    widths = np.unique(
        np.maximum(
            np.append(sample.ranks(count)[0], sample.ranks(count)[1::2]), constants.WIDTH * count
        )
    )
    projections = [_leading(sample, count, width) for width in widths]
    errors = np.array(
        [1 + np.sum(flats.fit(y, labels).held_out.argmax(axis=1) != labels) for y in projections]
    )
    return projections[np.argmax(errors**2 < constants.CLEAR * errors.min() ** 2)]


def graph_starts(
    views: list[graphs.View], count: int, rng: np.random.Generator
) -> list[tuple[str, np.ndarray]]:
    """The spectral clustering of each graph, with the name of its kind."""
    named = (pair for view in views for pair in graphs.to_cut(view))
    return [(name, graphs.assign(graphs.embedding(graph, count, rng)[1])) for name, graph in named]


def choose(sample: Sample, count: int, found: list[Decomposed], rng: np.random.Generator) -> Choice:
    """The best partition into ``count`` clusters, given the decompositions ``found``.

    Cuts alone would accept a boundary that is slightly off, and the likelihood alone would rather
    split a dense or a bright cluster than keep two apart. The score holds both.
    """
    views = graphs.views(sample, count)
    starts = {flats.fingerprint(each.labels): ("decomposition", each.labels) for each in found}
    for name, labels in graph_starts(views, count, rng):
        starts.setdefault(flats.fingerprint(labels), (name, labels))
    names, partitions = zip(*starts.values(), strict=True)
    order = np.argsort(graphs.cut_scores(views, list(partitions), count), kind="stable")
    y = _enough_axes(sample, count, partitions[order[0]])
    seen: set[bytes] = set()
    steps = [
        Choice(names[k], fit, y.shape[1])
        for k in order[: math.ceil(constants.FINALISTS / math.sqrt(count))]
        for fit in flats.polish(y, partitions[k], seen)
    ]
    scores = graphs.cut_scores(views, [step.fit.labels for step in steps], count)
    for k, (_, fit, width) in enumerate(steps):
        scores[k] += constants.NEIGHBOUR_WEIGHT * np.mean(fit.overlap[fit.labels])
        scores[k] -= constants.LIKELIHOOD_WEIGHT * fit.log_likelihood / math.sqrt(width)
    return steps[np.argmin(scores)]


def likely_counts(sample: Sample, rng: np.random.Generator) -> list[int]:
    """The count at the widest gap in any graph's Laplacian, then those at other distinct gaps."""
    ratios: dict[int, float] = {}
    for view in graphs.views(sample, 2):
        for _, graph in graphs.to_cut(view):
            count, ratio = graphs.eigengap(graph, rng)
            ratios[count] = max(ratios.get(count, 0), ratio)
    counts = sorted(ratios, key=lambda count: -ratios[count])
    return [k for k in counts if k == counts[0] or ratios[k] ** 2 > constants.CLEAR]
