"""The odds that a least-squares fit has found blocks, against operators with no structure.

This is the test of ``discovery.verdict.evidence``, for labels that are traced. The alternative
to blocks with white noise is Gaussian operators that are mixed by any matrices on both sides.
Those too leave a small misfit if they are few or ill conditioned, so the misfit cannot decide.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rvsd_jax.discovery.thresholds import BASIS_COST, CHANCE, DENSE
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, epsilon, eye_like, inner, matmul
from rvsd_jax.linalg.factors import on_label, orthonormalize
from rvsd_jax.linalg.stacks import premultiply, sum_inner, sum_outer, whiten_u, whiten_v
from rvsd_jax.solvers.variable_projection import BlockModel, Factors

_CONCENTRATED = 1.7


class Evidence(NamedTuple):
    """The first two are false if all operators of this shape fit exactly, as pencils do."""

    convincing: Array
    """Whether the odds for the blocks are above 1 / CHANCE."""
    implausible: Array
    """Whether they would fall short even if the bases had cost less."""
    white: Array
    """Whether the misfit is spread out. One left by a false cut keeps to a few directions."""
    freedom: Array
    """The misfit's degrees of freedom."""


def _is_white(misfit: Array) -> Array:
    def spread(gram: Array) -> Array:
        expected = 1 / len(gram) + len(gram) / misfit.size  # The second moment of a Wishart matrix.
        return inner(gram, gram) < _CONCENTRATED * expected * inner(misfit, misfit) ** 2

    return spread(sum_inner(misfit, misfit)) & spread(sum_outer(misfit, misfit))


def _log_variances(stack: Array) -> tuple[Array, Array]:
    """The logarithm of the variance that whitening takes out of each column, and of each row."""
    half, on_u = whiten_u(stack)
    on_u, on_v = (-2 * jnp.log(jnp.abs(jnp.diagonal(x))) for x in (on_u, whiten_v(half)[1]))
    return on_u, on_v


def _overlap(left: Array, rows: Array, inside: Array) -> Array | float:
    """The logarithm of the Gram determinant of the blocks' entries, or its upper bound of 0."""
    if inside.size > DENSE:
        return 0.0
    gram = jnp.kron(cross(left, left), matmul(rows.conj(), rows.T))
    gram = jnp.where(jnp.outer(inside, inside), gram, eye_like(gram))
    factor = lapack.cholesky(gram + inside.size * epsilon(gram) * eye_like(gram))
    return 2 * jnp.sum(jnp.log(jnp.abs(jnp.diagonal(factor))))


def weigh_evidence(model: BlockModel, point: Factors) -> Evidence:
    """Compare the likelihoods of the two hypotheses, with each one's parameters integrated out."""
    data, at = model.data, model.linearize(point)
    (dim_v, m, dim_u), real = data.shape, data.real.dtype
    inside = model.v_labels[:, None] == model.u_labels[None, :]
    heights, widths = (jnp.sum(inside, axis, dtype=real) for axis in (0, 1))
    own = (jnp.sum(x[:, None] == x[None, :], dtype=real) for x in (model.u_labels, model.v_labels))
    absorbed = len(heights) * dim_u + len(widths) * dim_v - sum(own)
    freedom = m * (dim_u * dim_v - jnp.sum(heights)) - absorbed
    misfit = at.outside(data)
    noise = jnp.log(inner(misfit, misfit) / jnp.maximum(freedom, 1) + epsilon(data) ** 2)

    whole = sum(map(jnp.mean, _log_variances(data))) - math.log(m * dim_u)
    left = orthonormalize(at.left, model.v_labels).basis
    scales = on_label(cross(left, at.left), model.v_labels)
    on_u, on_v = _log_variances(premultiply(scales, point.blocks))
    blocks = jnp.sum(heights * (on_u - whole)) + jnp.sum(widths * (on_v - jnp.log(m * widths)))
    cost = m * (blocks + _overlap(left, point.rows, inside))
    cost += absorbed * (math.log(m) + BASIS_COST)
    odds = (freedom * (whole - noise) - cost) / (1 if jnp.iscomplexobj(data) else 2)
    margin = jnp.where(freedom > 0, odds + math.log(CHANCE), jnp.nan)
    return Evidence(margin > 0, margin + absorbed / 2 < 0, _is_white(misfit), freedom)
