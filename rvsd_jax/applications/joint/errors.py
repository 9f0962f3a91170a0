"""How far the misfit may have moved a minimiser, and whether it is identified at all.

The misfit between two blocks gives the noise there. Noise of that size in the gradient has about
the covariance of the Gauss–Newton matrix M, and moves the minimiser by the inverse of the Hessian
H. The difference matters: noise alone makes two equal blocks look distinct to M, but not to H.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact

from rvsd_jax.applications.joint.criteria import Criterion, Expansion, Table
from rvsd_jax.applications.joint.lbfgs import preconditioner, relative_gradient
from rvsd_jax.linalg.arrays import abs2, dagger, epsilon, matmul, probe, rounding_level, safe_divide
from rvsd_jax.linalg.krylov import conjugate_gradients
from rvsd_jax.linalg.shapes import Flag, Matrix, Scalar

_SAMPLES = 4
_RTOL, _MOST_STEPS = 1e-3, 200
_FLAT = 0.1
"""A direction is flat if rounding error makes up this share of its curvature."""


class Errors(NamedTuple):
    samples: Inexact[Array, "k n n"]
    """Typical errors E, where the true basis is W (I + E). NaN if the fit leaves no freedom."""
    identified: Flag


def _noise(criterion: Criterion, labels: np.ndarray, like: Matrix) -> tuple[Table, Table, Scalar]:
    """For each pair of blocks, the variance and the mean misfit; and the entries' redundancy."""
    off = jnp.where(criterion.inside[:, None, :], 0, criterion.weighted())
    energy, same = abs2(off), criterion.inside.astype(off.real.dtype)
    # A Hermitian or skew matrix holds one number for each pair of columns, and others hold two.
    totals = jnp.sum(energy, axis=(0, 2))
    symmetry = safe_divide(jnp.sum((off * off.transpose(2, 1, 0)).real, axis=(0, 2)), totals)
    numbers = jnp.sum(2 / (1 + symmetry**2))
    numbers *= 1 if off.dtype == like.dtype else 2  # To a real basis, a complex entry is two.
    freedom = numbers - (1 if criterion.kind == "orthogonal" else 2)
    counts = np.bincount(labels)[labels].astype(same.dtype)
    misfit = matmul(same, matmul(energy.sum(axis=1), same)) / np.outer(counts, counts)
    misfit += misfit.T
    exact = jnp.sum(totals) == 0
    variance = misfit / jnp.where(exact, 1, jnp.where(freedom > 0.5, freedom, jnp.nan))
    return variance, misfit, 2 * len(totals) / numbers


def _of_pairs(at: Expansion, spurious: Table, inside: Array, floor: Scalar) -> tuple[Table, Flag]:
    """For 1 × 1 blocks: the diagonal of H⁻¹ M H⁻¹, with H = M − ``spurious``."""
    root = jnp.sqrt(at.own * at.own.T)
    # Scaled to a unit diagonal, each pair's M has the eigenvectors (1, ±1).
    values = jnp.stack([root + at.mutual, root - at.mutual])
    gains = jnp.maximum(values, floor) / jnp.maximum(values - spurious, floor) ** 2
    identified = jnp.all(inside | (_FLAT * jnp.min(values, axis=0) > floor))
    return jnp.mean(gains, axis=0) * jnp.nan_to_num(root / at.own, nan=1), identified


def _sampled(
    criterion: Criterion, at: Expansion, like: Matrix, floor: Scalar
) -> tuple[Array, Flag]:
    """For larger blocks: H⁻¹ M^½ z for white z, with M by pairs of columns."""
    hessian = jax.linearize(lambda e: relative_gradient(criterion, e), jnp.zeros_like(like))[1]
    precondition = preconditioner(criterion, at._replace(own=at.own + floor))

    def outside(x: Matrix) -> Matrix:
        return jnp.where(criterion.inside, 0, criterion.free(x))

    cosine = jnp.clip(safe_divide(at.mutual, jnp.sqrt(at.own * at.own.T)), -1, 1)
    plus, minus = jnp.sqrt(1 + cosine), jnp.sqrt(1 - cosine)

    def respond(b: Matrix) -> Matrix:
        return conjugate_gradients(
            lambda x: outside(hessian(x)) + floor * x,
            outside(b),
            precondition=lambda x: outside(precondition(x)),
            rtol=_RTOL,
            max_steps=_MOST_STEPS,
        )[0]

    white = probe((_SAMPLES + 1, *like.shape), like.dtype)
    noise = jnp.sqrt(at.own) * ((plus + minus) * white + (plus - minus) * dagger(white)) / 2
    if criterion.kind == "orthogonal":  # Projecting on skew matrices will halve the variance.
        noise *= 2**0.5
    # The first sample stays white: its response times the floor is its part along flat directions.
    responses = lax.map(respond, noise.at[0].set(white[0]))
    return responses[1:], jnp.sqrt(jnp.sum(abs2(responses[0]))) * floor < epsilon(like) ** (1 / 6)


def likely_errors(criterion: Criterion, labels: np.ndarray, like: Matrix, blur: Scalar) -> Errors:
    """The errors of the identity, as the minimiser of ``criterion``.

    ``blur`` is the relative size that the data's rounding errors have in this basis.
    """
    at = criterion.expand(jnp.eye(len(like), dtype=like.dtype))
    variance, misfit, redundancy = _noise(criterion, labels, like)
    curvature = 2 * jnp.sum(abs2(criterion.weighted())) / len(like)  # Of unrelated blocks.
    floor = jnp.maximum(rounding_level(like), blur**2) * curvature
    if labels[-1] == len(labels) - 1:
        spurious = misfit if jnp.iscomplexobj(like) else misfit * redundancy
        gains, identified = _of_pairs(at, spurious, criterion.inside, floor)
        responses = jnp.sqrt(gains)[None].astype(like.dtype)
    else:
        responses, identified = _sampled(criterion, at, like, floor)
    return Errors(jnp.where(criterion.inside, 0, responses * jnp.sqrt(variance)), identified)
