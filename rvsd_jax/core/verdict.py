"""Whether to trust the blocks: every rule and threshold behind the status of a counted problem.

The stages only measure. A split's *uncertainty*, the rough size of its largest subspace error,
comes from the margins of the adjoint operator. If that leaves a least-squares fit in doubt, the
fit's own predicted error takes its place, provided that blocks explain the data better than
chance. Every test is written so that NaN fails it.

The thresholds were set on planted problems; docs/benchmarks.md gives their error rates.
"""

from functools import reduce

import jax.numpy as jnp
from jax import lax

from rvsd_jax.core.eigen_split import Split
from rvsd_jax.core.evidence import weigh_evidence
from rvsd_jax.core.problem import Problem
from rvsd_jax.core.status import Status, first_failure
from rvsd_jax.core.uncertainty import predicted_errors
from rvsd_jax.discovery.thresholds import CHANCE
from rvsd_jax.linalg.arrays import abs2, dagger, gram_rounding_level, rounding_level
from rvsd_jax.linalg.factors import left_inverse, orthonormalize
from rvsd_jax.linalg.shapes import Flag, Integer, Scalar
from rvsd_jax.linalg.stacks import tall, times
from rvsd_jax.solvers.variable_projection import BlockModel, Factors

TRUSTED = 0.5
"""A result is ok only if its uncertainty is below this."""
_CERTAIN = 0.05
"""Below this uncertainty, times the balance, a fit is not examined further."""
_LARGEST_RESIDUAL = 0.2
"""Operators with no structure can be fitted this well, so a larger misfit is not just noise."""
_GOOD_FIT, _FAIR_FIT = 0.01, 0.05
"""Residuals below which a small gap means further blocks, and not noise."""
_NARROW_GAP, _VANISHING_GAP, _ONE_BLOCK_GAP = 0.05, 1e-3, 3e-3
_AGREEING_STARTS = 3
"""Once this many starts reach the same best fit, no more are tried."""
_CONTRADICTION = 4
"""Margins measured in two ways on the same problem agree to within this factor."""


def _ratio(split: Split) -> Scalar:
    """floor / gap, which bounds the error of the null space (Wedin's sin θ theorem)."""
    return jnp.maximum(split.floor, rounding_level(split.floor) / 3) / split.gap


def _balance(problem: Problem, split: Split) -> Scalar:
    """The least ratio of scales that whitening or the restriction to U and V met."""
    return reduce(jnp.minimum, [x.weakest for x in (*problem.given, *problem.found)], split.balance)


def split_uncertainty(problem: Problem, split: Split) -> Scalar:
    """The rough error of a split, from its margins and from the defect of its projectors."""
    errors = [2.5 * split.defect, *(x.error for x in problem.found)]
    uncertainty = reduce(jnp.maximum, errors, 1.25 * _ratio(split))
    return lax.stop_gradient(uncertainty.astype(split.defect.dtype))


def contradicts(problem: Problem, measured: Split, claimed: Split) -> Flag:
    """Whether a split promises much more than is measured, as one of other operators would."""
    found, promised = (split_uncertainty(problem, x) for x in (measured, claimed))
    as_promised = found < jnp.minimum(_CONTRADICTION * promised, TRUSTED)
    gap_closed = (claimed.gap > _NARROW_GAP) & (_CONTRADICTION * measured.gap < _NARROW_GAP)
    return claimed.sizes_match & (((promised < TRUSTED) & ~as_promised) | gap_closed)


def is_clear(uncertainty: Scalar) -> Flag:
    """Whether a start is so sure that no other is tried."""
    return uncertainty <= TRUSTED / 2


def worth_restarting(
    problem: Problem,
    split: Split,
    uncertainty: Scalar,
    residual: Scalar,
    votes: Integer,
    tried: Integer,
) -> Flag:
    """Whether to try another start, when ``votes`` of those ``tried`` have reached this fit."""
    hopeful = residual < jnp.where(tried < 2, 1, _LARGEST_RESIDUAL)
    hopeful &= _balance(problem, split) > rounding_level(residual)
    return hopeful & ~is_clear(uncertainty) & (votes < _AGREEING_STARTS)


def needs_a_second(uncertainty: Scalar, residual: Scalar) -> Flag:
    """Whether a large problem's fit stands only if another start reaches it too.

    One column in the wrong block is so small a part of such a problem that heavy noise hides it.
    """
    return ~(uncertainty < TRUSTED) & ~(residual < _GOOD_FIT)


def worth_examining(problem: Problem, split: Split, uncertainty: Scalar) -> Flag:
    """Examining a fit costs as much as several, so it waits until the verdict depends on it."""
    return uncertainty > _CERTAIN * _balance(problem, split)


def _separation(model: BlockModel, point: Factors) -> Scalar:
    """The least sine between a block's vector and the other blocks, in the metric Σ B_iᴴ B_i."""
    images = tall(times(model.data, dagger(left_inverse(dagger(point.rows)))))
    transform = orthonormalize(orthonormalize(images, model.u_labels).basis).transform
    return lax.rsqrt(jnp.max(jnp.sum(abs2(transform), axis=1)))


def examine_fit(
    split: Split,
    uncertainty: Scalar,
    model: BlockModel,
    point: Factors,
    residual: Scalar,
    repeated: Flag,
) -> tuple[Scalar, Flag]:
    """The uncertainty of the least-squares fit from a split, and whether its sizes are right.

    ``repeated`` says that another start reached the same fit, or that there is no other start.
    """
    estimate = 1.5 * jnp.max(predicted_errors(model, point, split.num_blocks, samples=3))
    evidence = weigh_evidence(model, point)
    # With few degrees of freedom, even a small ratio of floor to gap may be chance.
    by_chance = evidence.implausible & (uncertainty**evidence.freedom > CHANCE**2)
    clear = (uncertainty < TRUSTED) & ~by_chance
    white = evidence.white & (residual < _LARGEST_RESIDUAL)
    # Noise that is not white may lie in the worst direction, which is at most this much worse.
    estimate *= jnp.where(clear | white, 1, jnp.sqrt(evidence.freedom))
    # Sizes that fit the data convincingly overrule the traces of noisy projectors.
    sizes_match = split.sizes_match | (evidence.convincing & white & repeated)
    # Least squares can cancel two blocks against each other. They are then closer than their error.
    stands = (clear | evidence.convincing) & (_separation(model, point) > estimate)
    return jnp.where(stands, estimate, jnp.maximum(uncertainty, TRUSTED)), sizes_match


def _has_further_blocks(split: Split, residual: Scalar, uncertainty: Scalar) -> Flag:
    """Extra null vectors show as a gap about as small as the floor, on data that fit well."""
    assert split.margins is not None
    gap, reduced, resolution = split.gap, split.margins.reduced, gram_rounding_level(split.gap)
    # Unless the form is reduced, ill conditioning alone can make the gap small. It must then be
    # as small as the solver can resolve.
    vanishes = gap < jnp.where(reduced, _VANISHING_GAP, min(4 * resolution, _VANISHING_GAP))
    # Conditioning shrinks the gap by about the square of the balance, and explains no more.
    unexplained = reduced | (gap < _VANISHING_GAP * split.balance**2)
    unclear = (_ratio(split) > 0.1) | (uncertainty >= TRUSTED) | (unexplained & (gap < resolution))
    fits = residual < _GOOD_FIT
    return (vanishes & (unclear | ~fits)) | (unclear & fits & (gap < _NARROW_GAP))


def decide(
    problem: Problem, split: Split, residual: Scalar, uncertainty: Scalar
) -> tuple[Scalar, Integer]:
    """The final uncertainty, and the status."""
    assert split.margins is not None
    uncertainty = reduce(jnp.maximum, [x.error for x in problem.given], uncertainty)
    uncertainty = jnp.where(jnp.isnan(residual + _ratio(split) + uncertainty), jnp.inf, uncertainty)
    degenerate = _has_further_blocks(split, residual, uncertainty)
    # The gap of the blocks found, as opposed to that of the data, means little unless they fit.
    of_blocks = split.margins.of_blocks
    uncertainty = jnp.where(of_blocks & degenerate, jnp.maximum(uncertainty, TRUSTED), uncertainty)
    degenerate &= ~of_blocks | (residual < _FAIR_FIT)
    if split.num_blocks == 1:  # The identity is null whatever the noise: the floor says nothing.
        degenerate = split.gap < _ONE_BLOCK_GAP
    return uncertainty, first_failure(
        (Status.NOT_FINITE, problem.finite),
        (Status.ZERO, problem.scale > 0),
        (Status.RANK_DEFICIENT, _balance(problem, split) > rounding_level(residual)),
        (Status.DEGENERATE, ~degenerate),
        (Status.TOO_NOISY, uncertainty < TRUSTED),
        (Status.WRONG_SIZES, split.sizes_match),
        (Status.NOT_CONVERGED, split.converged),
    )


def combined(outer: Integer, inner: Integer) -> Integer:
    """One status from that of a call and that of the method inside it, which saw scaled input."""
    bad_input = (outer == int(Status.NOT_FINITE)) | (outer == int(Status.ZERO))
    return jnp.where(bad_input | (inner == int(Status.OK)), outer, inner)
