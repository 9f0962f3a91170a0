"""Where users wait for ``decompose``: batches, hard trials, first calls, large problems, sweeps.

The code was profiled on the batches here, so they are not held out.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rvsd_jax as rv
from experiments.benchmark import core
from experiments.benchmark.baselines import dense_null_space
from experiments.benchmark.commands import timed
from experiments.benchmark.core import METHODS, error, plant, plant_batch
from experiments.benchmark.timing import best_threads, compiled, header, row, run_python, seconds

SMALL = (1, 4, 4)
_TRIALS, _BUDGET = 1000, 0.6
_FIRST_CALL = """
import time, jax, numpy as np
import rvsd_jax as rv
jax.config.update("jax_enable_x64", True)
operators, decompose, key = jax.device_put(np.load("b.npy")), rv.decompose, jax.random.key(1)
calls = lambda b: decompose(b, 3), lambda b: decompose(b, 3, key=key)
times = []
for call in (*calls, jax.jit(calls[0])):
    if len(times) == 2:
        jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(call(operators))
    times.append(time.perf_counter() - start)
np.save("times.npy", times)
"""


def _median_error(found: rv.Decomposition, truth: rv.Instance, sample: int = 50) -> float:
    """By plain calls, which compile sooner than a batch."""
    found, truth = jax.device_get((found, truth))
    trials = (jax.tree.map(lambda x, k=k: x[k], (found, truth)) for k in range(sample))
    return np.nanmedian([error(*trial) for trial in trials])


def batches() -> dict[str, Any]:
    """Returns the programs for the smallest blocks."""
    columns = "µs a trial", "SciPy µs", "ratio", "error", "ok", "compile s", "MB"
    header("jit(vmap(decompose)) on one device", "blocks", "m", "trials", "method", *columns)
    programs = {}
    for dims, m, size in ((SMALL, 5, _TRIALS), ((3, 4, 6), 7, 400), ((3, 5, 7, 9), 6, 64)):
        truth = plant_batch(dims, m, size)
        first = np.asarray(truth.operators[0])
        peer = best_threads(dense_null_space, first, len(dims), budget=_BUDGET)
        for method in METHODS:
            solve = jax.vmap(partial(rv.decompose, num_blocks=len(dims), method=method))
            call, *costs = compiled(solve, truth.operators)
            each = seconds(call, truth.operators, budget=_BUDGET) / size
            found = call(truth.operators)
            quality = _median_error(found, truth), f"{np.mean(found.ok):.1%}"
            row(dims, m, size, method, each * 1e6, peer * 1e6, peer / each, *quality, *costs)
            programs.setdefault(method, call)
    return programs


def beside_the_batch(programs: dict[str, Any]) -> None:
    header(f"The batch of {SMALL} in other ways", "what", "method", "ms", "beside", "ms", "ratio")
    easy = plant_batch(SMALL, 5, _TRIALS).operators
    bare = {name: seconds(call, easy, budget=_BUDGET) for name, call in programs.items()}

    def report(what: str, method: str, taken: float, beside: str, other: float) -> None:
        row(what, method, 1e3 * taken, beside, 1e3 * other, taken / other)

    keys = jax.random.split(jax.random.key(1), _TRIALS // 100)
    hard = jax.vmap(lambda key: plant(key, SMALL, 5, noise=0.1).operators)(keys)
    one = compiled(partial(rv.decompose, num_blocks=3), hard[0]).call
    parts = 0.99 * bare["refined"] + sum(seconds(one, x, budget=0.05) for x in hard)
    mixed = seconds(programs["refined"], easy.at[::100].set(hard), budget=_BUDGET)
    report("1% of the trials at 10% noise", "refined", mixed, "the sum of its parts", parts)

    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("trials",)), jax.P("trials")
    spread = jax.device_put(easy, jax.NamedSharding(mesh, spec))
    solve = jax.vmap(partial(rv.decompose, num_blocks=3))
    sharded = jax.shard_map(solve, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    across = seconds(compiled(sharded, spread).call, spread, budget=_BUDGET)
    report("one device", "refined", bare["refined"], f"{mesh.size} devices", across)

    for method in METHODS[1:]:

        def loss(b: jax.Array, method: Any = method) -> jax.Array:
            return jnp.sum(rv.decompose(b, 3, method=method).u_projectors[0] ** 2)

        backward = seconds(compiled(jax.vmap(jax.grad(loss)), easy).call, easy, budget=_BUDGET)
        report("a gradient", method, backward, "the call", bare[method])

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "c.toml").write_text(
            f"trials = 100000\n[grid]\ndims = {list(SMALL)}\nkappa = 10\nnoise = 1e-4\n"
        )
        cold, warm = (timed(folder, "sweep", "c.toml", "--quiet", "--out", x)[0] for x in "ab")
    for cache, taken in (("cold", cold), ("warm", warm)):
        what = f"100,000 trials on {mesh.size} devices"
        report(what, "refined", across * 10**5 / _TRIALS, f"a sweep, {cache} cache", taken)


def first_calls() -> None:
    header("Seconds in a new process", "task", "first call", "with another key", "under jit")
    with tempfile.TemporaryDirectory() as folder:
        for dims in ((2, 3, 5), (11, 19, 31)):
            np.save(Path(folder, "b.npy"), plant(jax.random.key(2027), dims, 5).operators)
            run_python(folder, "-c", _FIRST_CALL)
            row(f"`decompose`, {dims}", *np.load(Path(folder, "times.npy")))
        demo = Path(__file__).parents[2] / "configs" / "noise.toml"
        row("`make demo`", timed(folder, "sweep", str(demo), "--quiet", "--out", "demo")[0], "", "")


def heavy_noise(trials: int = 10) -> None:
    columns = "noise", "within 0.5 and ok", "ok but beyond 0.5", "median error", "median s"
    header(f"The default on blocks (10, 20, 30), m = 5, κ = 10, {trials} trials", *columns)
    for noise in (0.05, 0.1):
        outcomes = []
        for seed in range(trials):
            truth = plant(jax.random.key(2027 + seed), (10, 20, 30), 5, noise=noise)
            start = time.perf_counter()
            found = jax.block_until_ready(rv.decompose(truth.operators, 3, check=False))
            taken = time.perf_counter() - start
            outcomes.append((found.ok, rv.match_blocks(found, truth).distances.max(), taken))
        ok, distance, taken = map(np.array, zip(*outcomes, strict=True))
        counts = (int(np.sum(ok & x)) for x in (distance < 0.5, distance >= 0.5))
        row(noise, *counts, np.median(distance), np.median(taken))


def main() -> None:
    beside_the_batch(batches())
    first_calls()
    core.single((1024,), METHODS[2:])
    core.awkward("m = 200")
    heavy_noise()
