"""Time the search on large sparse matrices. The peer is ``eigh`` of each connected component."""

import time
from collections import Counter
from math import comb
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csgraph

import rvsd_jax as rv
from experiments import lattices
from experiments.benchmark.blocks import read_set
from experiments.benchmark.timing import header, peak_megabytes, row


def eigh_seconds(matrices: list[Any]) -> float:
    """The time for the eigenvectors of one element, component by component."""
    weights = np.random.default_rng(0).normal(size=len(matrices))
    element = sum(w * x for w, x in zip(weights, matrices, strict=True)).tocsr()
    labels, start = csgraph.connected_components(element, directed=False)[1], time.perf_counter()
    for chosen in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        np.linalg.eigh(element[chosen][:, chosen].toarray())
    return time.perf_counter() - start


def measure(
    name: str, matrices: list[Any], sizes: Counter, classes: int, peer: bool = True
) -> None:
    """One row. A count of 0 for the classes stands for one that theory does not give."""
    with peak_megabytes() as memory:
        start = time.perf_counter()
        found = rv.block_diagonalize(matrices)
        seconds = time.perf_counter() - start
    right = Counter(found.sizes) == sizes and classes in (0, len(found.representatives))
    cells = matrices[0].shape[0], len(found.sizes), "yes" if right else "NO", found.residual
    row(name, *cells, seconds, eigh_seconds(matrices) if peer else "", memory[0])


def main(data: Path | None) -> None:
    columns = "n", "blocks", "right", "residual", "s", "eigh s", "peak MB"
    header("Sparse input, first call", "problem", *columns)
    patterns = sum((Counter({comb(10, k): 2**k}) for k in range(11)), Counter())
    measure("t-Jz chain, 10 sites", lattices.t_jz_terms(10), patterns, 2047)
    # The flip of all spins pairs the patterns, but for the empty one.
    measure("the same, bond terms alone", lattices.t_jz_terms(10, False), patterns, 0)
    dimensions = np.diff([0, *(comb(14, k) for k in range(8))]).tolist()
    multiplets = sum((Counter({d: 15 - 2 * k}) for k, d in enumerate(dimensions)), Counter())
    measure("Heisenberg bonds, 14 sites", lattices.heisenberg_bonds(14), multiplets, 8)
    network = lattices.network_with_motifs(np.random.default_rng(0), 78_000, 8_000)
    measure("network with 8,000 motifs", [network], Counter({1: 12_000, 88_000: 1}), 4, False)
    if data:
        grid = read_set(data / "blocks" / "net_uspower4941_edges.npz")
        expected = Counter({1: 381, 2: 33, 3: 6, 4: 1, 6: 1, 4466: 1})
        measure("US power grid", grid, expected, 0)
