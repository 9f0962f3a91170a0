"""The peers: a library's call where one exists, and otherwise what one would write in SciPy.

Nothing here imports JAX, and each peer imports its own library, so it can be timed as a script.
The peers of ``decompose`` find the null space alone, not the blocks.
"""

import warnings
from typing import Any

import numpy as np
import scipy.linalg


def dense_null_space(operators: np.ndarray, count: int) -> np.ndarray:
    """The lowest eigenvectors of AᵀA, formed from Kronecker products."""
    _, dim_v, dim_u = operators.shape
    eye_u, eye_v = (np.eye(n, dtype=operators.dtype) for n in (dim_u, dim_v))
    coupling = np.tensordot(operators, operators.conj(), (0, 0)).transpose(0, 2, 1, 3)
    coupling = coupling.reshape(dim_v**2, dim_u**2)
    on_d = np.kron(np.tensordot(operators.conj(), operators, ((0, 1), (0, 1))), eye_u)
    on_e = np.kron(eye_v, np.tensordot(operators.conj(), operators, ((0, 2), (0, 2))))
    gram = np.block([[on_d, -coupling.T.conj()], [-coupling, on_e]])
    return scipy.linalg.eigh(gram, subset_by_index=[0, count - 1], check_finite=False)[1]


def sparse_null_space(operators: np.ndarray, count: int, tol: float = 0) -> np.ndarray:
    """The lowest eigenvectors of the matrix-free AᵀA, by ARPACK.

    A ``tol`` is relative to the mean eigenvalue. It stops before close values are told apart.
    """
    import scipy.sparse.linalg

    m, dim_v, dim_u = operators.shape
    stack = np.ascontiguousarray(operators.transpose(1, 0, 2))
    tall, wide = stack.reshape(-1, dim_u), stack.reshape(dim_v, -1)

    shift = np.sum(stack**2) / dim_u if tol else 0

    def apply(x: np.ndarray) -> np.ndarray:
        d, e = x[: dim_u**2].reshape(dim_u, dim_u), x[dim_u**2 :].reshape(dim_v, dim_v)
        residual = (tall @ d).reshape(dim_v, -1) - e @ wide
        return np.append(tall.T @ residual.reshape(-1, dim_u), -residual @ wide.T) + shift * x

    size = dim_u**2 + dim_v**2
    gram = scipy.sparse.linalg.LinearOperator((size, size), apply, dtype=float)
    start = np.random.default_rng(0).normal(size=size)
    return scipy.sparse.linalg.eigsh(
        gram, count, which="SA", v0=start, ncv=max(20, 5 * count), tol=tol
    )[1]


def repeated_null_space(operators: np.ndarray, count: int, runs: int) -> np.ndarray:
    """Null spaces of perturbed copies, as a bootstrap or finite differences need."""
    rng = np.random.default_rng(0)
    noisy = (operators + 1e-6 * rng.normal(size=operators.shape) for _ in range(runs))
    return np.array([dense_null_space(x, count) for x in noisy])


def commutant_basis(matrices: np.ndarray, count: int) -> np.ndarray:
    """Maehara and Murota's method for noisy symmetric matrices, given the number of blocks."""
    n = matrices.shape[1]
    square, identity = np.einsum("aij,ajk->ik", matrices, matrices), np.eye(n)
    mixed = np.tensordot(matrices, matrices, (0, 0)).transpose(0, 2, 1, 3).reshape(n * n, -1)
    gram = np.kron(square, identity) + np.kron(identity, square) - 2 * mixed
    null = scipy.linalg.eigh(gram, subset_by_index=[0, count - 1], check_finite=False)[1]
    element = (null @ np.random.default_rng(0).normal(size=count)).reshape(n, n)
    return np.linalg.eigh(element + element.T)[1]


def angles(pair: np.ndarray) -> np.ndarray:
    return scipy.linalg.subspace_angles(*pair)[::-1]


def matched_distances(pair: np.ndarray) -> np.ndarray:
    """For two lists of bases of one size."""
    from scipy.optimize import linear_sum_assignment

    found, true = np.linalg.qr(pair)[0]
    overlaps = np.square(np.tensordot(true, found, (1, 1))).sum(axis=(1, 3))
    order = linear_sum_assignment(-overlaps)[1]
    rest = true - found[order] @ (found[order].mT @ true)
    return np.linalg.svd(rest, compute_uv=False)[:, 0]


def full_svd(a: np.ndarray, rank: int) -> np.ndarray:
    return np.linalg.svd(a, full_matrices=False)[2][:rank]


def randomized_svd(a: np.ndarray, rank: int) -> np.ndarray:
    from sklearn.utils import extmath

    return extmath.randomized_svd(a, rank, random_state=0)[2]


def arpack_svd(a: np.ndarray, rank: int) -> np.ndarray:
    from scipy.sparse.linalg import svds

    return svds(a, rank, random_state=0)[2][::-1]


def sklearn_pca(x: np.ndarray, rank: int, solver: str) -> Any:
    from sklearn.decomposition import PCA

    return PCA(rank, svd_solver=solver, random_state=0).fit(x)


def skmatter_cur(a: np.ndarray, rank: int) -> tuple[np.ndarray, ...]:
    """(c, u, r)."""
    from skmatter import feature_selection, sample_selection

    rows, columns = (
        side.CUR(n_to_select=rank).fit(a).selected_idx_
        for side in (sample_selection, feature_selection)
    )
    c, r = a[:, columns], a[rows]
    return c, np.linalg.pinv(c) @ a @ np.linalg.pinv(r), r


def thresholded_clustering(points: np.ndarray, count: int) -> np.ndarray:
    """Heckel and Bölcskei's subspace clustering: a spectral cut of the nearest directions."""
    from sklearn.cluster import spectral_clustering
    from sklearn.neighbors import kneighbors_graph

    unit = points / np.linalg.norm(points, axis=1, keepdims=True)
    graph = kneighbors_graph(np.vstack([unit, -unit]), 10).tocsc()[: len(unit)]
    graph = graph[:, : len(unit)] + graph[:, len(unit) :]
    options = {"eigen_solver": "lobpcg", "eigen_tol": 1e-6, "random_state": 0}
    with warnings.catch_warnings(action="ignore"):  # Clean clusters leave the graph disconnected.
        return spectral_clustering(graph + graph.T, n_clusters=count, **options)


def tensorly_cp(tensor: np.ndarray, rank: int) -> Any:
    from tensorly.decomposition import parafac

    return parafac(tensor, rank, 1000, linesearch=True, random_state=0)


def sklearn_mixture(samples: np.ndarray, count: int, kind: str) -> Any:
    from sklearn.mixture import GaussianMixture

    return GaussianMixture(count, covariance_type=kind, n_init=10, random_state=0).fit(samples)
