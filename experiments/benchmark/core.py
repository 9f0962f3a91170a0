"""Time ``decompose`` beside SciPy.

Every problem is planted in float64 with κ = 10 and noise 1e-4. "Error" is the distance of the
worst U_j over the noise, as a median in batches.
"""

from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.baselines import dense_null_space, sparse_null_space
from experiments.benchmark.timing import (
    best_threads,
    compare,
    comparison_header,
    compiled,
    header,
    row,
    seconds,
)
from rvsd_jax.core.options import Method

NOISE = 1e-4
METHODS = get_args(Method)
plant = partial(rv.planted, kappa=10, noise=NOISE)


def plant_batch(dims: tuple[int, ...], m: int, size: int) -> rv.Instance:
    return jax.vmap(lambda key: plant(key, dims, m))(jax.random.split(jax.random.key(2027), size))


def error(result: rv.Decomposition, truth: rv.Instance) -> jax.Array:
    return rv.match_blocks(result, truth).distances.max() / NOISE


def keeping(results: list[Any], call: Any, *args: Any) -> None:
    results.append(jax.block_until_ready(call(*args)))


def single(sizes: tuple[int, ...] = (128, 256), methods: Any = METHODS[1:]) -> None:
    columns = "n", "method", "s", "eigsh s", "ratio", "products", "error", "compile s", "MB"
    header(
        "One problem, m = 6, 8 blocks of unknown size (median of 3 problems; one at n = 1024)",
        *columns,
    )
    for n in sizes:
        truths = [
            plant(jax.random.key(2027 + i), (n // 8,) * 8, 6) for i in range(3 if n < 1000 else 1)
        ]
        square = jax.block_until_ready(truths)[0].operators[0]
        product = seconds(jax.jit(jnp.matmul), square, square)
        peer = (
            best_threads(sparse_null_space, np.asarray(truths[0].operators), 8)
            if n <= 128
            else None
        )
        for method in methods:
            solve = partial(rv.decompose, num_blocks=8, method=method)
            call, compiling, memory = compiled(solve, truths[0].operators)
            times, errors = [], []
            for truth in truths:
                latest: list[Any] = []
                times.append(seconds(keeping, latest, call, truth.operators))
                errors.append(error(latest[-1], truth))
            each = np.median(times)
            versus = ("", "") if peer is None else (peer, peer / each)
            row(n, method, each, *versus, each / product, max(errors), compiling, memory)


def gradients() -> None:
    columns = "blocks", "method", "forward ms", "gradient ms", "ratio", "compile s"
    header("The gradient of a loss on the projectors", *columns)
    for dims in ((6,) * 4, (16,) * 8):
        data = plant(jax.random.key(2027), dims, 6).operators
        for method in METHODS if sum(dims) < 100 else METHODS[1:]:

            def loss(b: jax.Array, dims: Any = dims, method: Any = method) -> jax.Array:
                return jnp.sum(rv.decompose(b, dims=dims, method=method).u_projectors[0] ** 2)

            forward, backward = compiled(loss, data), compiled(jax.grad(loss), data)
            times = [1e3 * seconds(x.call, data) for x in (forward, backward)]
            row(f"{len(dims)} × {dims[0]}", method, *times, times[1] / times[0], backward.seconds)


def awkward(only: str = "") -> None:
    comparison_header(
        "Plain calls on inputs that nothing was tuned to; the peer finds A's null space"
    )
    cases = (
        ("odd sizes (5, 7, 11)", (5, 7, 11), 5, "float64"),
        ("m = 2, 19 blocks of 1", (1,) * 19, 2, "float64"),
        ("m = 200, (4, 6, 7)", (4, 6, 7), 200, "float64"),
        ("unequal (1, 2, 37)", (1, 2, 37), 5, "float64"),
        ("float32 (7, 9, 13)", (7, 9, 13), 5, "float32"),
        ("complex (4, 6, 9)", (4, 6, 9), 5, "complex128"),
        ("100 blocks of 1", (1,) * 100, 6, "float64"),
    )
    for name, dims, m, dtype in (case for case in cases if only in case[0]):
        truth, count = plant(jax.random.key(7), dims, m, dtype=dtype), len(dims)
        # ARPACK takes many minutes over 100 close values, so it is asked for only one.
        dense = len(truth.u_basis) < 50
        compare(
            name,
            partial(rv.decompose, num_blocks=count),
            np.asarray(truth.operators),
            "eigh" if dense else "eigsh, 1 vector",
            partial(dense_null_space, count=count)
            if dense
            else partial(sparse_null_space, count=1, tol=1e-6),
            partial(error, truth=truth),
            lambda _: "",
        )
