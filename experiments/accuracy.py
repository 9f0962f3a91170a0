"""How often each promise holds on seeded trials: ``python -m experiments.accuracy [STUDY ...]``."""

import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.baselines import sklearn_mixture
from experiments.benchmark.tensors import collinear_tensor
from experiments.benchmark.timing import header, row


def percent(holds: np.ndarray) -> str:
    return f"{100 * np.mean(holds):.1f}%"


def sweep(trials: int, metrics: list[str], **grid: object) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        config = {"trials": trials, "seed": 2027, "metrics": metrics, "grid": grid}
        table = rv.run_sweep(config, folder, progress=False).trials
    return {name: table[name].to_numpy() for name in table.column_names}


def status() -> None:
    columns = "ok", "ok but beyond 0.5", "within 0.02 and ok"
    header(
        "1,000 trials each, κ from 1 to 1000, noise from 1e-12 to 1", "dtype", "method", *columns
    )
    kappas, noises = 10 ** np.random.default_rng(0).uniform([0, -12], [3, 0], (1000, 2)).T

    def trial(dtype: str, method: str, key: jax.Array, kappa: float, noise: float) -> tuple:
        truth = rv.planted(key, (3, 3, 3), kappa=kappa, noise=noise, dtype=dtype)
        out = rv.decompose(truth.operators, 3, method=method, check=False)
        return out.ok, jnp.nan_to_num(rv.match_blocks(out, truth).distances.max(), nan=1)

    for dtype in ("float32", "float64"):
        order = np.argsort(kappas**2 * (noises + np.finfo(dtype).eps))
        for method in ("published", "spectral", "refined"):
            keys, run = jax.random.split(jax.random.key(0), 1000), partial(trial, dtype, method)
            ok, error = map(np.asarray, jax.jit(jax.vmap(run))(keys, kappas[order], noises[order]))
            row(dtype, method, percent(ok), percent(error[ok] > 0.5), percent(ok[error < 0.02]))


def refined() -> None:
    columns = "median / Cramér–Rao", "estimate within 2×", "exact error / (κ² ε)"
    header("200 trials at noise 1e-5 (float64) and at 0", "blocks", "dtype", "κ", *columns)
    for dims, dtype in (
        ("3,3,3", "float64"),
        ("3,3,3", "float32"),
        ("2x3,4x3,3x4", "float64"),
        ("6,6,6,6", "float64"),
    ):
        found = sweep(
            200,
            ["cramer_rao", "estimate"],
            dims=dims,
            dtype=dtype,
            kappa=[1, 10, 100],
            noise=[0, 1e-5],
        )
        for kappa in (1, 10, 100):
            exact, noisy = ((found["kappa"] == kappa) & (found["noise"] == x) for x in (0, 1e-5))
            ratio = np.median(found["error"][noisy]) / np.median(found["cramer_rao"][noisy])
            close = np.abs(np.log2(found["estimate"] / found["error"]))[noisy & found["ok"]] < 1
            rounding = found["error"][exact].max() / kappa**2 / np.finfo(dtype).eps
            row(dims, dtype, kappa, ratio, percent(close), rounding)


def weights() -> None:
    header("One operator in units 100 times as large, 200 trials", "weights", "error", "within 2×")
    units = jnp.array([100.0, 1, 1, 1, 1])

    @jax.jit
    @partial(jax.vmap, in_axes=(0, None))
    def trial(key: jax.Array, given: jax.Array) -> tuple:
        truth = rv.planted(key, (3, 3, 3), kappa=10, noise=1e-5)
        operators = truth.operators * units[:, None, None]
        out = rv.decompose(operators, 3, weights=given, check=False)
        return rv.match_blocks(out, truth).distances.max(), rv.error_estimate(operators, out).max()

    for name, given in (("equal", units / units), ("1 / units", 1 / units)):
        error, estimate = trial(jax.random.split(jax.random.key(2027), 200), given)
        row(name, np.median(error), percent(np.abs(np.log2(estimate / error)) < 1))


def breaking() -> None:
    header("Worst block within 0.7, 300 trials", "κ", "noise", "published", "spectral", "refined")
    for kappa, noise in ((10, 0.1), (100, 0.01)):
        found = sweep(
            300, [], kappa=kappa, noise=noise, method=["published", "spectral", "refined"]
        )
        row(kappa, noise, *map(percent, found["error"].reshape(3, -1) < 0.7))


def bounds() -> None:
    columns = (
        "trials",
        "applies",
        "violations",
        "below 1 at noise 1e-7",
        "median bound / error at 1e-9",
    )
    header("The chain: all κ and noise, then κ = 10", "noise kind", *columns)
    for kind, trials, extra in (
        ("gaussian", 900, 0),
        ("worst", 600, 0),
        ("sparse", 300, 0),
        ("subspace", 60, 2),
    ):
        levels = [0, *np.geomspace(1e-15, 1e-6, 19).round(20)]
        found = sweep(
            trials,
            ["bound"],
            method="published",
            noise_kind=kind,
            extra_dims=extra,
            kappa=[1, 3, 10, 30],
            noise=levels,
        )
        applies, broken = found["applies"], found["error"] > found["bound"]
        for link in ("operator", "null_space", "projectors"):
            broken |= found[link] > found[f"{link}_bound"]
        high, low = (
            (found["kappa"] == 10) & np.isclose(found["noise"], x, 1e-3, 0) for x in (1e-7, 1e-9)
        )
        row(
            kind,
            len(applies),
            int(applies.sum()),
            int(sum(broken & applies)),
            percent(found["bound"][high] < 1),
            np.median(found["bound"][low] / found["error"][low]),
        )


def applications() -> None:
    header("Success of the default", "problem", "trials", "success")
    fits = [rv.cp(collinear_tensor(seed), 10, check=False).residual < 1e-3 for seed in range(100)]
    row("cp, 50³, rank 10, cosine 0.9: fit below the noise", 100, percent(fits))
    for family in ("spherical", "zero_mean", "low_rank"):
        reached = []
        for seed, (n, count) in enumerate([(10, 3), (12, 4), (14, 5)] * 2 + [(20, 8)]):
            x = np.asarray(rv.planted_mixture(seed, count, n, 10**5, model=family).samples)
            kind = "spherical" if family == "spherical" else "full"
            peer = sklearn_mixture(x, count, kind)
            found = rv.gaussian_mixture(x, count, model=family)
            reached.append(found.log_likelihood >= peer.score(x) - 1e-5)
        row(f"mixture, {family}: reaches 10 restarts of EM", len(reached), percent(reached))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    studies = {f.__name__: f for f in (status, refined, weights, breaking, bounds, applications)}
    for name in sys.argv[1:] or studies:
        studies[name]()
        jax.clear_caches()
