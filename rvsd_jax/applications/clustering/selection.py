"""The default clustering: polish every candidate partition, and keep the best."""

import numpy as np

from rvsd_jax.applications.clustering import candidates, flats
from rvsd_jax.core.result import Decomposition

_SAMPLE = 700
_FINAL_SAMPLE = 20_000
_DECISIVE_CUT = 2e-3
_CLEAN_CUT = 0.02
# The cut finds subspaces; the likelihood, which would rather split a dense cluster, breaks ties.
_LIKELIHOOD_WEIGHT = 2.5


def _sample(x: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    return x if len(x) <= size else x[np.sort(rng.choice(len(x), size, replace=False))]


def _distinct(partitions: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Drop each partition that nearly repeats an earlier one."""
    kept: list[np.ndarray] = []
    for labels in partitions:
        tables = (
            np.bincount(labels * count + x, minlength=count**2).reshape(count, -1) for x in kept
        )
        if all(min(t.max(axis=0).sum(), t.max(axis=1).sum()) < 0.98 * len(labels) for t in tables):
            kept.append(labels)
    return kept


def _algebraic(
    x: np.ndarray, count: int | None, affine: bool | None, solve: candidates.Solve
) -> tuple[list[candidates.View], list[tuple[np.ndarray, Decomposition | None]], bool]:
    """The clear views, the partitions that decompose them, and whether the last is decisive."""
    centred = x - x.mean(axis=0)
    lifted = np.column_stack([centred, np.full(len(x), np.sqrt(np.mean(centred**2) * x.shape[1]))])
    views, found = [], []
    for points in {None: (x, lifted), False: (x,), True: (lifted,)}[affine]:
        for pair, labels, blocks in candidates.algebraic_partitions(points, solve):
            views += pair[-1:] if len(pair) == 1 or pair[-1].gap > 1 else []
            if labels is not None and labels.max() > 0 and count in (None, labels.max() + 1):
                cut = candidates.cuts(pair, [labels], labels.max() + 1)[0]
                if count is not None and cut < _DECISIVE_CUT:
                    return pair, [(labels, blocks)], True
                found.append((cut, pair, labels, blocks))
    if count is None and found:
        # A low degree may separate only some of the subspaces, so take the finest clean split.
        cut, pair, labels, blocks = min(
            found, key=lambda x: (-x[2].max() * (x[0] < _CLEAN_CUT), x[0])
        )
        if cut < 1e-10:
            return pair, [(labels, blocks)], True
        finer = candidates.likely_count(views) > labels.max() + 1
        return views, [] if finer else [(labels, blocks)], False
    return views, [each[2:] for each in found], False


def best_model(
    points: np.ndarray,
    count: int | None,
    affine: bool | None,
    solve: candidates.Solve,
    rng: np.random.Generator,
) -> tuple[flats.Flats, float, Decomposition | None]:
    """The model that labels the points, its cut, and the decomposition if it started from one."""
    x = _sample(points, min(max(_SAMPLE, 70 * (count or 0)), 3000), rng)
    views, decomposed, decisive = (
        ([], [], False) if count == 1 else _algebraic(x, count, affine, solve)
    )
    partitions = [labels for labels, _ in decomposed]
    if count is None:
        count = int(partitions[0].max()) + 1 if partitions else candidates.likely_count(views)
    clear = [view.columns.shape[1] for view in views if view.gap > 1]
    if count == 1:
        partitions = [np.zeros(len(x), int)]
    elif not decisive:
        views += [*candidates.ranked_views(x, count), *candidates.crowded_views(x, count)]
        partitions += [p for view in views for p in candidates.spectral_partitions(view, count)]
        order = np.argsort(candidates.cuts(views, partitions, count), kind="stable")
        partitions = _distinct([partitions[k] for k in order], count)

    per_cluster = 4 if x.shape[1] < 8 * 16 * count else 12
    width = max(per_cluster * count, min(clear, default=0) + 1)
    projection = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[2][:width].T
    fits = [flats.fit(x, projection, labels, count) for labels in partitions]
    cuts = candidates.cuts(views, [labels for _, labels, _ in fits], count)
    best = int(np.argmin(np.log(cuts) - _LIKELIHOOD_WEIGHT * np.array([fit[2] for fit in fits])))
    model = fits[best][0]
    if len(points) > len(x):
        x = _sample(points, _FINAL_SAMPLE, rng)
        projection = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[2][:width].T
        model = flats.fit(x, projection, model.predict(x), count)[0]
    blocks = next((blocks for labels, blocks in decomposed if labels is partitions[best]), None)
    return model, float(cuts[best]) if count > 1 else 0.0, blocks
