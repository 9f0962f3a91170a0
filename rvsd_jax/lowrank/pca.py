"""Principal component analysis."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import dagger, epsilon, matmul, safe_divide, safe_sqrt
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.inputs import as_inexact, is_sparse, rounded, working_dtype
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank import krylov, svd
from rvsd_jax.lowrank.derivatives import known_svd, moving_subspace
from rvsd_jax.lowrank.maps import Map, as_map, as_matrix, is_sharded, row_chunks
from rvsd_jax.lowrank.moments import mean_and_scatter

Mode = Literal["auto", "covariance", "svd"]
_MOST_COLUMNS = 1000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PCA:
    """Rows ≈ mean + scores · components."""

    components: Array = field(repr=False)
    """The principal axes, as orthonormal rows whose largest entry is positive."""
    explained_variance: Array
    """The variance along each axis, with the number of rows less one as the divisor."""
    explained_variance_ratio: Array
    mean: Array = field(repr=False)
    residual: Array
    """As in ``svd``."""
    data: Any = field(default=None, repr=False)
    """The input, not copied, for ``scores``."""

    @property
    def scores(self) -> Array:
        """The coordinates of the input's rows, computed on demand."""
        return self.transform(self.data)

    @property
    @entry_point
    def loadings(self) -> Array:
        """The axes as columns, each scaled by its standard deviation."""
        return self.components.mT * safe_sqrt(self.explained_variance)[..., None, :]

    def _spread(self) -> Array:
        """The standard deviations, with 0 for those that are only rounding."""
        variance = self.explained_variance
        real = variance > (100 * epsilon(variance)) ** 2 * variance[..., :1]
        return safe_sqrt(jnp.where(real, variance, 0))[..., None, :]

    @entry_point
    def transform(self, x: Any, *, whiten: bool = False) -> Array:
        """The coordinates of rows, with unit variance if ``whiten``."""
        x = as_matrix(x, "x")
        shape, axes = x.shape, dagger(self.components)
        if len(shape) < 2 or shape[-1] != axes.shape[-2]:
            raise ValueError(f"x must have rows of length {axes.shape[-2]}, not shape {shape}")
        if isinstance(x, np.ndarray) and x.ndim == 2 and len(x):
            scores = jnp.concatenate(
                [_project(rounded(x[k], "x"), self.mean, axes) for k in row_chunks(x)]
            )
        elif is_sparse(x):
            scores = replace(as_map(x, "x"), mean=self.mean)(axes)
        else:
            scores = _project(as_inexact(x, "x"), self.mean, axes)
        return safe_divide(scores, self._spread()) if whiten else scores

    @entry_point
    def inverse_transform(self, scores: Any, *, whiten: bool = False) -> Array:
        """The rows that have these coordinates."""
        scores = as_inexact(scores, "scores")
        scores = scores * self._spread() if whiten else scores
        return matmul(scores, self.components) + self.mean[..., None, :]

    def scree_plot(self, axes: Any = None) -> Any:
        """Draw each component's share of the variance on Matplotlib axes, and return them."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        axes = axes or Figure(layout="constrained").subplots()
        shares = np.asarray(self.explained_variance_ratio)
        numbers = np.arange(1, len(shares) + 1)
        axes.bar(numbers, shares, label="each")
        axes.plot(numbers, shares.cumsum(), "o-", color="C1", markersize=3, label="cumulative")
        axes.set(xlabel="component", ylabel="share of the variance", ylim=(0, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
        return axes


@jax.jit
def _project(x: Array, mean: Array, axes: Array) -> Array:
    return matmul(x - mean[..., None, :], axes)


def _result(
    axes: Array, squares: Array, total: Array, scale: Array, mean: Array, residual: Array
) -> PCA:
    components = dagger(axes * svd.sign_factors(axes))
    residual = lax.stop_gradient(residual + 0 * total)
    return PCA(components, squares * scale * scale, safe_divide(squares, total), mean, residual)


@partial(jax.jit, static_argnums=(3, 4))
def _from_scatter(mean: Array, scatter: Array, scale: Array, count: int, rank: int) -> PCA:
    values, vectors = lapack.eigh(scatter)
    # The scatter resolves variances only down to epsilon times the largest.
    values = jnp.where(values > 2 * epsilon(values) * values[-1], values, 0)[::-1]
    axes = moving_subspace(lambda x: matmul(scatter, x), vectors[:, ::-1], values, rank)
    _, squares, turn = known_svd(matmul(scatter, axes), lax.stop_gradient(axes), values[:rank])
    total, scale = jnp.trace(scatter).real, scale / (count - 1) ** 0.5
    return _result(matmul(axes, turn), squares, total, scale, mean, jnp.zeros_like(total))


def _centred(x: Any) -> tuple[Map, Array, Array, Array]:
    """The centred data, their mean, their sum of squares over scale², and the scale."""
    a = as_map(x, "x")
    if a.data is not None and not a.is_dense:
        mean = a.adjoint(jnp.ones((a.shape[0], 1), a.dtype))[:, 0].conj() / a.shape[0]
        total = jnp.sum(replace(a, mean=mean).column_squares())
        return replace(a, mean=mean), mean, total, jnp.ones_like(total)
    if a.data is None and not isinstance(x, np.ndarray):
        raise ValueError("the total variance needs the entries of x, so it cannot be matrix-free")
    mean, squares, scale = mean_and_scatter(x if a.data is None else a.data, full=False)
    # Streamed and sharded data are too large to copy, so their mean comes off in each product.
    implicit = a.data is None or is_sharded(x)
    centred = replace(a, mean=mean) if implicit else Map(a.data - mean[None])
    return centred, mean, jnp.sum(squares).real, scale


@entry_point
@maskable
def pca(
    x: Any,
    rank: int,
    *,
    mode: Mode = "auto",
    solver: svd.Solver = "auto",
    tol: float = svd.TOLERANCE,
    max_steps: int = 300,
    key: Array | None = None,
    check: bool = True,
) -> PCA:
    """The top principal components of the rows of ``x``. Works under jit, vmap and grad.

    Args:
        x: An array, a sparse matrix (never densified if large), a NumPy memory map (streamed),
            or a JAX array sharded by rows over devices or hosts (never gathered).
        rank: The number of components, static.
        mode: "covariance" (R-mode) sums outer products and diagonalises them; it resolves
            variances down to epsilon times the largest. "svd" (Q-mode) decomposes the centred
            data. "auto" takes the first for dense data with at most 1,000 columns and at least
            twice as many rows.
        solver, tol, max_steps, key, check: As in ``svd``.

    >>> line = jnp.array([[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]])
    >>> round(float(pca(line, 1).explained_variance[0]), 6)
    2.0
    """
    check_choice("mode", mode, Mode)
    x = as_matrix(x, "x")
    streamed = isinstance(x, np.ndarray) and x.ndim == 2 and x.size > 0
    a = None if streamed else as_map(x, "x")
    dense = a is None or a.is_dense
    x = a.data if a is not None and dense else x
    count, n = x.shape
    rank = svd.check_rank(rank, x.shape)
    if count < 2:
        raise ValueError("a variance needs at least 2 rows, but x has 1 sample")
    if streamed and working_dtype(x.dtype).itemsize < x.dtype.itemsize:
        sample = x[:: max(1, count // 256)]
        if 0 < sample.std(axis=0).max() < 1e-4 * np.abs(sample).max():
            raise ValueError(
                "float32 would round away the spread of x about its large mean; call "
                'jax.config.update("jax_enable_x64", True), or subtract the mean first'
            )
    if mode == "covariance" and not dense:
        raise ValueError('the mode "covariance" needs dense data; sparse data use "svd"')
    few = n <= _MOST_COLUMNS and (2 * n <= count or is_sharded(x))
    few = few or (is_sharded(x) and not krylov.fits_window(rank, n))
    if mode == "covariance" or (mode == "auto" and dense and few):
        require_memory(6 * n**2, float, f"the covariance of {n} columns", 'use mode="svd"')
        result = _from_scatter(*mean_and_scatter(x, full=True), count, rank)
    else:
        centred, mean, total, scale = _centred(x)
        sharded = is_sharded(x)
        solver = "krylov" if sharded and solver == "auto" else solver
        found = svd.solve(centred, rank, solver, tol, max_steps, key, upright=sharded)
        squares, scale = (found.s / scale) ** 2, scale / (count - 1) ** 0.5
        result = _result(dagger(found.vt), squares, total, scale, mean, found.residual)
    return replace(svd.within_tolerance(result, result.residual, tol) if check else result, data=x)
