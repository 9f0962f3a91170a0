"""Time ``decompose`` beside SciPy: ``python -m experiments.benchmark [SECTION ...]``.

Every problem is planted in float64 with κ = 10 and noise 1e-4. "Error" is the distance of the
worst U_j over the noise, as a median in batches.
"""

import argparse
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

import rvsd_jax as rv
from experiments.baselines import dense_null_space, sparse_null_space
from experiments.timing import best_threads, compiled, describe_machine, header, row, seconds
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


def batched(size: int = 512) -> None:
    columns = "blocks", "m", "method", "µs a trial", "SciPy µs", "ratio", "error", "compile s", "MB"
    header(f"jit(vmap(decompose)) over {size} trials", *columns)
    for dims, m in (((3, 3, 3), 5), ((4, 4, 4), 5), ((6, 6, 6, 6), 6)):
        truth = plant_batch(dims, m, size)
        peer = best_threads(dense_null_space, np.asarray(truth.operators[0]), len(dims))
        for method in METHODS:
            solve = jax.vmap(partial(rv.decompose, num_blocks=len(dims), method=method))
            call, compiling, memory = compiled(solve, truth.operators)
            each = seconds(call, truth.operators, budget=3) / size
            median = jnp.nanmedian(jax.vmap(error)(call(truth.operators), truth))
            row(dims, m, method, each * 1e6, peer * 1e6, peer / each, median, compiling, memory)


def single(sizes: tuple[int, ...] = (64, 128, 256, 1024)) -> None:
    columns = "n", "method", "s", "eigsh s", "ratio", "products", "error", "compile s", "MB"
    header("One problem, m = 6, 8 blocks of unknown size (median of 3 problems)", *columns)
    for n in sizes:
        truths = [plant(jax.random.key(2027 + i), (n // 8,) * 8, 6) for i in range(3)]
        square = truths[0].operators[0]
        product = seconds(jax.jit(jnp.matmul), square, square)
        peer = (
            best_threads(sparse_null_space, np.asarray(truths[0].operators), 8)
            if n <= 128
            else None
        )
        for method in (m for m in METHODS if m != "published"):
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
    columns = "blocks", "batch", "method", "forward ms", "gradient ms", "ratio", "compile s"
    header("The gradient of a loss on the projectors", *columns)
    for dims, size in (((3, 3, 3), 512), ((6, 6, 6, 6), 1), ((16,) * 8, 1)):
        operators = plant_batch(dims, 6, size).operators
        for method in METHODS if sum(dims) < 100 else METHODS[1:]:

            def loss(b: jax.Array, dims: Any = dims, method: Any = method) -> jax.Array:
                return jnp.sum(rv.decompose(b, dims=dims, method=method).u_projectors[0] ** 2)

            over, data = (jax.vmap, operators) if size > 1 else (lambda f: f, operators[0])
            forward, backward = compiled(over(loss), data), compiled(over(jax.grad(loss)), data)
            times = [1e3 * seconds(x.call, data) for x in (forward, backward)]
            row(
                f"{len(dims)} × {dims[0]}",
                size,
                method,
                *times,
                times[1] / times[0],
                backward.seconds,
            )


def compiling() -> None:
    header("Seconds to trace and compile, blocks (3, 3, 3)", "m", "batch", *METHODS)
    for m, size in ((5, 64), (5, 4096), (200, 64)):
        shape = jax.ShapeDtypeStruct((size, m, 9, 9), float)
        solvers = [jax.vmap(partial(rv.decompose, num_blocks=3, method=x)) for x in METHODS]
        row(m, size, *(compiled(solve, shape).seconds for solve in solvers))


SECTIONS = {f.__name__: f for f in (batched, single, gradients, compiling)}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or list(SECTIONS)
    describe_machine()
    for name in chosen:
        SECTIONS[name]()
