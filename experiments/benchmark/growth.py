"""How time and memory grow when a size is multiplied by ten, beside what docs/limits.md says."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.timing import compiled, header, row, seconds
from experiments.problems import symmetric_blocks, with_spectrum

KEY: Any = 5


def operators(n: int, m: int) -> jax.Array:
    return rv.planted(KEY, (n // 4,) * 4, m, kappa=10, noise=1e-4).operators


def points(count: int) -> np.ndarray:
    x = rv.planted_subspaces(KEY, (3,) * 4, 20, count // 4).points
    return np.asarray(x) + 0.01 * np.random.default_rng(0).normal(size=x.shape)


def cube(n: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    clean = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(k, 5)) for k in (n, 60, 50)))
    return clean + 1e-3 * rng.normal(size=clean.shape)


def on_device(function: Callable[[Any], Any], x: Any) -> tuple[float, float]:
    program = compiled(function, x := jax.device_put(x))
    return seconds(program.call, x), program.megabytes


def on_host(function: Callable[[Any], Any], x: Any) -> tuple[float, float]:
    tracemalloc.start()  # NumPy reports its arrays to it.
    function(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds(function, x), (peak + x.nbytes) / 1e6


def main() -> None:
    columns = "s", "s at 10×", "time grows", "MB", "MB at 10×", "memory grows", "stated"
    header("Ten times the size", "task", "size", *columns)
    spectral = partial(rv.decompose, num_blocks=4, method="spectral")
    refined = partial(rv.decompose, num_blocks=4)
    table = partial(with_spectrum, columns=300)
    for task, letter, size, make, function, measure, stated in (
        ("decompose, spectral", "n", 64, partial(operators, m=6), spectral, on_device, (3, 2)),
        ("decompose", "n", 64, partial(operators, m=6), refined, on_device, (3, 2)),
        ("decompose, n = 64", "m", 6, partial(operators, 64), refined, on_device, (1, 1)),
        (
            "block_diagonalize, exact",
            "n",
            200,
            lambda n: symmetric_blocks(np.random.default_rng(0), (n // 4,) * 4, 5, 0),
            rv.block_diagonalize,
            on_host,
            (3, 2),
        ),
        ("svd", "rows", 10**4, table, partial(rv.svd, rank=10), on_device, (1, 1)),
        ("pca", "rows", 10**4, table, lambda x: rv.pca(x, 10).components, on_device, (1, 1)),
        ("cur", "rows", 10**4, table, partial(rv.cur, rank=10), on_device, (1, 1)),
        ("cp", "rows", 300, cube, partial(rv.cp, rank=5), on_device, (1, 1)),
        (
            "cluster_subspaces",
            "points",
            10**5,
            points,
            partial(rv.cluster_subspaces, num_clusters=4),
            on_host,
            (1, 1),
        ),
        (
            "gaussian_mixture",
            "samples",
            10**5,
            lambda count: rv.planted_mixture(KEY, 4, 10, count).samples,
            partial(rv.gaussian_mixture, num_components=4, model="spherical"),
            on_device,
            (1, 1),
        ),
    ):
        times, memory = zip(*(measure(function, make(k * size)) for k in (1, 10)), strict=True)
        cells = [y for x in (times, memory) for y in (*x, x[1] / x[0])]
        row(task, f"{letter} = {size:,}", *cells, " and ".join(f"{10**k:,}" for k in stated))
