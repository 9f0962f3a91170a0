"""Principal component analysis."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.linalg.arrays import (
    dagger,
    epsilon,
    is_traced,
    matmul,
    rounding_level,
    safe_divide,
    safe_sqrt,
)
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.inputs import as_inexact, is_sparse
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank import krylov, svd
from rvsd_jax.lowrank.centring import HostRows, Mean, add_up, as_rows, near_origin, subtract
from rvsd_jax.lowrank.covariance import principal_axes
from rvsd_jax.lowrank.maps import (
    Map,
    as_map,
    check_matrix,
    is_sharded,
    is_streamed,
    row_chunks,
    streamed,
)
from rvsd_jax.lowrank.moments import moments

Mode = Literal["auto", "covariance", "svd"]
_FEW_COLUMNS = 1000
"""Up to here the covariance is the quicker way."""
_MOST_COLUMNS = 5000
"""Up to here it takes seconds, and so can stand in where the SVD fails."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PCA:
    """Rows ≈ mean + scores · components.

    Attributes:
        components: The principal axes, as orthonormal rows whose largest entry is positive.
        explained_variance: The variance along each axis, with the number of rows less one as the
            divisor.
        explained_variance_ratio: The share of the total variance in each component.
        mean: The mean of the rows.
        residual: As in ``svd``.
        ok: As in ``svd``.
        _mean_terms: Rows that add up to the mean. Rounding may take more from ``mean`` than the
            data's spread.
        _deviations: The standard deviations, with 0 for those that are only rounding.
        data: The input, not copied, for ``scores``.
    """

    components: Array = field(repr=False)
    explained_variance: Array
    explained_variance_ratio: Array
    mean: Array = field(repr=False)
    residual: Array
    ok: Array
    _mean_terms: Array = field(repr=False)
    _deviations: Array = field(repr=False)
    data: Any = field(default=None, repr=False)

    @property
    def scores(self) -> Array:
        """The coordinates of the input's rows, computed on demand."""
        return self.transform(self.data)

    @property
    @entry_point
    @maskable
    def loadings(self) -> Array:
        """The axes as columns, each scaled by its standard deviation."""
        return self.components.mT * self._deviations[..., None, :]

    @entry_point
    @maskable
    def transform(self, x: Any, *, whiten: bool = False) -> Array:
        """The coordinates of rows, with unit variance if ``whiten``."""
        x, axes = as_rows(x), dagger(self.components)
        if len(x.shape) < 2 or x.shape[-1] != axes.shape[-2]:
            raise ValueError(f"x must have rows of length {axes.shape[-2]}, not shape {x.shape}")
        x, mean = subtract(x, self._mean_terms)
        if isinstance(x, HostRows):
            scores = jnp.concatenate([_project(x[k], mean, axes) for k in row_chunks(x)], axis=-2)
        elif is_sparse(x):
            scores = replace(as_map(x, "x"), mean=mean.rounded)(axes)
        else:
            scores = _project(as_inexact(x, "x"), mean, axes)
        return safe_divide(scores, self._deviations[..., None, :]) if whiten else scores

    @entry_point
    @maskable
    def inverse_transform(self, scores: Any, *, whiten: bool = False) -> Array:
        """The rows that have these coordinates."""
        scores = as_inexact(scores, "scores")
        scores = scores * self._deviations[..., None, :] if whiten else scores
        return matmul(scores, self.components) + self.mean[..., None, :]

    def leading(self, rank: int) -> PCA:
        """The same analysis with only the first ``rank`` components."""
        names = "explained_variance", "explained_variance_ratio", "_deviations"
        kept = {name: getattr(self, name)[..., :rank] for name in names}
        return replace(self, components=self.components[..., :rank, :], **kept)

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
def _project(x: Array, mean: Mean, axes: Array) -> Array:
    return matmul(x - mean.rounded[..., None, :] - mean.remainder[..., None, :], axes)


class _Fit(NamedTuple):
    """Sums of squares are over scale²."""

    axes: Array
    squares: Array
    floor: Array | float
    """The share of the largest of ``squares`` up to which they are the solver's rounding."""
    column_squares: Array
    scale: Array
    mean: Mean
    residual: Array | float


def _require_range(result: PCA) -> None:
    """Data that the dtype holds may have squares that it does not."""
    largest, limits = np.asarray(result._deviations)[0], np.finfo(result._deviations.dtype)
    if 0 < largest < limits.tiny**0.5 or limits.max**0.5 < largest < np.inf:
        raise ValueError(
            f"{limits.dtype} cannot hold the variance of x, whose standard deviation is "
            f"{largest:.1e}; rescale the data, or pass check=False for the components alone"
        )


@partial(jax.jit, static_argnums=2)
def _result(fit: _Fit, origin: Array | None, count: int, tol: float) -> PCA:
    total, unit = jnp.sum(fit.column_squares), fit.scale / (count - 1) ** 0.5
    deviations = safe_sqrt(fit.squares) * unit
    # Entries that lie about a mean were rounded on its scale.
    steps = epsilon(total) / 2 * jnp.max(jnp.abs(fit.axes * fit.mean.rounded[:, None]), axis=0)
    real = (fit.squares > fit.floor * fit.squares[0]) & (deviations > steps)
    terms, residual = jnp.stack(fit.mean), lax.stop_gradient(fit.residual + 0 * total)
    if origin is not None:
        terms = jnp.concatenate([origin, terms])
    return PCA(
        components=dagger(fit.axes * svd.sign_factors(fit.axes)),
        explained_variance=fit.squares * unit * unit,
        explained_variance_ratio=safe_divide(fit.squares, total),
        mean=add_up(terms).rounded,
        residual=residual,
        ok=residual <= tol,
        _mean_terms=terms,
        _deviations=jnp.where(real, deviations, 0),
    )


def _by_covariance(x: Array | HostRows, rank: int) -> _Fit:
    n = x.shape[1]
    require_memory(8 * n**2, float, f"the covariance of {n} columns", 'use mode="svd"')
    found = moments(x, full=True)
    axes, squares, column_squares = principal_axes(x, found, rank)
    return _Fit(axes, squares, 0.0, column_squares, found.scale, found.mean, 0.0)


@jax.jit
def _centred_copy(x: Array, mean: Mean) -> Array:
    return x - mean.rounded[None] - mean.remainder[None]


@jax.jit
def _sparse_moments(a: Map) -> tuple[Mean, Array, Array]:
    largest = lax.stop_gradient(jnp.max(jnp.abs(a.data.data), initial=0))
    scale = jnp.where(largest > 0, largest, 1)
    unit = Map(a.data / scale)
    mean = unit.adjoint(jnp.ones((a.shape[0], 1), a.dtype))[:, 0].conj() / a.shape[0]
    return Mean(mean * scale, 0 * mean), replace(unit, mean=mean).column_squares(), scale


def _by_svd(
    x: Any, rank: int, solver: svd.Solver, tol: float, max_steps: int, key: Array | None
) -> _Fit:
    sharded = is_sharded(x)
    # The mean of sparse, streamed and sharded data comes off in each product, to spare a copy.
    if is_sparse(x):
        a = as_map(x, "x")
        mean, column_squares, scale = moments(a.data, False) if a.is_dense else _sparse_moments(a)
        a = replace(a, mean=mean.rounded)
    elif isinstance(x, HostRows) and is_streamed(x.data):
        mean, column_squares, scale = moments(x, full=False)
        a = replace(streamed(x), mean=mean.rounded)
    else:
        x = x.on_device() if isinstance(x, HostRows) else x
        mean, column_squares, scale = moments(x, full=False)
        a = Map(x, mean.rounded) if sharded else Map(_centred_copy(x, mean))
    solver = "krylov" if sharded and solver == "auto" else solver
    found = svd.solve(a, rank, solver, tol, max_steps, key, upright=sharded)
    squares, floor = (found.s / scale) ** 2, rounding_level(scale) ** 2
    return _Fit(dagger(found.vt), squares, floor, column_squares.real, scale, mean, found.residual)


def _hides_columns(fit: _Fit, count: int) -> bool:
    """Whether columns differ so much in their units that an SVD has lost the small ones."""
    if is_traced(fit):
        return False
    # Centring costs the rows one dimension.
    squares, columns = np.asarray(fit.squares)[: count - 1], np.asarray(fit.column_squares)
    # Each singular value errs by eps · s_1. Ask for half its digits where those are cheap to get,
    # and otherwise for two.
    eps = epsilon(fit.scale)
    least = squares[0] * (eps if len(columns) <= _FEW_COLUMNS else (100 * eps) ** 2)
    return bool(squares[-1] < least and np.any((columns > 0) & (columns < least)))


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
        mode: "covariance" (R-mode) sums outer products and diagonalises them, and reads the data
            again for variances far below the largest. "svd" (Q-mode) decomposes the centred
            data. "auto" takes the first for dense data with at most 1,000 columns, if there are
            at least twice as many rows. A plain call also takes it, up to 5,000 columns, if they
            differ too much in scale for an SVD.
        solver, tol, max_steps, key, check: As in ``svd``.

    Returns:
        A :class:`PCA`. For ``x`` of shape (N, n), ``components`` has shape (rank, n),
        ``explained_variance`` has (rank,) and ``scores`` has (N, rank).

    >>> line = jnp.array([[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]])
    >>> round(float(pca(line, 1).explained_variance[0]), 6)
    2.0
    """
    check_choice("mode", mode, Mode)
    x = as_rows(x)
    check_matrix(x, "x")
    (count, n), dense = x.shape, not is_sparse(x)
    rank = svd.check_rank(rank, x.shape)
    if count < 2:
        raise ValueError("a variance needs at least 2 rows, but x has 1 sample")
    if mode == "covariance" and not dense:
        raise ValueError('the mode "covariance" needs dense data; sparse data use "svd"')
    rows, origin = near_origin(x)
    few = n <= _FEW_COLUMNS and 2 * n <= count
    if is_sharded(x):  # The only other way that never gathers the rows is the iteration.
        few = n <= _FEW_COLUMNS or not krylov.fits_window(rank, n)
    if mode == "covariance" or (mode == "auto" and dense and few):
        fit = _by_covariance(rows, rank)
    else:
        fit = _by_svd(rows, rank, solver, tol, max_steps, key)
        if mode == "auto" and _hides_columns(fit, count):
            if n <= _MOST_COLUMNS:
                fit = _by_covariance(rows if dense else HostRows(rows), rank)
            elif check:
                raise ValueError(
                    f"the columns of x differ too much in scale for {fit.scale.dtype} to resolve "
                    f"{rank} components; standardise them, or ask for fewer"
                )
    result = _result(fit, origin, count, float(tol))
    if check and not is_traced(result):
        _require_range(result)
    return replace(svd.within_tolerance(result, tol) if check else result, data=x)
