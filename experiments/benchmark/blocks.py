"""Time ``block_diagonalize``. The peer is one ``eigh``, which any method needs at least."""

import json
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.stats import ortho_group

import rvsd_jax as rv
from experiments.benchmark.timing import compare, comparison_header, header, row
from experiments.problems import symmetric_blocks


def read_set(path: Path) -> np.ndarray | list:
    archive = np.load(path)
    if "B" in archive:
        return archive["B"]
    edges, labels = archive["edges"], archive["labels"]
    half = scipy.sparse.coo_array((np.ones(len(edges)), edges.T), (len(labels),) * 2)
    return [half + half.T] + [
        scipy.sparse.diags_array(1.0 * (labels == k)).tocsr() for k in set(labels)
    ]


def public_sets(folder: Path) -> None:
    header("Public sets: 10 keys, as stored and in a random basis", "set", "right", "slowest s")
    quick = Counter()
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        matrices, runs = read_set(folder / f"{name}.npz"), []
        tasks = [(matrices, 0)]
        if isinstance(matrices, np.ndarray):
            q = ortho_group.rvs(matrices.shape[1], random_state=0)
            tasks = [(x, key) for x in (matrices, q.T @ matrices @ q) for key in range(10)]
        for x, key in tasks:
            start = time.perf_counter()
            found = rv.block_diagonalize(x, expected["kind"], key=jax.random.key(key))
            right = Counter(map(str, found.sizes)) == expected["real_sizes"]
            runs.append((right, time.perf_counter() - start))
        right, slowest = sum(x[0] for x in runs), max(x[1] for x in runs)
        if slowest > 0.3 or right < len(runs):
            row(name, f"{right} of {len(runs)}", slowest)
        else:
            quick.update(sets=1, runs=right)
    row(f"the other {quick['sets']}", f"all {quick['runs']}", "under 0.3")


def main(data: Path | None) -> None:
    comparison_header("Exact symmetric matrices, m = 5; the error is the residual")
    for dims in ((100, 200, 300, 400), (10,) * 100):
        compare(
            f"n = 1000, {len(dims)} blocks",
            rv.block_diagonalize,
            symmetric_blocks(np.random.default_rng(0), dims, 5, 0),
            "one eigh",
            lambda b: scipy.linalg.eigh(b[0]),
            lambda found: found.residual,
            lambda _: "",
        )
    if data:
        public_sets(data / "blocks")
