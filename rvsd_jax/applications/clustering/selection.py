"""Of the starts from decompositions and graphs, polish the likely ones and keep the best."""

import math
from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import constants, flats, graphs
from rvsd_jax.applications.clustering.graphs import Sample
from rvsd_jax.applications.starts import Start

Candidate = tuple[Start, np.ndarray]
"""A partition to polish, and where it came from."""


class Choice(NamedTuple):
    start: Start
    fit: flats.Fit
    width: int
    """The number of principal axes that the fit sees."""


def _leading(sample: Sample, count: int, rank: int) -> np.ndarray:
    """The points on their leading axes: enough for clusters that span this rank together."""
    return (sample.centred.scores * sample.centred.values)[:, : max(constants.WIDTH * count, rank)]


def from_labels(start: Start, sample: Sample, labels: np.ndarray, rank: int) -> Choice:
    """The polish of a partition that has no rival."""
    y = _leading(sample, labels.max() + 1, rank)
    return Choice(start, list(flats.polish(y, labels, set()))[-1], y.shape[1])


def _enough_axes(sample: Sample, count: int, labels: np.ndarray) -> np.ndarray:
    """The fewest axes on which the mixture reproduces a partition about as well as on any.

    Weak axes hold ties and correlated errors, by which the likelihood would rather cluster.
    """
    gap, *others = sample.ranks(count).tolist()
    widths = sorted({max(x, constants.WIDTH * count) for x in (gap, *others[::2])})
    projections = [_leading(sample, count, width) for width in widths]
    errors = np.array(
        [1 + np.sum(flats.fit(y, labels).held_out.argmax(axis=1) != labels) for y in projections]
    )
    return projections[np.argmax(errors**2 < constants.CLEAR * errors.min() ** 2)]


def graph_starts(view: graphs.View, count: int, rng: np.random.Generator) -> list[Candidate]:
    """The spectral clustering of each of a view's graphs."""
    embeddings = (graphs.embedding(graph, count, rng)[1] for graph in graphs.to_cut(view))
    return [(Start.SPECTRAL, graphs.assign(vectors)) for vectors in embeddings]


def _cut_scores(views: list[graphs.View], partitions: list[np.ndarray], count: int) -> np.ndarray:
    """Cosines part flat clusters, whose cut can be tiny; neighbours, curved or crossing ones.

    A handful of near copies cuts almost nothing. So a cluster that is hardly larger than one
    neighbourhood is charged a share of its neighbours, which soon vanishes as it grows.
    """
    cosines, neighbours = graphs.cuts(views, partitions, count).T.astype(float)
    sizes = np.array([np.bincount(labels, minlength=count) for labels in partitions])
    charges = np.mean(constants.NEIGHBOURS / (constants.NEIGHBOURS + sizes**2), axis=1)
    return np.log(cosines) + constants.NEIGHBOUR_WEIGHT * (neighbours + charges)


def _finalists(views: list[graphs.View], starts: list[Candidate], count: int) -> list[Candidate]:
    """The distinct starts that cut these views least, from the best."""
    distinct = list({flats.fingerprint(start[1]): start for start in reversed(starts)}.values())
    order = np.argsort(_cut_scores(views, [labels for _, labels in distinct], count))
    return [distinct[k] for k in order[: math.ceil(constants.FINALISTS / math.sqrt(count))]]


def _best_step(
    views: list[graphs.View], starts: list[Candidate], y: np.ndarray, count: int
) -> Choice:
    """Of every step of every start's polish, the one with the lowest score.

    Cuts alone would accept a boundary that is slightly off, and the likelihood alone would rather
    split a dense or a bright cluster than keep two apart. The score holds both.
    """
    seen: set[bytes] = set()
    steps = [
        Choice(start, fit, y.shape[1])
        for start, labels in starts
        for fit in flats.polish(y, labels, seen)
    ]
    scores = _cut_scores(views, [step.fit.labels for step in steps], count)
    for k, (_, fit, width) in enumerate(steps):
        scores[k] += constants.NEIGHBOUR_WEIGHT * np.mean(fit.overlap[fit.labels])
        scores[k] -= constants.LIKELIHOOD_WEIGHT * fit.log_likelihood / math.sqrt(width)
    return steps[np.argmin(scores)]


def choose(
    sample: Sample,
    count: int,
    affine: bool | None,
    given: list[Candidate],
    rng: np.random.Generator,
) -> Choice:
    """The best partition into ``count`` clusters, from the ``given`` starts and from graphs.

    Subspaces that cross at the origin overlap there, and an affine view would rather cut off their
    ends. So for points around the origin the linear views choose too, and they prevail if their
    choice is likelier by a distinct multiple of the standard error.
    """
    views = graphs.views(sample, count)
    starts = [graph_starts(view, count, rng) for view in views]
    everything = list(range(len(views)))
    linear = [k for k in everything if views[k].linear]
    y, choices = None, []
    for numbers in (everything, linear)[: 1 + (sample.surrounds_origin and not affine)]:
        chosen = [views[k] for k in numbers]
        finalists = _finalists(
            chosen, given + [start for k in numbers for start in starts[k]], count
        )
        y = _enough_axes(sample, count, finalists[0][1]) if y is None else y
        choices.append(_best_step(chosen, finalists, y, count))
    gains = choices[-1].fit.log_densities - choices[0].fit.log_densities
    likelier = gains.mean() > np.sqrt(constants.CLEAR * gains.var() / len(gains))
    return choices[-1 if likelier else 0]


def likely_counts(sample: Sample, rng: np.random.Generator) -> list[int]:
    """The count at the widest gap in any graph's Laplacian, then those at other distinct gaps."""
    ratios: dict[int, float] = {}
    for view in graphs.views(sample, 2):
        for graph in graphs.to_cut(view):
            count, ratio = graphs.eigengap(graph, rng)
            ratios[count] = max(ratios.get(count, 0), ratio)
    counts = sorted(ratios, key=lambda count: -ratios[count])
    return [k for k in counts if k == counts[0] or ratios[k] ** 2 > constants.CLEAR]
