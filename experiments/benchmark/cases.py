"""Each feature on a small and a large input of odd size, with its peers and its error."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import tensorly

import rvsd_jax as rv
from experiments.benchmark import baselines
from experiments.problems import percent_misclassified, symmetric_blocks, with_spectrum

Function = Callable[[Any], Any]
NOISE = 1e-4
KEY: Any = 31


class Case(NamedTuple):
    name: str
    data: np.ndarray
    function: Function
    peers: list[partial]
    """Functions from ``baselines``. The fastest is shown."""
    error: Function
    peer_error: Function | None = None
    smooth: Function | None = None
    """An array with a derivative, if the feature has one."""
    traced: Function | None = None
    """What jit and vmap run, if not ``function``."""
    command: str | None = None


def decompositions(dims: tuple[int, ...]) -> Iterator[Case]:
    truth, count = rv.planted(KEY, dims, kappa=5, noise=NOISE), len(dims)
    b, small = np.asarray(truth.operators), sum(dims) < 40
    null = baselines.dense_null_space if small else baselines.sparse_null_space
    for method in ("published", "spectral", "refined")[not small :]:
        solve = partial(rv.decompose, num_blocks=count, method=method)
        yield Case(
            f"decompose, {method}, {dims}",
            b,
            solve,
            [partial(null, count=count)],
            lambda found: rv.match_blocks(found, truth).distances.max(),
            smooth=lambda x, solve=solve: solve(x).u_projectors[0],
            command=f"decompose -s {count} --method {method}",
        )


def theory(dims: tuple[int, ...]) -> Iterator[Case]:
    """The errors are how far each prediction lies from what it predicts, as a factor."""
    truth, count = rv.planted(KEY, dims, kappa=5, noise=1e-9), len(dims)
    b, result = np.asarray(truth.operators), rv.decompose(truth.operators, count)
    peer = partial(baselines.repeated_null_space, count=count)
    actual = rv.match_blocks(result, truth).distances.max()

    def moved(found: Any) -> float:
        after = rv.decompose(b + 1e-6 * found.worst_direction, count)
        return 1e-6 * found.condition_number / rv.match_blocks(after, result).squared.sum() ** 0.5

    yield Case(  # The peer's three spectra: of the clean, the noisy and the difference.
        f"error_bound, {dims}",
        b,
        lambda x: rv.error_bound(truth.clean, x, count),
        [partial(peer, runs=3)],
        lambda found: found.bound / found.subspaces.measured,
    )
    yield Case(
        f"error_estimate, {dims}",
        b,
        lambda x: rv.error_estimate(x, result),
        [partial(peer, runs=12)],
        lambda found: found.max() / actual,
    )
    sensitivity = partial(rv.sensitivity, num_blocks=count)
    yield Case(f"sensitivity, {dims}", b, sensitivity, [partial(peer, runs=b.size)], moved)


def distances(count: int, n: int, dim: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    bases = rng.normal(size=(count, n, dim))
    lists = np.stack([bases[::-1] + 0.01 * rng.normal(size=bases.shape), bases])
    pair = np.ascontiguousarray(lists[:, count // 2])
    for name, data, function, peer in (
        (f"principal_angles, {n} × {dim}", pair, lambda x: rv.principal_angles(*x), "angles"),
        (
            f"match_blocks, {count} of {n} × {dim}",
            lists,
            lambda x: rv.match_blocks(list(x[0]), list(x[1])).distances,
            "matched_distances",
        ),
    ):
        true = getattr(baselines, peer)(data)
        peers = [partial(getattr(baselines, peer))]
        yield Case(name, data, function, peers, lambda x, t=true: abs(x - t).max(), None, function)


def blocks(dims: tuple[int, ...]) -> Iterator[Case]:
    b = symmetric_blocks(np.random.default_rng(0), dims, 5, NOISE)
    traced = partial(rv.block_diagonalize, sizes=dims)
    yield Case(
        f"block_diagonalize, noisy, {dims}",
        b,
        rv.block_diagonalize,
        [partial(baselines.commutant_basis, count=len(dims))],
        lambda found: found.residual,
        smooth=lambda x: (lambda q: q @ q.T)(traced(x).basis[:, : dims[0]]),
        traced=traced,
        command="blockdiag",
    )


def low_rank(rows: int, columns: int, rank: int) -> Iterator[Case]:
    """The errors are the excess over the best error of this rank."""
    a, size = with_spectrum(rows, columns), f"{rows:,} × {columns:,}, rank {rank}"

    def excess(a: np.ndarray) -> Function:
        best = np.sqrt(np.linalg.eigvalsh(a.T @ a)[:-rank].sum())
        return lambda product: abs(np.linalg.norm(a - product) / best - 1)

    centred = a - a.mean(axis=0)
    plain, central = excess(a), excess(centred)
    solvers = baselines.full_svd, baselines.randomized_svd, baselines.arpack_svd
    yield Case(
        f"svd, {size}",
        a,
        partial(rv.svd, rank=rank),
        [partial(peer, rank=rank) for peer in solvers],
        lambda found: plain(found.approximation),
        lambda vt: plain(a @ vt.T @ vt),
        lambda x: rv.svd(x, rank).vt,
    )
    yield Case(
        f"pca, {size}",
        a,
        lambda x: rv.pca(x, rank).components,
        [
            partial(baselines.sklearn_pca, rank=rank, solver=solver)
            for solver in ("covariance_eigh", "randomized", "arpack")
        ],
        lambda axes: central(centred @ axes.T @ axes),
        lambda found: central(centred @ found.components_.T @ found.components_),
        lambda x: rv.pca(x, rank).components,
        command=f"pca -k {rank}",
    )
    yield Case(
        f"cur, {size}",
        a,
        partial(rv.cur, rank=rank),
        [partial(baselines.skmatter_cur, rank=rank)],
        lambda found: plain(found.approximation),
        lambda found: plain(np.linalg.multi_dot(found)),
        lambda x: rv.cur(x, rank).u,
        command=f"cur -k {rank}",
    )


def clusters(dims: tuple[int, ...], n: int, each: int) -> Iterator[Case]:
    """The error is the percentage misclassified."""
    x = np.asarray(rv.planted_subspaces(KEY, dims, n, each).points)
    x = x + 0.003 * np.random.default_rng(0).normal(size=x.shape)
    wrong = partial(percent_misclassified, true=np.arange(len(x)) // each)
    traced = partial(rv.cluster_subspaces, dims=dims, polish=False)
    yield Case(
        f"cluster_subspaces, {len(x):,} × {n}",
        x,
        partial(rv.cluster_subspaces, num_clusters=len(dims)),
        [partial(baselines.thresholded_clustering, count=len(dims))],
        lambda found: wrong(found.labels),
        wrong,
        lambda x: (lambda q: q @ q.T)(traced(x).bases[0]),
        traced,
        f"cluster -s {len(dims)}",
    )


def tensors(shape: tuple[int, ...], ranks: tuple[int, ...]) -> Iterator[Case]:
    """The errors are relative fits. TensorLy has no block terms, so it fits their CP form."""
    rng, rank = np.random.default_rng(0), sum(ranks)
    a, b, c = (rng.normal(size=(n, rank)) + 0.5 for n in shape)
    for name, last, function, command in (
        (f"cp, rank {rank}", c, partial(rv.cp, rank=rank), f"cp -k {rank}"),
        (
            f"block_terms, {ranks}",
            c[:, : len(ranks)].repeat(ranks, axis=1),
            partial(rv.block_terms, ranks=ranks),
            None,
        ),
    ):
        t = tensorly.cp_to_tensor((None, [a, b, last]))
        t = t + NOISE * t.std() * rng.normal(size=shape)
        yield Case(
            f"{name}, {' × '.join(map(str, shape))}",
            t,
            function,
            [partial(baselines.tensorly_cp, rank=rank)],
            lambda found: found.residual,
            lambda found, t=t: np.linalg.norm(found.to_tensor() - t) / np.linalg.norm(t),
            lambda x, f=function: f(x).approximation,
            command=command,
        )


def mixtures(n: int, count: int, samples: int) -> Iterator[Case]:
    """The error is minus the mean log-likelihood."""
    x = np.asarray(rv.planted_mixture(KEY, count, n, samples).samples)
    fit = partial(rv.gaussian_mixture, num_components=count, model="spherical")
    yield Case(
        f"gaussian_mixture, {samples:,} × {n}",
        x,
        fit,
        [partial(baselines.sklearn_mixture, count=count, kind="spherical")],
        lambda found: f"{-found.log_likelihood:.4f}",
        lambda found: f"{-found.score(x):.4f}",
        lambda x: jnp.sort(fit(x, polish=False).means, axis=0),
        command=f"mixture -s {count} --model spherical",
    )


def cases() -> Iterator[Case]:
    for family, *inputs in (
        (decompositions, [(2, 4, 7)], [(13, 23, 31)]),
        (theory, [(2, 3, 5)], [(3, 5, 7)]),
        (distances, (3, 11, 3), (7, 1001, 37)),
        (blocks, [(3, 8)], [(7, 17, 29)]),
        (low_rank, (301, 37, 5), (7001, 1303, 13)),
        (clusters, ((2, 3), 7, 101), ((2, 3, 5), 23, 3001)),
        (tensors, ((11, 13, 7), (2, 3)), ((101, 67, 53), (3, 4, 6))),
        (mixtures, (7, 3, 1003), (23, 7, 200_003)),
    ):
        for arguments in inputs:
            yield from family(*arguments)
