"""How often the search finds the right blocks: ``python -m experiments.counts [STUDY ...]``."""

import sys
from collections import Counter
from itertools import product

import jax
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.timing import header, row
from experiments.families import DISGUISES, FAMILIES, KINDS, Problem, hidden
from experiments.measured import MEASURED, NOISES, measure
from experiments.problems import symmetric_blocks

OUTCOMES = "right", "refused", "wrong but ok"


def outcome(problem: Problem) -> str:
    """Right means the true sizes, with each block in one true class."""
    try:
        if problem.kind == "equivalence":
            found = rv.decompose(problem.matrices).u_subspaces()
        else:
            out = rv.block_diagonalize(problem.matrices, problem.kind)
            found = np.split(np.asarray(out.basis), np.cumsum(out.sizes)[:-1], axis=1)
    except rv.DecompositionError:
        return "refused"
    if sorted(x.shape[1] for x in found) != sorted(problem.sizes):
        return "wrong but ok"
    own = [np.linalg.qr(problem.coordinates @ np.asarray(x))[0] for x in found]
    shares = [np.bincount(problem.classes, (abs(x) ** 2).mean(axis=1)).max() for x in own]
    return "right" if min(shares) > 0.8 else "wrong but ok"


def families(seed: int = 1) -> None:
    header("Every kind and disguise, at κ = 8 and noise 0, 1e-7 and 1e-4", "family", *OUTCOMES)
    rng = np.random.default_rng(seed)
    for family, kinds in FAMILIES.items():
        counts = Counter(
            outcome(disguise(rng, hidden(rng, kind, family(rng), 8, noise)))
            for kind, disguise, noise in product(kinds, DISGUISES, (0, 1e-7, 1e-4))
        )
        row(family.__name__.replace("_", " "), *(counts[x] for x in OUTCOMES))


def measured(seed: int = 1, trials: int = 2) -> None:
    levels = 1e-5, 1e-3, 1e-2
    header("Right / refused / wrong but ok at κ = 5, four noises", "family", *map(str, levels))
    rng = np.random.default_rng(seed)
    for family, kinds in MEASURED.items():
        cells = []
        for level in levels:
            counts = Counter(
                outcome(measure(rng, hidden(rng, kind, family(rng), 5, 0), shape, level))
                for kind, shape, _ in product(kinds, NOISES, range(trials))
            )
            cells.append(" / ".join(str(counts[x]) for x in OUTCOMES))
        row(family.__name__.replace("_", " "), *cells)


def noise(trials: int = 100) -> None:
    levels = 0.01, 0.05, 0.1
    header(f"Right / refused / wrong but ok in {trials} trials", "blocks", *map(str, levels))
    rng = np.random.default_rng(1)

    def general(level: float) -> str:
        blocks = [rng.normal(size=(5, d, d)) for d in (2, 3, 4)]
        return outcome(hidden(rng, "equivalence", blocks, 10, level))

    def symmetric(level: float) -> str:
        out = rv.block_diagonalize(symmetric_blocks(rng, (3, 6, 9, 12), 5, level), check=False)
        return "refused" if not out.ok else OUTCOMES[0 if out.sizes == (3, 6, 9, 12) else 2]

    for name, trial in (("(2, 3, 4), κ = 10", general), ("symmetric (3, 6, 9, 12)", symmetric)):
        counts = [Counter(trial(level) for _ in range(trials)) for level in levels]
        row(name, *(" / ".join(str(x[k]) for k in OUTCOMES) for x in counts))


def nulls(trials: int = 100) -> None:
    header("No structure, n from 3 to 12, m from 3 to 8, κ from 1 to 100", "kind", *OUTCOMES)
    rng = np.random.default_rng(2)
    for kind in KINDS:
        counts: Counter[str] = Counter()
        for _ in range(trials):
            m, n, kappa = rng.integers(3, 9), rng.integers(3, 13), 10 ** rng.uniform(0, 2)
            counts[outcome(hidden(rng, kind, [rng.normal(size=(m, n, n))], kappa, 0))] += 1
        row(kind, *(counts[x] for x in OUTCOMES))


def given(trials: int = 1000) -> None:
    header(
        f"Two blocks asked for, {trials} trials",
        "problem",
        "within 0.02",
        "of those ok",
        "wrong but ok",
    )
    for kappa, level in ((100, 1e-4), (1000, 1e-6)):
        truths = [rv.planted(key, (2, 3), kappa=kappa, noise=level) for key in range(trials)]
        outs = [rv.decompose(x.operators, 2, check=False) for x in truths]
        matches = map(rv.match_blocks, outs, truths, strict=True)
        errors = np.nan_to_num([x.distances.max() for x in matches], nan=1)
        ok = np.array([x.ok for x in outs])
        counts = errors < 0.02, ok & (errors < 0.02), ok & (errors > 0.5)
        row(f"(2, 3), κ = {kappa}, noise {level:g}", *(int(x.sum()) for x in counts))
    operators = np.random.default_rng(3).normal(size=(trials, 3, 4, 4))
    accepted = sum(bool(rv.decompose(b, 2, check=False).ok) for b in operators)
    row("three random 4 × 4 operators", "", "", accepted)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    studies = {f.__name__: f for f in (families, measured, noise, nulls, given)}
    for name in sys.argv[1:] or studies:
        studies[name]()
