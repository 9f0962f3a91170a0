"""Time SVD, PCA and CUR beside their peers."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import scipy.io
from sklearn.decomposition import PCA
from sklearn.utils.extmath import randomized_svd

import rvsd_jax as rv
from experiments.benchmark import baselines
from experiments.benchmark.timing import best_threads, compare, comparison_header
from experiments.problems import with_spectrum


def time_svd(name: str, a: np.ndarray) -> None:
    optimal = np.linalg.eigvalsh(a.T @ a)[:-20].sum()

    def excess(found: tuple) -> float:
        return abs((np.linalg.norm(a) ** 2 - np.sum(np.asarray(found[1]) ** 2)) / optimal - 1)

    peer = partial(randomized_svd, n_components=20, random_state=0)
    compare(f"svd, rank 20, {name}", partial(rv.svd, rank=20), a, "randomized_svd", peer, excess)


def time_pca(name: str, x: np.ndarray, solvers: list[str]) -> None:
    true = np.linalg.eigvalsh(np.cov(x.T))[:-11:-1]

    def fit(solver: str, x: np.ndarray) -> np.ndarray:
        return baselines.sklearn_pca(x, 10, solver).explained_variance_

    best = min(solvers, key=lambda solver: best_threads(fit, solver, x))
    compare(
        f"pca, rank 10, {name}",
        lambda x: rv.pca(x, 10).explained_variance,
        x,
        f"PCA({best})",
        partial(fit, best),
        lambda found: np.abs(found / true - 1).max(),
    )


def time_batch() -> None:
    x = np.random.default_rng(0).normal(size=(1000, 100, 10))
    true = np.linalg.svd(x - x.mean(axis=1, keepdims=True), compute_uv=False)[:, :3] ** 2 / 99
    compare(
        "pca, 1,000 of 100 × 10",
        jax.jit(jax.vmap(lambda x: rv.pca(x, 3).explained_variance)),
        x,
        "PCA in a loop",
        lambda x: np.array([PCA(3).fit(one).explained_variance_ for one in x]),
        lambda found: np.abs(found / true - 1).max(),
    )


def time_cur(name: str, a: np.ndarray) -> None:
    optimal = np.linalg.norm(np.linalg.svd(a, compute_uv=False)[20:])
    compare(
        f"cur, 20 × 20, {name}",
        partial(rv.cur, rank=20),
        a,
        "scikit-matter",
        partial(baselines.skmatter_cur, rank=20),
        lambda found: np.linalg.norm(a - found.approximation) / optimal,
        lambda found: np.linalg.norm(a - np.linalg.multi_dot(found)) / optimal,
    )


def main(data: Path | None) -> None:
    comparison_header("Dimensionality reduction")
    time_svd("20,000 × 2,000", with_spectrum(20_000, 2000))
    tall = with_spectrum(10**6, 100)
    time_pca("10⁶ × 100", tall, ["covariance_eigh"])
    time_batch()
    if data:
        a = scipy.io.loadmat(data / "faces" / "ORL_32x32.mat")["fea"].astype(float)
        time_svd("ORL", a)
        time_pca("ORL", a, ["arpack", "randomized", "full"])
        time_cur("ORL", a)
