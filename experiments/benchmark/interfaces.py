"""Each traceable feature on a small input, through a plain call, jit, vmap and grad."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.timing import compiled, header, row, seconds
from experiments.problems import symmetric_blocks
from rvsd_jax.applications import examples

BATCH = 32


def features() -> dict[str, tuple[Callable[[Any], Any], Any]]:
    key, rng = jax.random.key(1), np.random.default_rng(1)
    operators = rv.planted(key, (2, 3, 5), kappa=5, noise=1e-4).operators
    table = rng.normal(size=(301, 37)) / np.arange(1, 38)
    points = examples.points_on_subspaces(key, (2, 3), 7, 41, 10.0, float)[0]
    cube = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(n, 4)) for n in (11, 13, 7)))
    samples = examples.mixture_samples(key, "spherical", 7, 3, 5003, float)[0]
    return {
        "decompose": (lambda x: rv.decompose(x, 3).u_basis, operators),
        "block_diagonalize": (
            lambda x: rv.block_diagonalize(x, sizes=(3, 7)).basis,
            symmetric_blocks(rng, (3, 7), 5, 1e-4),
        ),
        "svd": (lambda x: rv.svd(x, 5).u, table),
        "pca": (lambda x: rv.pca(x, 5).components, table),
        "cur": (lambda x: rv.cur(x, 5).u, table),
        "cluster_subspaces": (
            lambda x: rv.cluster_subspaces(x, dims=(2, 3), polish=False).bases[0],
            points,
        ),
        "cp": (lambda x: rv.cp(x, 4).factors[0], cube),
        "gaussian_mixture": (
            lambda x: rv.gaussian_mixture(x, 3, model="spherical", polish=False).means,
            samples,
        ),
    }


def main() -> None:
    columns = "plain", "jit", f"vmap of {BATCH}, each", "grad", "compile s", "grad compile s"
    header("Milliseconds through each interface", "feature", *columns)
    for name, (function, x) in features().items():
        x, batch = jnp.asarray(x), jnp.stack([x] * BATCH)
        forward, mapped = compiled(function, x), compiled(jax.vmap(function), batch)
        backward = compiled(jax.grad(lambda x, f=function: jnp.sum(jnp.sin(f(x)))), x)
        jax.block_until_ready(function(x))
        times = [seconds(f, x, budget=0.5) for f in (function, forward.call, backward.call)]
        times.insert(2, seconds(mapped.call, batch, budget=0.5) / BATCH)
        row(name, *(1e3 * t for t in times), forward.seconds, backward.seconds)
