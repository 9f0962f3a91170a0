"""Time clustering, and Gaussian mixtures beside scikit-learn."""

import time
from functools import partial

import jax
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.baselines import sklearn_mixture
from experiments.benchmark.timing import compare, comparison_header, header, peak_megabytes, row
from experiments.problems import percent_misclassified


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


def main() -> None:
    header("Subspace clustering, first call included", "data", "% misclassified", "s", "MB")
    for each in (20_000, 200_000):
        x = rv.planted_subspaces(jax.random.key(0), (4,) * 5, 30, each).points
        x = np.asarray(x) + 0.01 * np.random.default_rng(0).normal(size=x.shape)
        time_clustering(f"{len(x):,} points, 5 × 4 in R³⁰", [(x, np.arange(len(x)) // each)])

    comparison_header("The error is minus the mean log-likelihood")
    for case in (
        ("spherical", 10, 3),
        ("spherical", 20, 8),
        ("zero_mean", 14, 5),
        ("low_rank", 14, 5),
    ):
        time_mixture(*case)
