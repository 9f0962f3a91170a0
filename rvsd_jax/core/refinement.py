"""The "refined" method: the least-squares fit from the spectral start, and whether to trust it."""

from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.core.block_model import BlockModel, Factors
from rvsd_jax.core.options import SMALL
from rvsd_jax.core.report import TRUSTED, Fit
from rvsd_jax.core.uncertainty import predicted_errors
from rvsd_jax.core.whitening import on_blocks, premultiply, sum_inner, sum_outer, times
from rvsd_jax.linalg.arrays import cross, dagger, inner, matmul, safe_sqrt
from rvsd_jax.linalg.batching import anywhere, chunked
from rvsd_jax.linalg.factors import left_inverse, on_label, orient
from rvsd_jax.linalg.minimize import as_minimizer, descend

_MAX_STEPS = 60
_CACHE_ENTRIES = 2**13  # A chunk of a batch iterates until its slowest trial is done.
_CERTAIN = 0.05
_LARGEST_RESIDUAL = 0.2


def _looks_like_noise(misfit: Array) -> Array:
    """Whether a residual is spread out. One left by wrong blocks keeps to a few directions."""
    total = inner(misfit, misfit)

    def spread(gram: Array) -> Array:
        expected = 1 / len(gram) + len(gram) / misfit.size
        return inner(gram, gram) < 1.7 * expected * total**2

    spread_out = spread(sum_inner(misfit, misfit)) & spread(sum_outer(misfit, misfit))
    return spread_out & (total < _LARGEST_RESIDUAL**2)


def _search(
    count: int, model: BlockModel, start: Factors, uncertainty: Array, balance: Array
) -> tuple[Factors, Array, Array]:
    """The minimiser, whether it converged, and its uncertainty given that of the start."""
    # Small problems converge until finite differences are good to seven digits. Large ones stop
    # at a hundredth of the noise, which takes a third of the time.
    precision = 1e-8 if len(start.rows) <= 4 * SMALL else 1e-2
    point, converged = descend(model, model.normalize(start), _MAX_STEPS, precision)

    def judged() -> Array:
        estimate = 2 * jnp.max(predicted_errors(model, point, count))
        plausible = _looks_like_noise(model.linearize(point).outside(model.data))
        return jnp.where(plausible | (uncertainty < TRUSTED), estimate, uncertainty)

    # The estimate costs as much as several fits, so it waits until the verdict depends on it.
    doubtful = uncertainty > _CERTAIN * balance
    estimate = lax.cond(anywhere(doubtful), judged, lambda: uncertainty)
    return point, converged, jnp.where(doubtful, estimate, uncertainty)


@cache
def _batched(count: int) -> Any:
    return chunked(partial(_search, count), lambda model, *_: _CACHE_ENTRIES // model.data.size)


def refine(data: Array, start: Fit, count: int) -> Fit:
    """Minimise ‖data − N · blockdiag · M⁻¹‖_F. Derivatives are those of the minimiser."""
    start, norm = lax.stop_gradient((start, jnp.sqrt(inner(data, data))))
    u_labels, v_labels = start.u_labels, start.v_labels
    model = BlockModel(data / norm, u_labels, v_labels)
    point, converged, uncertainty = _batched(count)(
        lax.stop_gradient(model),
        Factors(start.blocks, start.u_dual),
        start.uncertainty,
        start.balance,
    )
    point = as_minimizer(model, point)

    left = model.linearize(point).left * norm
    u_basis = orient(dagger(left_inverse(dagger(point.rows))), u_labels)
    v_basis = orient(left, v_labels)
    on_u, on_v = matmul(point.rows, u_basis), on_label(cross(v_basis, left), v_labels)
    misfit = data - premultiply(left, times(*point))
    return start._replace(
        u_basis=u_basis,
        v_basis=v_basis,
        blocks=on_blocks(premultiply(on_v, times(point.blocks, on_u)), u_labels, v_labels),
        residual=safe_sqrt(inner(misfit, misfit) / inner(data, data)),
        uncertainty=uncertainty,
        converged=converged,
    )
