"""What a joint block diagonaliser minimises.

Both criteria are functions of D_i = W* B_i W alone, where W* is Wᴴ, or W⁻¹ for a similarity. So a
change of basis in the data only carries the minimiser along, and each ignores the scale of every
matrix. Both rise without bound as the columns of W become dependent.

Gradients and Hessians are relative: they are taken in E, for the step from W to W (I + E).
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, dagger, einsum, eye_like, matmul, safe_divide
from rvsd_jax.linalg.factors import inverse, whitening_map
from rvsd_jax.linalg.shapes import Flag, Matrix, Scalar, Stack
from rvsd_jax.linalg.stacks import premultiply, sum_inner, sum_outer, times, to_operators, to_stack

Kind = Literal["orthogonal", "similarity", "congruence"]
Pattern = Bool[Array, "n n"]
"""Which entries lie inside a block."""
Table = Float[Array, "n n"]
_LEAST_CURVATURE = 1e-3
_MOST_TERMS = 64


class Task(NamedTuple):
    """What is static about a fit."""

    kind: Kind
    sizes: tuple[int, ...]
    criterion: Literal["auto", "pham", "off_block", "pooled"] = "auto"
    """For a congruence, "auto" is Pham's where that suits the matrices. Only one need compile."""
    real: bool = False
    """Whether the basis is real even if the matrices are not. Only with Pham's criterion."""

    @property
    def labels(self) -> np.ndarray:
        """The block number of each column."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    @property
    def diagonal(self) -> bool:
        """Whether every block is 1 × 1."""
        return max(self.sizes) == 1

    def identity(self, like: Array) -> Matrix:
        """The identity, in the dtype of the basis."""
        return jnp.eye(sum(self.sizes), dtype=like.real.dtype if self.real else like.dtype)


class Expansion(NamedTuple):
    """A criterion near one basis.

    Its Hessian is about E_ab ↦ own_ab · E_ab + mutual_ab · conj(E_ba). That is exact where the
    matrices are diagonal, and splits into a 2 × 2 system for each pair of columns.
    """

    loss: Scalar
    gradient: Matrix
    own: Table
    mutual: Table
    misfit: Scalar
    """The relative size of what lies off the blocks."""


def transformed(stack: Stack, basis: Matrix, kind: Kind) -> Stack:
    """The stack of W* B_i W."""
    rows = inverse(basis) if kind == "similarity" else dagger(basis)
    return premultiply(rows, times(stack, basis))


def diagonals(stack: Stack) -> Array:
    """Shape (m, n): the diagonal of each matrix."""
    return jnp.diagonal(stack, axis1=0, axis2=2)


def _weighted_sum(stack: Stack, weights: Array, axis: int) -> Array:
    """Σ_k stack[k] · weights[k] over the rows (axis 0) or the matrices (axis 1)."""
    if len(weights) > _MOST_TERMS or jax.default_backend() != "cpu":
        return jnp.sum(stack * jnp.expand_dims(weights, 1 - axis), axis=axis)
    # Written out, the terms make one loop, which is four times as fast as XLA's reduction.
    first, *rest = (jax.lax.index_in_dim(stack, k, axis, False) * w for k, w in enumerate(weights))
    return sum(rest, first)


def in_field(a: Matrix, basis: Matrix) -> Matrix:
    """Complex matrices may be fitted by a real basis."""
    return a if jnp.iscomplexobj(basis) else a.real


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pham:
    """½ mean_i (log det of the diagonal blocks of D_i − log det D_i), for positive definite B_i.

    This is the likelihood of Gaussian sources whose covariances change from one B_i to the next
    (Pham 2001).
    """

    stack: Stack
    inside: Pattern
    offset: Scalar
    """The mean of the stack's log determinants."""
    diagonal: bool = field(metadata={"static": True})
    """Whether every block is 1 × 1, which halves the work."""
    kind: Kind = field(default="congruence", metadata={"static": True})

    def expand(self, basis: Matrix) -> Expansion:
        """The criterion, its gradient and its approximate Hessian."""
        m, half = self.stack.shape[1], times(self.stack, basis)
        if self.diagonal:
            variances = _weighted_sum(half, basis.conj(), axis=0).real
            precisions, volume = 1 / variances, jnp.sum(jnp.log(variances))
            gradient = cross(basis, _weighted_sum(half, precisions, axis=1))
        else:
            matrices = to_operators(premultiply(dagger(basis), half))
            roots = jax.vmap(whitening_map)(jnp.where(self.inside, matrices, 0))
            variances, precisions = diagonals(to_stack(matrices)).real, abs2(roots).sum(axis=2)
            volume = -2 * jnp.sum(jnp.log(diagonals(to_stack(roots)).real))
            gradient = einsum("iab,icb->ac", matmul(matrices, roots), roots.conj())
        loss = (volume / m - self.offset) / 2 - lapack.log_determinant(basis)
        own = cross(variances, precisions) / m
        gradient = in_field(jnp.where(self.inside, 0, gradient / m), basis)
        misfit = jnp.sqrt(jnp.maximum(jax.lax.stop_gradient(loss), 0) / len(basis))
        return Expansion(loss, gradient, own, jnp.where(self.inside, 0, jnp.ones_like(own)), misfit)

    def free(self, step: Matrix) -> Matrix:
        """The part of a step that can change the criterion."""
        return jnp.where(self.inside, 0, step)

    def weighted(self) -> Stack:
        """The stack, scaled so that the criterion is about half its squares off the blocks."""
        scales = jax.lax.rsqrt(diagonals(self.stack).real)
        return self.stack * scales.T[:, :, None] * scales / (2 * len(scales)) ** 0.5

    def seen_from(self, basis: Matrix) -> Self:
        """The same criterion, with the identity where ``basis`` was."""
        offset = self.offset + 2 * lapack.log_determinant(basis)
        return replace(self, stack=transformed(self.stack, basis, self.kind), offset=offset)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OffBlock:
    """n/4 · mean_i log(‖D_i on the blocks‖² + contrast · ‖D_i off them‖²) − log |det W|.

    The determinant is there for a congruence only. This is the likelihood if the entries of D_i are
    independent and Gaussian, of a size that is unknown for each matrix, with ``contrast`` times the
    variance on the blocks as off them. So a matrix that fits badly counts for less.

    With contrast 1 the minimiser is the canonical frame, in which exact blocks are orthogonal.
    That value bounds the criterion below, so exact blocks are a global minimum at any contrast.
    """

    stack: Stack
    inside: Pattern
    contrast: Scalar
    offset: Scalar
    """log |det| of the basis that the stack is already in."""
    frozen: Flag
    """Whether the basis inside each block stays as it is."""
    kind: Kind = field(metadata={"static": True})
    pooled: bool = field(default=False, metadata={"static": True})
    """Whether the matrices share one size. For the orthogonal kind this is JADE's criterion."""

    def _weights(self, stack: Stack) -> tuple[Table, Array, Array, Array]:
        """Each entry's penalty; each matrix's penalised squared norm, share and weight."""
        penalty = jnp.where(self.inside, 1, self.contrast)
        norms = jnp.sum(abs2(stack) * penalty[:, None, :], axis=(0, 2))
        norms = jnp.full_like(norms, jnp.mean(norms)) if self.pooled else norms
        shares = (norms != 0).astype(norms.dtype)
        shares *= len(stack) / 2 / jnp.sum(shares)
        return penalty, norms, shares, safe_divide(shares, norms)

    def expand(self, basis: Matrix) -> Expansion:
        """The criterion, its gradient and its approximate Hessian."""
        stack = transformed(self.stack, basis, self.kind)
        penalty, norms, shares, weights = self._weights(stack)
        loss = jnp.sum(shares * jnp.log(jnp.where(norms == 0, 1, norms))) / 2
        pulls = stack * (penalty[:, None, :] * weights[:, None])
        right, left = sum_inner(stack, pulls), sum_outer(stack, pulls)
        energy = jnp.sum(abs2(stack) * weights[:, None], axis=1)
        entries = diagonals(stack)
        mutual = 2 * penalty * cross(entries, entries * weights[:, None]).real
        misfit = jnp.sqrt(jnp.sum(jnp.where(self.inside, 0, energy)) / jnp.sum(energy))
        if self.kind == "congruence":
            loss -= self.offset + lapack.log_determinant(basis)
            gradient, own = right + left - eye_like(basis), matmul(energy + energy.T, penalty)
            # Inside a block the stationary Hessian lies between 2 and 4.
            own, mutual = jnp.where(self.inside, 3, own), jnp.where(self.inside, 0, mutual)
        else:
            gradient = right - dagger(left)
            own = jnp.maximum(matmul(energy.T, penalty) + matmul(penalty, energy.T) - mutual, 0)
            both = own + own.T
            # The scales of exact blocks are free, and must not drift with rounding error.
            scaling = both + _LEAST_CURVATURE
            own = both / 2 if self.kind == "orthogonal" else jnp.where(self.inside, scaling, own)
            mutual = jnp.zeros_like(own)
        return Expansion(loss, self.free(in_field(gradient, basis)), own, mutual, misfit)

    def free(self, step: Matrix) -> Matrix:
        """The part of a step that can change the criterion."""
        if self.kind == "orthogonal":
            return jnp.where(self.inside, 0, (step - dagger(step)) / 2)
        return jnp.where(self.inside, (step + dagger(step)) / 2 * ~self.frozen, step)

    def weighted(self) -> Stack:
        """The stack, scaled so that the criterion is about half its squares off the blocks."""
        return self.stack * jnp.sqrt(self.contrast * self._weights(self.stack)[3])[:, None]

    def seen_from(self, basis: Matrix) -> Self:
        """The same criterion, with the identity where ``basis`` was."""
        offset = self.offset + lapack.log_determinant(basis)
        return replace(self, stack=transformed(self.stack, basis, self.kind), offset=offset)


Criterion = Pham | OffBlock


def retract(basis: Matrix, step: Matrix, kind: Kind) -> Matrix:
    """W (I + E), or the Cayley transform that agrees with it and keeps W unitary."""
    if kind == "orthogonal":
        step = matmul(step, inverse(eye_like(step) - step / 2))
    return basis + matmul(basis, step)


def solve_pairs(own: Table, mutual: Table, b: Matrix) -> Matrix:
    """Apply the inverse of an :class:`Expansion`'s Hessian."""
    return (own.T * b - mutual * dagger(b)) / (own * own.T - mutual**2)
