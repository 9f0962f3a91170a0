"""How sound, tight and quick the certificate is: ``python -m experiments.certificates [STUDY]``."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rvsd_jax as rv
from experiments.benchmark.timing import header, row
from experiments.conditioning import tune_blocks
from rvsd_jax.theory.models import add_noise

SHAPES = (3, 3, 3), (2, 3, 4)
LEVELS = np.array([1e-10, 1e-8, 1e-6, 1e-5, 3e-5, 1e-4, 3e-4, 6e-4, 1e-3, 2e-3])
_BATCH = 100


def error_and_bound(
    truth: rv.Instance, direction: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each block's distance from the truth, in U or in V, and its certified bound."""
    operators = add_noise(truth.clean, direction, noise)
    out = rv.decompose(operators, dims=truth.dims, check=False)
    errors = [rv.match_blocks(truth, out, side=side).distances for side in "uv"]
    return jnp.maximum(*errors), rv.certify(operators, out, noise).bound


trials = jax.jit(jax.vmap(error_and_bound))


def batched(function: Callable[..., Any], *arguments: Any) -> Any:
    """A function of batches, applied to long arguments a batch at a time."""
    count = len(jax.tree.leaves(arguments)[0])
    cuts = (slice(k, k + _BATCH) for k in range(0, count, _BATCH))
    parts = [jax.device_get(function(*jax.tree.map(itemgetter(x), arguments))) for x in cuts]
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def draw(kind: str, dims: tuple[int, ...], key: jax.Array) -> tuple[Any, ...]:
    """An instance, a direction and levels of noise, and the first-order worst case or NaN."""
    key, noise_key, hard_key = jax.random.split(key, 3)
    truth, levels, first_order = rv.planted(key, dims, kappa=10), LEVELS, jnp.nan
    direction = jax.random.normal(noise_key, truth.clean.shape)
    if kind == "nearly isomorphic":  # The noise that can be certified falls with the smoothing.
        smoothing = 10 ** jax.random.uniform(hard_key, minval=-4, maxval=-1)
        truth, levels = rv.smoothed(key, dims, smoothing=smoothing, kappa=10), smoothing * LEVELS
    if kind == "worst direction":
        found = rv.sensitivity(truth.clean, dims=dims)
        direction, first_order = found.worst_direction, found.relative
    return truth, direction, levels, first_order


def ascent(dims: tuple[int, ...], steps: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Errors and bounds at each step of Adam on the noise, which maximises their ratio."""
    key, noise_key, level_key = jax.random.split(key, 3)
    truth = rv.planted(key, dims, kappa=10)
    noise = 10 ** jax.random.uniform(level_key, minval=-6, maxval=-3)

    def loss(direction: jax.Array) -> tuple[jax.Array, Any]:
        error, bound = error_and_bound(truth, direction, noise)
        return -jnp.log(jnp.max(error / bound)), (error, bound)

    optimizer = optax.chain(optax.zero_nans(), optax.adam(optax.cosine_decay_schedule(1.0, steps)))

    def step(carry: tuple, _: None) -> tuple[tuple, Any]:
        direction, state = carry
        gradient, measured = jax.grad(loss, has_aux=True)(direction)
        update, state = optimizer.update(gradient, state)
        return (direction + update, state), measured

    start = jax.random.normal(noise_key, truth.clean.shape)
    return jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[1]


def tally(error: np.ndarray, bound: np.ndarray) -> tuple[Any, ...]:
    """Trials, how many are certified, violations, and the largest error over its bound."""
    applies = np.isfinite(bound).all(axis=-1)
    held = (error <= bound).all(axis=-1)
    closest = np.max(error[applies] / bound[applies], initial=0)
    return applies.size, int(applies.sum()), int((applies & ~held).sum()), f"{closest:.3f}"


_COLUMNS = "noise", "blocks", "trials", "certified", "violations", "largest error / bound"


def measure(kind: str, dims: tuple[int, ...], count: int, seed: int, chosen: Any) -> tuple:
    """Errors and bounds by instance, chosen level and block; and the first-order worst cases."""
    keys = jax.random.split(jax.random.key(seed), count)
    *given, levels, first_order = batched(jax.jit(jax.vmap(partial(draw, kind, dims))), keys)
    error, bound = np.stack([batched(trials, *given, x) for x in levels.T[chosen]], axis=2)
    return error, bound, first_order[:, None] * levels[:, chosen]


def soundness() -> None:
    plan = [("Gaussian", dims, 3000) for dims in SHAPES] + [("nearly isomorphic", SHAPES[0], 2000)]
    plan += [("worst direction", dims, 1000) for dims in SHAPES]
    header("The default method, m = 5, κ = 10", *_COLUMNS)
    for seed, (kind, dims, count) in enumerate(plan, 2027):
        row(kind, dims, *tally(*measure(kind, dims, count, seed, slice(None))[:2]))


def tightness() -> None:
    chosen = np.flatnonzero(np.isin(LEVELS, [1e-8, 1e-5, 1e-4, 1e-3]))
    header("300 instances at each noise", "blocks", "figure", *(f"{x:g}" for x in LEVELS[chosen]))
    for dims in SHAPES:
        error, bound = (x.max(axis=-1) for x in measure("Gaussian", dims, 300, 2035, chosen)[:2])
        row(dims, "Gaussian: below 1", *(f"{100 * x:.1f}%" for x in np.mean(bound < 1, axis=0)))
        row(dims, "Gaussian: median bound / error", *np.median(bound / error, axis=0))
        _, bound, first_order = measure("worst direction", dims, 300, 2036, chosen)
        cells = (f"{np.median(x):.2f} / {x.max():.2f}" for x in (bound.max(-1) / first_order).T)
        row(dims, "worst direction: bound / first order, median / largest", *cells)


def adversary() -> None:
    header("40 ascents of 50 steps, at noise from 1e-6 to 1e-3", *_COLUMNS)
    keys = jax.random.split(jax.random.key(2040), 40)
    for dims in SHAPES:
        found = jax.lax.map(partial(ascent, dims, 50), keys)
        row("gradient ascent", dims, *tally(*jax.device_get(found)))


def fragility(operators: jax.Array, truth: rv.Instance) -> jax.Array:
    """1 over the largest noise at which the true blocks of these operators are certified."""
    return 1 / rv.certify(operators, truth, 0.0).max_noise


def tuning() -> None:
    """Tune the blocks with the subspaces fixed, then decompose and certify fresh noisy copies."""
    levels, keys = (2e-3, 4e-3, 6e-3), jax.random.split(jax.random.key(2050), 10)
    truths = [rv.planted(key, SHAPES[0], kappa=10) for key in keys]
    found = [tune_blocks(fragility, truth, 100) for truth in truths]
    columns = "median max_noise", "least gain", *(f"certified at {x:g}" for x in levels)
    header("10 instances, 100 evaluations, 10 noisy copies of each", "blocks", *columns)
    most = 1 / np.array([[loss for loss, _ in x] for x in found])
    directions = jax.random.normal(jax.random.key(2051), (_BATCH, *truths[0].clean.shape))
    for k, name in enumerate(("as drawn", "Adam", "random search")):
        tuned = [replace(truth, clean=x[k][1]) for truth, x in zip(truths, found, strict=True)]
        batch = jax.tree.map(lambda *x: np.stack(x), *tuned * 10)
        counts = [tally(*batched(trials, batch, directions, np.full(_BATCH, x))) for x in levels]
        shares = (f"{certified - violations}%" for _, certified, violations, _ in counts)
        row(name, f"{np.median(most[:, k]):.1e}", np.min(most[:, k] / most[:, 0]), *shares)


def sizes() -> None:
    header("A plain call at κ = 10, noise 1e-6", "blocks", "first, CPU s", "next, CPU s", "bound")
    for dims in (3, 3, 3), (8,) * 8, (10, 20, 34), (32, 32), (4, 60):
        truth = rv.planted(jax.random.key(0), dims, kappa=10, noise=1e-6)
        times = []
        for _ in range(2):
            start = time.process_time()
            bound = float(rv.certify(truth.operators, truth, 1e-6).bound.max())
            times.append(f"{time.process_time() - start:.3g}")
        row(dims, *times, f"{bound:.1e}")
        jax.clear_caches()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    studies = {f.__name__: f for f in (soundness, tightness, adversary, tuning, sizes)}
    for name in sys.argv[1:] or studies:
        studies[name]()
        jax.clear_caches()
