"""The least-squares model of a CP decomposition, for ``linalg.minimize``."""

import math
import string
from dataclasses import dataclass, field
from functools import reduce
from operator import mul

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    add_scaled,
    cross,
    einsum,
    epsilon,
    eye_like,
    inner,
    matmul,
    rounding_level,
    safe_divide,
    safe_sqrt,
)
from rvsd_jax.linalg.krylov import conjugate_gradients

Factors = list[Array]
_MAX_INNER_STEPS = 150


def khatri_rao(factors: Factors) -> Array:
    """The columnwise Kronecker product."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[:, None, :] * factor[None, :, :]).reshape(-1, factor.shape[1])
    return product


def halves(shape: tuple[int, ...]) -> int:
    """Where to cut the modes so that the two sides are closest in size."""
    return min(range(1, len(shape)), key=lambda k: math.prod(shape[:k]) + math.prod(shape[k:]))


def assemble(factors: Factors) -> Array:
    """The sum of the outer products of matching columns."""
    shape = tuple(map(len, factors))
    cut = halves(shape)
    return matmul(khatri_rao(factors[:cut]), khatri_rao(factors[cut:]).T).reshape(shape)


def contractions(tensor: Array, factors: Factors) -> Factors:
    """For each mode, the tensor against the conjugates of all the other factors, in two passes."""
    cut, others = halves(tensor.shape), [factor.conj() for factor in factors]
    flat, found = tensor.reshape(math.prod(tensor.shape[:cut]), -1), []
    left, right = khatri_rao(others[:cut]), khatri_rao(others[cut:])
    for side, part in ((others[:cut], matmul(flat, right)), (others[cut:], matmul(left.T, flat).T)):
        part, names = part.reshape(*map(len, side), -1), string.ascii_uppercase[: len(side)]
        for mode, name in enumerate(names):
            rest = "".join(f",{other}r" for other in names if other != name)
            found.append(einsum(f"{names}r{rest}->{name}r", part, *side[:mode], *side[mode + 1 :]))
    return found


def column_norms(a: Array) -> Array:
    return safe_sqrt(jnp.sum(abs2(a), axis=0, keepdims=True))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CPModel:
    """Fit a tensor of norm 1. Every factor but the first has unit columns."""

    data: Array
    mask: Array | None
    """True where an entry is known, or None if all are."""
    repeats: tuple[int, ...] | None = field(default=None, metadata={"static": True})
    """How many terms share each column of the last factor, for blocks (L, L, 1)."""
    nonnegative: bool = field(default=False, metadata={"static": True})
    """If so, steps are cut off at 0, and leave alone the zeros that the gradient holds there."""

    def _sharing(self) -> np.ndarray:
        assert self.repeats is not None
        return np.eye(len(self.repeats), dtype=self.data.dtype).repeat(self.repeats, axis=1)

    def for_each_column(self, a: Array) -> Array:
        """Repeat the columns of ``a``, one for each term, as often as the term has columns."""
        return a if self.repeats is None else matmul(a, self._sharing())

    def for_each_term(self, a: Array) -> Array:
        """Add up the columns of ``a`` that belong to one term."""
        return a if self.repeats is None else matmul(a, self._sharing().T)

    def expand(self, point: Factors) -> Factors:
        """The factors, with the last one's columns repeated to match the others."""
        return [*point[:-1], self.for_each_column(point[-1])]

    def _collect(self, parts: Factors) -> Factors:
        return [*parts[:-1], self.for_each_term(parts[-1])]

    def parameters(self, point: Factors) -> int:
        """The entries of the factors, less those that a change of scale or of basis can fix."""
        ranks = self.repeats or (1,) * point[0].shape[1]
        return sum(x.size for x in point) - sum(rank**2 + len(point) - 2 for rank in ranks)

    def known_counts(self) -> list[Array]:
        """For each mode, the number of known entries in each of its slices."""
        assert self.mask is not None
        modes = range(self.mask.ndim)
        return [jnp.sum(self.mask, axis=[k for k in modes if k != mode]) for mode in modes]

    def start_from(self, point: Factors) -> Factors:
        """Normalised, and 0 in the rows of slices with no known entry. No step moves those rows."""
        if self.mask is not None:
            pairs = zip(self.known_counts(), point, strict=True)
            point = [jnp.where(known[:, None] > 0, x, 0) for known, x in pairs]
        return self.normalize(point)

    def _known(self, tensor: Array) -> Array:
        return tensor if self.mask is None else jnp.where(self.mask, tensor, 0)

    def misfit(self, point: Factors) -> Array:
        return self._known(assemble(self.expand(point)) - self.data)

    def squared_error(self, point: Factors) -> Array:
        misfit = self.misfit(point)
        return inner(misfit, misfit)

    def _chart(self, point: Factors, step: Factors) -> Factors:
        pairs = zip(point[1:], step[1:], strict=True)
        return [step[0], *(d - a * jnp.sum(a.conj() * d, axis=0, keepdims=True) for a, d in pairs)]

    def zero_step(self, point: Factors) -> Factors:
        return [jnp.zeros_like(factor) for factor in point]

    def retract(self, point: Factors, step: Factors) -> Factors:
        moved = add_scaled(point, 1, self._chart(point, step))
        if self.nonnegative:
            moved = [jnp.where(x > 0, x, 0) for x in moved]
        return self.normalize(moved)

    def normalize(self, point: Factors) -> Factors:
        """The same tensor, with its weights in the first factor."""
        norms = [column_norms(factor) for factor in point]
        weights = math.prod(self.expand([x.astype(self.data.dtype) for x in norms])[1:])
        return [point[0] * weights, *map(safe_divide, point[1:], norms[1:], strict=True)]

    def renormalize(self, point: Factors) -> Factors:
        return point

    def loss_and_gradient(self, point: Factors) -> tuple[Array, Factors]:
        misfit = self.misfit(point)
        parts = contractions(misfit, self.expand(point))
        gradient = self.gradient(point, parts)
        if self.nonnegative:
            pairs = zip(point, gradient, strict=True)
            gradient = [jnp.where((x > 0) | (g < -rounding_level(g)), g, 0) for x, g in pairs]
        return inner(misfit, misfit) / 2, gradient

    def gradient(self, point: Factors, parts: Factors) -> Factors:
        """A gradient in the chart, from that in the expanded factors."""
        return self._chart(point, self._collect(parts))

    def _normal(self, factors: Factors, grams: Factors, step: Factors) -> Factors:
        """The Gauss–Newton matrix times a step. With no entry missing it needs only the Grams."""
        if self.mask is not None:
            change = jax.jvp(assemble, (factors,), (step,))[1]
            return contractions(self._known(change), factors)
        mixed, found = [cross(a, d).T for a, d in zip(factors, step, strict=True)], []
        for n, (factor, change) in enumerate(zip(factors, step, strict=True)):
            rest, moved = grams[:n] + grams[n + 1 :], mixed[:n] + mixed[n + 1 :]
            product, slope = jax.jvp(math.prod, (rest,), (moved,))
            found.append(matmul(change, product) + matmul(factor, slope))
        return found

    def solve(self, point: Factors, gradient: Factors, damping: Array, rtol: Array) -> Factors:
        factors = self.expand(point)
        grams = [cross(factor, factor).T for factor in factors]
        blocks = [reduce(mul, grams[:n] + grams[n + 1 :]) for n in range(len(grams))]
        if self.repeats is not None:
            blocks[-1] = matmul(matmul(self._sharing(), blocks[-1]), self._sharing().T)
        # Nearly parallel columns leave real curvature far below 1, so the damping is scaled down.
        shift = damping**2 + damping / 100 + 10 * epsilon(damping)
        ridges = [shift * (jnp.diagonal(x).real[None] + epsilon(x)) for x in blocks]
        inverses = [
            lapack.inverse(x + eye_like(x) * r) for x, r in zip(blocks, ridges, strict=True)
        ]

        def movable(step: Factors) -> Factors:
            if not self.nonnegative:
                return step
            return [d * ((x > 0) | (g != 0)) for d, x, g in zip(step, point, gradient, strict=True)]

        def apply(step: Factors) -> Factors:
            image = self._collect(self._normal(factors, grams, self.expand(step)))
            return movable([x + r * d for x, r, d in zip(image, ridges, step, strict=True)])

        # The scalings are left free, which is quicker; their part of the step then moves to the
        # first factor, whose columns carry the weights.
        scaling = jnp.sum(point[0].conj() * gradient[0], axis=0, keepdims=True)
        scalings = self._collect([scaling] * len(point))
        free = [
            gradient[0],
            *(g + a * s for g, a, s in zip(gradient[1:], point[1:], scalings[1:], strict=True)),
        ]
        step, _ = conjugate_gradients(
            apply,
            free,
            precondition=lambda r: movable(list(map(matmul, r, inverses, strict=True))),
            rtol=rtol,
            max_steps=_MAX_INNER_STEPS,
        )
        along = [
            jnp.sum(a.conj() * d, axis=0, keepdims=True) for a, d in zip(point, step, strict=True)
        ]
        first = step[0] + point[0] * sum(self.expand(along)[1:])
        return self._chart(point, [first, *step[1:]])

    def length(self, point: Factors, step: Factors) -> Array:
        return jnp.sqrt(inner(step, step) / inner(point, point))
