"""Time clustering, CP and Gaussian mixtures beside TensorLy and scikit-learn."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.io
import tensorly
from tensorly.decomposition import parafac

import rvsd_jax as rv
from experiments.benchmark.baselines import sklearn_mixture
from experiments.benchmark.timing import compare, comparison_header, header, peak_megabytes, row
from experiments.problems import percent_misclassified


def fit_error(tensor: np.ndarray, known: np.ndarray, found: Any) -> float:
    misfit = tensorly.cp_to_tensor(tuple(found)) - tensor
    return np.linalg.norm(misfit[known]) / np.linalg.norm(tensor[known])


def time_cp(name: str, tensor: np.ndarray, rank: int) -> None:
    """TensorLy runs with line search, and stops as soon as it is within 0.1% of our fit."""
    known = ~np.isnan(tensor)
    error = partial(fit_error, tensor, known)
    peer_name, peer = "parafac, line search", None
    if known.all():
        goal = 1.001 * error(rv.cp(tensor, rank))
        jax.clear_caches()
        stop = {"callback": lambda _, residual: bool(residual <= goal), "return_errors": True}
        peer = lambda x: parafac(x, rank, 5000, linesearch=True, tol=1e-14, **stop)[0]  # noqa: E731
    else:
        peer_name, options = "best of 5 parafac", {"mask": known, "init": "random", "tol": 1e-9}

        def peer(x: np.ndarray) -> Any:
            fits = (
                parafac(np.nan_to_num(x), rank, 500, random_state=k, **options) for k in range(5)
            )
            return min(fits, key=error)

    compare(name, partial(rv.cp, rank=rank), tensor, peer_name, peer, lambda x: f"{error(x):.6f}")


def collinear_tensor(seed: int) -> np.ndarray:
    return np.asarray(rv.planted_tensor(seed, (50,) * 3, 10, cosine=0.9, noise=1e-3).tensor)


def time_mixture(family: str, n: int, count: int) -> None:
    x = np.asarray(rv.planted_mixture(0, count, n, 10**5, model=family).samples)
    kind = "spherical" if family == "spherical" else "full"
    compare(
        f"mixture, {family}, n = {n}, s = {count}",
        partial(rv.gaussian_mixture, num_components=count, model=family),
        x,
        "GaussianMixture(n_init=10)",
        partial(sklearn_mixture, count=count, kind=kind),
        lambda found: f"{-found.log_likelihood:.4f}",
        lambda found: f"{-found.score(x):.4f}",
    )


def time_clustering(name: str, tasks: list[tuple[np.ndarray, np.ndarray]]) -> None:
    with peak_megabytes() as memory:
        start, errors = time.perf_counter(), []
        for points, labels in tasks:
            labels = np.unique(labels, return_inverse=True)[1].ravel()
            found = rv.cluster_subspaces(points, labels.max() + 1)
            errors.append(percent_misclassified(found.labels, labels))
    row(name, np.mean(errors), time.perf_counter() - start, memory[0])


def main(data: Path | None) -> None:
    header("Subspace clustering, first call included", "data", "% misclassified", "s", "MB")
    for each in (20_000, 200_000):
        x = rv.planted_subspaces(jax.random.key(0), (4,) * 5, 30, each).points
        x = np.asarray(x) + 0.01 * np.random.default_rng(0).normal(size=x.shape)
        time_clustering(f"{len(x):,} points, 5 × 4 in R³⁰", [(x, np.arange(len(x)) // each)])
    if data:
        motions = np.load(data / "motion" / "hopkins_half.npz")
        names = [x.removesuffix(".points") for x in motions if x.endswith(".points")]
        time_clustering(
            "Hopkins155, 79 sequences",
            [(motions[f"{x}.points"], motions[f"{x}.labels"]) for x in names],
        )
        faces = scipy.io.loadmat(data / "faces" / "yaleb10.mat")["obj"][0, 0]
        time_clustering("Yale B, 10 people", [(faces["X"].T, faces["cids"])])

    comparison_header("The error is the relative fit, or minus the mean log-likelihood")
    time_cp("cp, 50³, rank 10, cosine 0.9", collinear_tensor(0), 10)
    kinetic = tensorly.datasets.load_kinetic()
    time_cp(
        "cp, kinetic, rank 4", np.where(kinetic.missing_values_position, np.nan, kinetic.tensor), 4
    )
    for name, rank in (("claus", 3), ("sugar", 4)) if data else ():
        time_cp(
            f"cp, {name}, rank {rank}",
            scipy.io.loadmat(data / "tensors" / f"{name}.mat")["X"],
            rank,
        )
    for case in (
        ("spherical", 10, 3),
        ("spherical", 20, 8),
        ("zero_mean", 14, 5),
        ("low_rank", 14, 5),
    ):
        time_mixture(*case)
