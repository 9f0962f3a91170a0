"""The norms and separations that the certificate needs, each rounded in the safe direction.

The symbols are those of docs/certificates.md. Nothing here depends on the level of the noise.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from rvsd_jax.linalg.arrays import abs2, dagger, eye_like, matmul
from rvsd_jax.linalg.factors import inverse, on_label, orthonormalize, whitening_map
from rvsd_jax.linalg.shapes import Labels, Matrix, OnU, OnV, Operators, PerBlock, Scalar, Stack
from rvsd_jax.linalg.stacks import on_blocks, premultiply, sum_inner, sum_outer, times, to_stack
from rvsd_jax.theory import enclosure
from rvsd_jax.theory.enclosure import Ball, difference, exact, frobenius_norm, product, round_up
from rvsd_jax.theory.separation import Group, separation, window

# The frame whitens each block only in part: full whitening would amplify the noise by more than it
# opens σ. Any frame gives a valid certificate. The ridge is added to Gram matrices of mean
# eigenvalue 1; for planted blocks at κ = 10, any from 0.3 to 1 does about as well.
_RIDGE = 0.5


class Terms(NamedTuple):
    """Upper bounds, but for ``sigma`` and ``dif``. The operators' largest entry is 1."""

    norm: Scalar
    """‖B̃‖_F."""
    leak: Scalar
    """The norm of B̃ across U, as seen in V."""
    off_blocks: Scalar
    """‖C̃ − Λ‖_F."""
    amplification: Scalar
    """‖N⁻¹‖ ‖M‖."""
    sigma: Scalar
    """σ."""
    stretch: Array
    """Shape (3, s): k₁, k₂ and k₃, which carry a graph out of the frame."""
    oblique: Array
    """Shape (2, s): p and q, the norms of each block's projectors on U and on V."""
    below: PerBlock
    """‖H₂₁‖_F."""
    above: PerBlock
    """‖H₁₂‖_F."""
    dif: PerBlock
    """dif."""


class _Side(NamedTuple):
    """U or V: a basis that is orthonormal within each block, its inverse, and its labels."""

    basis: Ball
    dual: Ball
    labels: Labels

    @staticmethod
    def of(columns: Ball, labels: Labels) -> _Side:
        basis = enclosure.orthonormal(columns, labels)
        return _Side(basis, enclosure.inverse(basis), labels)

    def unitary(self, inside: Array) -> tuple[Ball, Ball]:
        """Q₁ in a block's columns and Q₂ in the others; and Q₁ᴴ Π Q₂, in its place in a square."""
        own = _masked(self.basis, inside)
        # Projecting a stored guess keeps the inverse's wide radius out of Q₂.
        guess = exact(orthonormalize(dagger(self.dual.mid), inside.astype(jnp.int32)).basis)
        across = difference(guess, product(own, product(own.map(dagger), guess)))
        both = enclosure.orthonormal(enclosure.where(inside, own, across), inside.astype(jnp.int32))
        both = enclosure.where(inside, own, both)
        return both, _masked(product(self.dual, both), inside[:, None] & ~inside)


def _masked(a: Ball, keep: Array) -> Ball:
    return a.map(lambda x: jnp.where(keep, x, 0))


def _between(left: Ball, stack: Ball, right: Ball) -> Ball:
    return product(left, product(stack, right, times), premultiply)


def _restricted(stack: Ball, u: Ball, v: Ball) -> tuple[Ball, Ball, Ball, Scalar]:
    """The stack and both bases in orthonormal coordinates of the bases' spans, and the leak."""
    leak = jnp.zeros((), stack.radius.dtype)
    if v.mid.shape[0] > v.mid.shape[1]:
        rows = enclosure.orthonormal(v).map(dagger)
        stack, v = product(rows, stack, premultiply), product(rows, v)
    if u.mid.shape[0] > u.mid.shape[1]:
        columns = enclosure.orthonormal(u)
        inside, rows = product(stack, columns, times), columns.map(dagger)
        leak = frobenius_norm(difference(stack, product(inside, rows, times)))
        stack, u = inside, product(rows, u)
    return stack, u, v, leak


def _scalings(stack: Stack, u: _Side, v: _Side) -> tuple[OnU, OnV]:
    """Block-diagonal T and S for the frame M = (basis of U) T and N = (basis of V) S."""
    blocks = on_blocks(premultiply(v.dual.mid, times(stack, u.basis.mid)), u.labels, v.labels)

    def partly_whiten(gram: Matrix) -> Matrix:
        mean = jnp.trace(gram).real / len(gram)
        return whitening_map(gram / mean + _RIDGE * eye_like(gram))

    right = partly_whiten(sum_inner(blocks, blocks))
    left = dagger(partly_whiten(sum_outer(blocks, blocks)))

    # Scaling M_j and N_j alike leaves the blocks as they are. Give M_j and (N⁻¹)_j equal norms.
    on_u = jnp.sum(abs2(right), axis=0)
    on_v = jnp.sum(abs2(matmul(left, v.dual.mid)), axis=1)

    def balance(labels: Labels) -> Array:
        in_u, in_v = (labels[:, None] == x.labels for x in (u, v))
        return (jnp.sum(in_v * on_v, axis=1) / jnp.sum(in_u * on_u, axis=1)) ** 0.25

    return (
        on_label(right * balance(u.labels), u.labels),
        on_label(inverse(left) * balance(v.labels), v.labels),
    )


def _norms(side: _Side, scaling: Matrix, count: int) -> tuple[Ball, Ball, Array, Array]:
    """The frame M and its inverse; their norms; and for each j, four norms of parts of them.

    The four are ‖M₋ⱼ‖, ‖M_j⁺‖, ‖(M⁻¹)_j‖ and the norm of the block's projector.
    """
    undo = enclosure.inverse(exact(scaling))
    frame, dual = product(side.basis, exact(scaling)), product(undo, side.dual)
    inside = side.labels == jnp.arange(count)[:, None]
    parts = [frame.map(lambda x: x[None]), dual.map(lambda x: x[None])]
    parts += [_masked(frame, ~inside[:, None, :])]
    parts += [_masked(x, inside[:, :, None]) for x in (undo, dual, side.dual)]
    norms = jax.vmap(enclosure.spectral_norm)(jax.tree.map(lambda *x: jnp.concatenate(x), *parts))
    return frame, dual, norms[:2], norms[2:].reshape(4, count)


def _sigma(blocks: Ball, u: _Side, v: _Side, groups: tuple[Group, ...]) -> Scalar:
    """The adjoint operator of block-diagonal operators splits over the pairs of blocks."""

    def of_pair(shapes: tuple[tuple[int, int], ...], pair: Array) -> Scalar:
        left, right = (
            window(blocks, u.labels == pair[k], v.labels == pair[k], shapes[k]) for k in range(2)
        )
        return separation(left, right, pair[0] == pair[1])

    found = []
    for first in groups:
        for second in groups:
            pairs = np.array([(j, k) for j in first.numbers for k in second.numbers], np.int32)
            found.append(lax.map(partial(of_pair, (first.shape, second.shape)), pairs))
    return jnp.min(jnp.concatenate(found))


def _block_terms(stack: Ball, u: _Side, v: _Side, group: Group, number: Array) -> Array:
    """‖H₂₁‖_F, ‖H₁₂‖_F and dif for one block."""
    in_u, in_v = u.labels == number, v.labels == number
    (q, u_slant), (r, v_slant) = u.unitary(in_u), v.unitary(in_v)
    # K = Q₂ − Q₁ (Q₁ᴴ Π Q₂) and L = R₁ᴴ + (R₁ᴴ Π R₂) R₂ᴴ. Applying the slants last multiplies their
    # wide radii, in H₁₁ and H₂₂, only by the small H₂₁.
    left = difference(exact(eye_like(r.mid)), v_slant._replace(mid=-v_slant.mid))
    right = difference(exact(eye_like(q.mid)), u_slant)
    seen = _between(left, _between(r.map(dagger), stack, q), right)
    below = frobenius_norm(_masked(seen, ~in_v[:, None, None] & in_u))
    above = frobenius_norm(_masked(seen, in_v[:, None, None] & ~in_u))
    rest, own = window(seen, ~in_u, ~in_v, group.complement), window(seen, in_u, in_v, group.shape)
    return jnp.stack([below, above, separation(rest, own)])


def certificate_terms(
    operators: Operators,
    bases: tuple[Matrix, Matrix],
    labels: tuple[Labels, Labels],
    groups: tuple[Group, ...],
    dtype: DTypeLike,
) -> Terms:
    """The terms for these operators and the blocks that the bases give, computed in ``dtype``."""
    order = np.argsort([j for group in groups for j in group.numbers])
    whole = enclosure.scaled(to_stack(operators), dtype)
    stack, *columns, leak = _restricted(whole, *(enclosure.scaled(x, dtype, 0) for x in bases))
    u, v = map(_Side.of, columns, labels, strict=True)

    right, left = _scalings(stack.mid, u, v)
    frame, _, (frame_norm, _), (u_rest, u_own, _, p) = _norms(u, right, len(order))
    _, dual, (_, dual_norm), (v_rest, v_own, v_dual, q) = _norms(v, left, len(order))
    seen = _between(dual, stack, frame)
    inside = v.labels[:, None, None] == u.labels

    each = [
        lax.map(partial(_block_terms, stack, u, v, group), np.array(group.numbers, np.int32))
        for group in groups
    ]
    below, above, dif = jnp.concatenate(each)[order].T
    return Terms(
        norm=frobenius_norm(whole),
        leak=leak,
        off_blocks=frobenius_norm(_masked(seen, ~inside)),
        amplification=round_up(frame_norm * dual_norm),
        sigma=_sigma(_masked(seen, inside), u, v, groups),
        stretch=round_up(jnp.stack([u_rest * u_own, v_rest * v_own, v_rest * v_dual])),
        oblique=jnp.stack([p, q]),
        below=below,
        above=above,
        dif=dif,
    )
