"""Blind source separation: from signals to matrices, to their blocks, to sources."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact

from rvsd_jax.applications.joint.criteria import Pham, Task
from rvsd_jax.applications.joint.descent import off_block
from rvsd_jax.applications.joint.fit import CAUSES, fit_blocks
from rvsd_jax.applications.joint.grouping import couplings, propose_sizes
from rvsd_jax.applications.joint.statistics import (
    Signals,
    band_covariances,
    cumulant_slices,
    segment_covariances,
)
from rvsd_jax.backend.compiling import quick_jit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import (
    cross,
    generator,
    is_traced,
    matmul,
    rounding_level,
    safe_divide,
)
from rvsd_jax.linalg.checks import check_choice, positive_integer, require_finite
from rvsd_jax.linalg.factors import orthonormalize
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Flag, Integer, Labels, Matrix, Operators, PerBlock, Scalar
from rvsd_jax.linalg.stacks import to_stack
from rvsd_jax.lowrank.svd import svd

Statistic = Literal["cumulants", "lags", "segments"]
_USUAL_COUNT = 32
_SURROGATES = 12
_CAUSES = CAUSES | {
    Status.RANK_DEFICIENT: (
        "the signals have fewer independent channels than sizes add up to; ask for fewer sources, "
        "or leave sizes out"
    ),
    Status.DEGENERATE: "this statistic does not tell two of the sources apart; try another",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Separation(Verdict):
    """Independent sources, each of one or more dimensions: signals ≈ sources · mixingᵀ + mean.

    Attributes:
        sources: Shape (t, n), with mean 0 and unit covariance within each source. Their signs, and
            the rotation within a source, are arbitrary.
        unmixing: Shape (n, channels).
        mixing: Shape (channels, n).
        mean: Shape (channels,).
        labels: The source that each of the n columns belongs to.
        uncertainty: For each source, the likely share of the others in it, as an amplitude of at
            most 1.
        residual: The share of each matrix that lies off the blocks, as a root mean square.
        status: An integer from :class:`Status`.
        sizes: The dimension of each source.
    """

    sources: Signals = field(repr=False)
    unmixing: Inexact[Array, "n channels"] = field(repr=False)
    mixing: Inexact[Array, "channels n"] = field(repr=False)
    mean: Inexact[Array, " channels"] = field(repr=False)
    labels: Labels = field(repr=False)
    uncertainty: PerBlock
    residual: Scalar
    status: Integer
    sizes: tuple[int, ...] = field(metadata={"static": True})

    @entry_point
    @maskable
    def transform(self, signals: Any) -> Signals:
        """The sources in other signals from the same channels, with shape (samples, n)."""
        array = as_inexact(signals, "signals")
        if array.shape[-1:] != self.mean.shape:
            raise ValueError(f"signals must have {len(self.mean)} columns, not {array.shape}")
        return matmul(array - self.mean, self.unmixing.T)


class _Recipe(NamedTuple):
    """What is static about a separation."""

    statistic: Statistic
    number: int
    """Of lags or segments."""

    def matrices(self, z: Signals) -> Operators:
        if self.statistic == "cumulants":
            return cumulant_slices(z)
        return (band_covariances if self.statistic == "lags" else segment_covariances)(
            z, self.number
        )

    def task(self, sizes: tuple[int, ...], like: Array) -> Task:
        if self.statistic == "cumulants":
            return Task("orthogonal", sizes, "pooled")
        return Task("congruence", sizes, "pham", real=not jnp.iscomplexobj(like))


def _whitened(centred: Signals, size: Array, n: int) -> tuple[Signals, Matrix, Flag]:
    """n white signals, the map to them, and whether they stand clear of rounding error.

    ``size`` is that of each channel before it was centred.
    """
    to_n = jnp.diag(safe_divide(jnp.ones_like(size), size)).astype(centred.dtype)
    if n < len(size):
        to_n = svd(centred, n).vt.T.conj()
        to_n /= lax.stop_gradient(jnp.max(size))
    white, transform = orthonormalize(matmul(centred, to_n))
    whitener = matmul(to_n, transform) * len(white) ** 0.5
    clear = jnp.max(jnp.abs(whitener) * size[:, None]) * rounding_level(size) < 1
    return white * len(white) ** 0.5, whitener, clear


@partial(quick_jit, static_argnums=(0, 1))
def _separate(recipe: _Recipe, sizes: tuple[int, ...], x: Signals) -> Separation:
    mean, size = jnp.mean(x, axis=0), lax.stop_gradient(jnp.max(jnp.abs(x), axis=0))
    white, whitener, clear = _whitened(x - mean, size, sum(sizes))
    fit = fit_blocks(recipe.task(sizes, x), recipe.matrices(white))
    sources = matmul(white, fit.basis.conj())
    # Regression on the sources gives the mixing matrix, even if there are more channels.
    basis, transform = orthonormalize(sources)
    status = first_failure(
        (Status.NOT_FINITE, jnp.all(jnp.isfinite(x))), (Status.RANK_DEFICIENT, clear)
    )
    return Separation(
        sources=sources,
        unmixing=matmul(whitener, fit.basis.conj()).T,
        mixing=matmul(transform, cross(basis, x - mean)).T,
        mean=mean,
        labels=fit.labels,
        uncertainty=fit.uncertainty,
        residual=fit.residual,
        status=either_failure(status, fit.status),
        sizes=sizes,
    )


@partial(quick_jit, static_argnums=0)
def _shifted_couplings(recipe: _Recipe, sources: Signals, shifts: Array) -> Array:
    """For each row of ``shifts``, the couplings once each source is rolled in time by its own."""
    t, n = sources.shape

    def of(shift: Array) -> Array:
        rolled = jnp.take_along_axis(sources, (jnp.arange(t)[:, None] + shift) % t, axis=0)
        stack, task = to_stack(recipe.matrices(rolled)), recipe.task((1,) * n, sources)
        if task.criterion == "pham":
            return couplings(Pham(stack, jnp.eye(n, dtype=bool), jnp.zeros(()), True))
        return couplings(off_block(task, stack))

    return lax.map(of, shifts)


def _proposed(recipe: _Recipe, x: Signals, key: Array | None) -> tuple[int, ...]:
    """Separate single sources, and group those that are more coupled than when shifted in time."""
    host = np.asarray(x)
    require_finite("signals", host)
    size = np.abs(host).max(axis=0)
    scaled = (host - host.mean(axis=0)) / np.where(size > 0, size, 1)
    n = max(1, int(np.linalg.matrix_rank(scaled, tol=4 * rounding_level(x) * host.size**0.5)))
    singles = _separate(recipe, (1,) * n, x)
    if n == 1 or not np.isfinite(np.asarray(singles.sources)).all():
        return (1,) * n
    # Each source gets a slot of its own, so that no two stay nearly aligned.
    rng, slots = generator(key), np.tile(np.arange(n), (_SURROGATES, 1))
    shifts = (rng.permuted(slots, axis=1) + rng.uniform(0, 0.5, slots.shape)) * len(x) / n
    rolls = jnp.asarray(np.vstack([np.zeros(n), shifts]).astype(np.int32))
    found = np.asarray(_shifted_couplings(recipe, singles.sources, rolls), np.float64)
    return propose_sizes(found[0], found[1:])


def _recipe(statistic: Statistic, count: int | None, samples: int, n: int) -> _Recipe:
    check_choice("statistic", statistic, Statistic)
    if samples <= n:
        raise ValueError(f"{samples} sample(s) are too few for {n} sources; samples go in rows")
    if statistic == "cumulants":
        if count is not None:
            raise ValueError('count is for "lags" and "segments"; cumulants take every slice')
        require_memory(8 * n**4, float, "the cumulants", 'ask for fewer sources, or use "lags"')
        return _Recipe(statistic, 0)
    if count is None:
        count = max(2, min(_USUAL_COUNT, samples // (4 * n)))
    if not 2 <= positive_integer("count", count) <= samples // n:
        raise ValueError(
            f"{samples} samples of {n} sources allow from 2 to {samples // n} {statistic}, "
            f"not {count}"
        )
    return _Recipe(statistic, count)


@entry_point
@maskable
def separate_sources(
    signals: Any,
    sizes: int | Sequence[int] | None = None,
    *,
    statistic: Statistic = "cumulants",
    count: int | None = None,
    key: Array | None = None,
    check: bool = True,
) -> Separation:
    """Unmix independent sources, each of one or more dimensions, from linear mixtures of them.

    The answer does not depend on the mixing matrix. With ``sizes`` it works under jit, vmap and
    grad.

    Args:
        signals: Shape (samples, channels), real or complex.
        sizes: The static dimension of each source, or a number of one-dimensional sources. If they
            add up to less than the channels, the sources are sought in the leading principal
            components. If None, a plain call proposes them, largest first.
        statistic: What tells the sources apart. "cumulants": none is Gaussian, or only one is.
            "lags": their spectra differ. "segments": their variances change differently in time.
        count: The number of lags or segments. None stands for 32, or fewer for short signals.
        key: A JAX random key, for proposing sizes. None stands for one fixed key.
        check: As in ``decompose``.

    Returns:
        A :class:`Separation`, with ``sources`` of shape (samples, n), ``unmixing`` of shape
        (n, channels) and ``mixing`` of shape (channels, n).

    Raises:
        ValueError: A shape or an option is wrong.
        DecompositionError: The channels are dependent, or the sources are not identified.

    >>> rng = np.random.default_rng(0)
    >>> true = np.hstack([rng.normal(size=(5000, d)) * rng.random((5000, 1)) for d in (2, 1)])
    >>> separate_sources(true @ rng.normal(size=(3, 3))).sizes
    (2, 1)
    """
    x = as_inexact(signals, "signals")
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"signals must have shape (samples, channels), not {x.shape}")
    if sizes is None:
        if is_traced(x, key):
            raise ValueError("give sizes under jit, vmap or grad; a plain call proposes them")
        sizes = _proposed(_recipe(statistic, count, *x.shape), x, key)
    elif isinstance(sizes, numbers.Integral):
        sizes = (1,) * min(positive_integer("sizes", sizes), x.shape[1] + 1)
    sizes = tuple(positive_integer("sizes", size) for size in sizes)  # type: ignore[union-attr]
    if not 0 < sum(sizes) <= x.shape[1]:
        raise ValueError(f"sizes must add up to between 1 and the {x.shape[1]} channel(s)")
    result = _separate(_recipe(statistic, count, len(x), sum(sizes)), sizes, x)
    return checked(result, ("sources", "unmixing", "mixing"), _CAUSES) if check else result
