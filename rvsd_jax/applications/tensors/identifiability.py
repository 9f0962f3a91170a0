"""Whether the data fix the terms of a fit, judged at the noise that its residual implies.

Noise makes every fit unique: it parts parallel columns and gives a spare term something to fit.
So a fit counts as identified only where the data say more than noise alone would appear to.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.tensors.model import (
    CPModel,
    Factors,
    assemble,
    column_norms,
)
from rvsd_jax.applications.tensors.noise import (
    concentration,
    deviation,
    local_scales,
    product_of_others,
    strongest_noise,
)
from rvsd_jax.core.status import Status, first_failure
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    cross,
    dagger,
    epsilon,
    inner,
    matmul,
    probe,
    safe_sqrt,
)
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.factors import on_label, orthonormalize

# A norm of Gaussian noise exceeds its mean by this many deviations with probability below 1.2%.
_DEVIATIONS = 3
# At high noise the weakest step is only a few times weaker than the next, so one round is too few.
_INVERSE_ITERATIONS = 3
# A residual also holds the terms beyond the rank, which pass for strongly correlated noise. So a
# part of rank one counts as structure, not noise, if it has this share of the tensor's norm,
_STRUCTURE = 0.1
# and is this many times what white noise could give.
_UNEVEN = 2


def _known_weights(model: CPModel, point: Factors) -> Array:
    """Each term's weight as the known entries show it: a spare term can hide in the gaps."""
    if model.mask is None:
        return column_norms(point[0])
    known = model.mask.astype(point[0].real.dtype)
    return column_norms(point[0]) * jnp.sqrt(concentration(known, point))


def _weakest_step(model: CPModel, point: Factors) -> Factors:
    """A step that changes the terms much and their sum little, by inverse iteration.

    The right side is the gradient of Σ ‖d term‖² / ‖term‖², so that a step which leaves every term
    as it is has no part in it.
    """
    factors, complete = model.expand(point), replace(model, mask=None)
    members = model.for_each_column(jnp.eye(point[-1].shape[1], dtype=point[0].dtype))
    squares = model.for_each_column(model.for_each_term(column_norms(point[0]) ** 2))
    within, zero = cross(members, members) / squares, jnp.zeros((), point[0].real.dtype)

    def own_contractions(moved: Factors) -> Factors:
        grams = [cross(a, x).T for a, x in zip(factors, moved, strict=True)]
        others = (math.prod(grams[:n] + grams[n + 1 :], start=within) for n in range(len(grams)))
        return list(map(matmul, moved, others, strict=True))

    def iterate(_: Array, step: Factors) -> Factors:
        parts = jax.jvp(own_contractions, (factors,), (model.expand(step),))[1]
        step = complete.solve(point, model.gradient(point, parts), zero, zero + 1e-4)
        largest = jnp.max(jnp.stack([jnp.max(jnp.abs(x)) for x in step]))
        return [x / largest for x in step]

    start = [probe(x.shape, x.dtype, 12 + n) * column_norms(x) for n, x in enumerate(point)]
    return lax.fori_loop(0, _INVERSE_ITERATIONS, iterate, start)


def _turns(model: CPModel, factors: Factors, changes: Factors) -> Array:
    """For each mode, the squared angle by which a step turns the span of the other factors.

    That span belongs to their Khatri–Rao product K, and the angle is ‖(I − K K⁺) dK K⁺‖_F.
    """
    grams = [(cross(a, a), cross(a, d), cross(d, d)) for a, d in zip(factors, changes, strict=True)]
    turns = []
    for mode in range(len(factors)):
        (kk, kd, dd), *others = grams[:mode] + grams[mode + 1 :]
        for aa, ab, bb in others:  # The product rule, for KᴴK, KᴴdK and dKᴴdK.
            dd = dd * aa + dagger(kd) * ab + kd * dagger(ab) + kk * bb
            kk, kd = kk * aa, kd * aa + kk * ab
        if mode == len(factors) - 1:
            kk, kd, dd = (model.for_each_term(model.for_each_term(x).T).T for x in (kk, kd, dd))
        inverse = lapack.inverse(kk)
        turns.append(inner(inverse, dd - cross(kd, matmul(inverse, kd))))
    return jnp.maximum(jnp.stack(turns), 0)


def _above_rounding(squares: Array) -> Array:
    """Squared sines from a Gram matrix, or 0 where it cannot resolve them."""
    return jnp.where(squares > 1000 * epsilon(squares), squares, 0)


def _second_singular_values(weights: Array, cosines: Array) -> Array:
    """Of each pair of terms' sum, unfolded along each mode: 0 where the two are parallel."""
    others = product_of_others(cosines)
    sines = _above_rounding(1 - abs2(jnp.stack([cosines, others])))
    determinant = (weights * weights.T) ** 2 * sines[0] * sines[1]
    trace = weights**2 + weights.T**2 + 2 * weights * weights.T * (cosines * others).real
    return jnp.sqrt(2 * determinant / (trace + safe_sqrt(trace**2 - 4 * determinant)))


def _mixing_shows(model: CPModel, point: Factors, noise: Array) -> Array:
    """Whether the weakest step moves the fit further than noise accounts for.

    A step that mixes terms, and leaves their true sum alone, turns each mode's span by some θ_n.
    Each of the I_n rows of the fitted factor has taken up noise within that span, so the fitted
    sum moves by about √(Σ I_n σ_n² θ_n²), for ``noise`` σ_n. A step that moves it no further is one
    the data allow.
    """
    factors, step = model.expand(point), model.expand(_weakest_step(model, point))
    change, turns = jax.jvp(assemble, (factors,), (step,))[1], _turns(model, factors, step)
    sides = jnp.asarray(model.data.shape, turns.dtype)
    turns = turns * noise**2
    by_noise = jnp.sqrt(jnp.sum(sides * turns)) + _DEVIATIONS * jnp.sqrt(jnp.sum(turns))
    # The step comes from normal equations, which resolve no curvature below rounding.
    uncancelled = [step[0], *(d * column_norms(factors[0]) for d in step[1:])]
    by_rounding = 10 * epsilon(noise) * inner(uncancelled, uncancelled)
    return inner(change, change) > jnp.maximum(by_noise**2, by_rounding)


def _judge_rank_one(model: CPModel, point: Factors, noise: Array) -> tuple[Array, Array]:
    """Whether every term is needed, and whether the terms are unique."""
    weights, sides = _known_weights(model, point), model.data.shape
    cosines = jnp.stack([cross(x, x) for x in (x / column_norms(x) for x in point)])
    seconds, same = _second_singular_values(weights, cosines), jnp.eye(weights.size, dtype=bool)
    # Chevet's bound for each term, and for each pair, with the noise of each mode's own fibres.
    roots = jnp.sqrt(jnp.asarray(sides, noise.dtype))
    deviations = noise * local_scales(model, point)
    reaches = jnp.sum(roots[:, None] * deviations, axis=1) + jnp.max(deviations, axis=1)
    most = jnp.maximum(_STRUCTURE, _UNEVEN * noise * strongest_noise(sides))
    local = deviations[0] * jnp.minimum(most / reaches[0], 1)[None]
    reach = jnp.minimum(reaches[1], most)[None]
    # A pair that one term could replace is as spare as a term that noise could.
    sizes = jnp.where(same, weights, jnp.max(seconds, axis=0))
    needed = jnp.all(sizes > jnp.minimum(reach, reach.T))
    edges = (roots + _DEVIATIONS)[:, None, None] * jnp.maximum(local[:, None], local[:, :, None])
    parallel = jnp.sum(seconds <= edges, axis=0)
    apart = jnp.all(same | (parallel < len(point) - 2))
    # With two factors of clearly independent columns, only such pairs can be mixed (Harshman).
    least = jnp.sort(_above_rounding(jax.vmap(lapack.eigvalsh)(cosines)[:, 0]))
    independent = jnp.min(weights) * jnp.sqrt(least[-1] * least[-2]) > 3 * jnp.max(reach)
    fixed = lax.cond(
        anywhere(~independent),
        lambda: independent | _mixing_shows(model, point, jnp.mean(local, axis=1)),
        lambda: independent,
    )
    return needed, apart & fixed


def _judge_blocks(model: CPModel, point: Factors, noise: Array) -> tuple[Array, Array]:
    """The same for terms (L, L, 1), where each matrix must also need its rank."""
    assert model.repeats is not None
    labels = jnp.asarray(np.repeat(np.arange(len(model.repeats)), model.repeats))
    right = orthonormalize(point[1], labels).basis
    left = matmul(point[0], on_label(cross(right, point[1]), labels).T)
    norms = jnp.sqrt(model.for_each_term(column_norms(left) ** 2).real)
    least = 1 / jnp.max(column_norms(orthonormalize(left, labels).transform))
    needed = jnp.min(norms) > noise * strongest_noise(model.data.shape)
    needed &= least > noise * strongest_noise(model.data.shape[:2])
    # Two terms with parallel vectors are one matrix of rank L + L′, which splits in many ways.
    grams = model.for_each_term(model.for_each_term(cross(left, left) * cross(right, right)).T).T
    cosines = jnp.stack([grams / (norms * norms.T), cross(point[2], point[2])])
    ranks = jnp.asarray(model.repeats, noise.dtype)[None]
    edges = noise * (model.data.shape[2] ** 0.5 + ranks + ranks.T + 1)
    apart = jnp.eye(ranks.size, dtype=bool) | (_second_singular_values(norms, cosines)[0] > edges)
    return needed, jnp.all(apart) & _mixing_shows(model, point, noise[None])


def _rows_are_fixed(model: CPModel, point: Factors) -> Array:
    """Whether each slice has as many known entries as its row of a factor has unknowns, or none."""
    if model.mask is None:
        return jnp.asarray(True)
    pairs = zip(model.known_counts(), point, strict=True)
    return jnp.all(jnp.concatenate([(known == 0) | (known >= x.shape[1]) for known, x in pairs]))


def verdict(model: CPModel, point: Factors, squared_error: Array) -> Array:
    """RANK_DEFICIENT for a term that noise explains, DEGENERATE for terms that can be mixed."""
    model, point, squared_error = lax.stop_gradient((model, point, squared_error))
    judge = _judge_rank_one if model.repeats is None else _judge_blocks
    needed, unique = judge(model, point, deviation(model, point, squared_error))
    unique &= _rows_are_fixed(model, point)
    return first_failure((Status.RANK_DEFICIENT, needed), (Status.DEGENERATE, unique))
