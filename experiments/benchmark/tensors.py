"""Time CP beside TensorLy, which gets the quickest of its settings and stops at our fit."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.io
import tensorly
from tensorly.decomposition import non_negative_parafac, non_negative_parafac_hals, parafac

import rvsd_jax as rv
from experiments.benchmark.timing import compare, comparison_header

PATIENCE = 5.0
"""CPU seconds after which a setting that has not reached the fit is given up."""
STRIDE = 5
"""Iterations between two looks at the fit."""


class Setting(NamedTuple):
    """A run of TensorLy, the seconds that it took, and its error."""

    name: str
    run: Callable[[Any], Any]
    seconds: float
    error: float


def fit_error(tensor: np.ndarray, found: Any) -> float:
    misfit = tensorly.cp_to_tensor(tuple(jax.device_get(tuple(found)))) - tensor
    return float(np.sqrt(np.nansum(misfit**2) / np.nansum(tensor**2)))


def least_squares(tensor: np.ndarray, rank: int, goal: float) -> Iterator[Setting]:
    """ALS from either start, with and without line search."""
    known, filled = ~np.isnan(tensor), np.nan_to_num(tensor)
    common = {"mask": None if known.all() else known, "random_state": 0, "tol": 1e-14}

    def tuned(init: str, linesearch: bool) -> Setting:
        fit = partial(parafac, filled, rank, init=init, linesearch=linesearch, **common)
        errors, deadline = [], time.process_time() + PATIENCE

        def reached(found: Any, _: float) -> bool:
            errors.append(fit_error(tensor, found))
            return errors[-1] <= goal or time.process_time() > deadline

        fit(n_iter_max=10**5, callback=reached, return_errors=True)
        run, start = partial(fit, n_iter_max=max(len(errors) - 1, 1)), time.process_time()
        found = run()
        name = f"parafac, {init}{', line search' * linesearch}"
        return Setting(name, lambda _: run(), time.process_time() - start, fit_error(tensor, found))

    return (tuned(init, search) for init in ("svd", "random") for search in (False, True))


def nonnegative(tensor: np.ndarray, rank: int, goal: float) -> Iterator[Setting]:
    """Multiplicative updates, and HALS, which takes no mask and so gets the gaps filled in."""
    known, filled = ~np.isnan(tensor), np.nan_to_num(tensor)

    def updates(init: Any) -> Any:
        options = {"mask": None if known.all() else known, "tol": 0, "random_state": 0}
        return non_negative_parafac(np.maximum(filled, 0), rank, STRIDE, init, **options)

    def hals(init: Any) -> Any:
        for _ in range(STRIDE):
            guess = filled if isinstance(init, str) else tensorly.cp_to_tensor(init)
            whole = np.where(known, filled, guess)
            init = non_negative_parafac_hals(whole, rank, 1, init, tol=0, random_state=0)
        return init

    def tuned(advance: Callable[[Any], Any], init: str) -> Setting:
        found, strides, seconds, error = init, 0, 0.0, np.inf
        while error > goal and seconds < PATIENCE:
            start = time.process_time()
            found, strides = advance(found), strides + 1
            seconds, error = seconds + time.process_time() - start, fit_error(tensor, found)

        def run(_: Any) -> Any:
            found = init
            for _ in range(strides):
                found = advance(found)
            return found

        return Setting(f"nonnegative {advance.__name__}, {init}", run, seconds, error)

    return (tuned(advance, init) for advance in (updates, hals) for init in ("svd", "random"))


def best_setting(tensor: np.ndarray, rank: int, positive: bool, error: float) -> Setting:
    """The quickest to come within 0.1% of this error, or else the one that comes nearest."""
    goal = 1.001 * error
    settings = (nonnegative if positive else least_squares)(tensor, rank, goal)
    return min(settings, key=lambda x: (max(np.nan_to_num(x.error, nan=np.inf), goal), x.seconds))


def collinear_tensor(seed: int) -> np.ndarray:
    return np.asarray(rv.planted_tensor(seed, (50,) * 3, 10, cosine=0.9, noise=1e-3).tensor)


def problems(data: Path | None) -> Iterator[tuple[str, np.ndarray, int, bool]]:
    """A name, a tensor, its rank, and whether the factors are to be nonnegative."""
    yield "50³, cosine 0.9", collinear_tensor(0), 10, False
    kinetic = tensorly.datasets.load_kinetic()
    yield "kinetic", np.where(kinetic.missing_values_position, np.nan, kinetic.tensor), 4, False
    if data:
        dorrit = np.load(data / "tensors" / "dorrit.npz")
        emission, excitation = dorrit["em"][:, None].astype(float), dorrit["ex"].astype(float)
        scatter = (emission < excitation + 12) | (emission > 2 * excitation - 12)
        claus, sugar = (
            scipy.io.loadmat(data / "tensors" / f"{name}.mat")["X"] for name in ("claus", "sugar")
        )
        masked = np.where(scatter, np.nan, dorrit["X"][dorrit["included"]])
        for positive in (False, True):
            yield "claus", claus, 3, positive
            yield "dorrit", masked, 4, positive
            yield "sugar", sugar, 4, positive


def time_cp(name: str, tensor: np.ndarray, rank: int, positive: bool) -> None:
    ours, error = partial(rv.cp, rank=rank, nonnegative=positive), partial(fit_error, tensor)
    peer = best_setting(tensor, rank, positive, error(ours(tensor)))
    jax.clear_caches()
    task, shown = f"{name}, rank {rank}{', nonnegative' * positive}", lambda x: f"{error(x):.6f}"
    compare(task, ours, tensor, peer.name, peer.run, shown)
    if np.isnan(tensor).any() and not positive:
        options = {"mask": ~np.isnan(tensor), "linesearch": True}
        one_run = partial(parafac, np.nan_to_num(tensor), rank, 300, **options)
        compare(f"{task}, compiled", ours, tensor, "parafac, one run", lambda _: one_run(), shown)


def main(data: Path | None) -> None:
    comparison_header("CP. The error is the relative fit")
    for problem in problems(data):
        time_cp(*problem)
