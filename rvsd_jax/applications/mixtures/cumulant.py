"""The span of a zero-mean mixture's covariances, from its fourth cumulant.

After whitening, the cumulant is 3 Sym(Σ_j w_j Δ_j ⊗ Δ_j) with Δ_j = Σ_j − I. Fitting
3 Sym(Σ_a F_a ⊗ F_a) with s − 1 symmetric matrices F_a recovers the span of the Δ_j.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, einsum, epsilon, inner, matmul, probe
from rvsd_jax.linalg.krylov import conjugate_gradients
from rvsd_jax.linalg.minimize import as_minimizer, levenberg_marquardt


def _pairings(f: Array) -> Array:
    """3 Sym(Σ_a F_a ⊗ F_a)."""
    g = einsum("aij,akl->ijkl", f, f)
    return g + g.transpose(0, 2, 1, 3) + g.transpose(0, 2, 3, 1)


def _apply(f: Array, y: Array) -> Array:
    """The same tensor applied to symmetric matrices, without forming it."""
    sandwiches = einsum("abik,akl->bil", einsum("aij,bjk->abik", f, y), f)
    return einsum("ab,aij->bij", einsum("aij,bij->ab", f, y), f) + 2 * sandwiches


def fourth_cumulant(samples: Samples, whitener: Array) -> Array:
    """Of whitened samples of mean zero. Only the distinct products of pairs are summed."""
    n = whitener.shape[1]
    rows, columns = np.triu_indices(n)
    place = np.zeros((n, n), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))

    def term(x: Array, weights: Array) -> Array:
        z = matmul(x, whitener).T
        pairs = z[rows] * z[columns]
        return matmul(pairs * weights[None], pairs.T)

    moment = samples.total(term)[place[:, :, None, None], place[None, None]]
    return moment - _pairings(jnp.eye(n, dtype=moment.dtype)[None])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CumulantModel:
    """Fit a cumulant of norm 1. A point is the stack of the F_a."""

    data: Array

    def zero_step(self, point: Array) -> Array:
        return jnp.zeros_like(point)

    def retract(self, point: Array, step: Array) -> Array:
        return point + (step + step.mT) / 2

    def renormalize(self, point: Array) -> Array:
        return point

    def loss_and_gradient(self, point: Array) -> tuple[Array, Array]:
        misfit = _pairings(point) - self.data
        return inner(misfit, misfit) / 2, 6 * einsum("ijkl,akl->aij", misfit, point)

    def solve(self, point: Array, gradient: Array, damping: Array, rtol: Array) -> Array:
        gram = einsum("aij,bij->ab", point, point)
        shift = (damping + 100 * epsilon(gram)) * jnp.trace(gram)
        inverse = lapack.inverse(
            gram + (shift + jnp.trace(gram) / 100) * jnp.eye(len(gram), dtype=gram.dtype)
        )

        def normal(step: Array) -> Array:
            step = (step + step.mT) / 2
            return 6 * jax.jvp(lambda f: _apply(f, point), (point,), (step,))[1] + shift * step

        return conjugate_gradients(
            normal,
            (gradient + gradient.mT) / 2,
            precondition=lambda r: einsum("ab,bij->aij", inverse, r),
            rtol=rtol,
            max_steps=60,
        )[0]

    def length(self, point: Array, step: Array) -> Array:
        return jnp.sqrt(inner(step, step) / inner(point, point))


def _start(cumulant: Array, count: int) -> Array:
    """Alternate between the data and the semidefinite matrices of the right rank."""
    n = len(cumulant)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        f, block = state
        flat = f.reshape(count, -1)
        g = (2 / 3) * (cumulant - _pairings(f)).reshape(n * n, -1) + cross(flat, flat)
        # The shift keeps the negative eigenvalues from taking over the subspace iteration.
        block = lapack.qr(matmul(g, matmul(g, block) + block / 4))[0]
        values, rotation = lapack.eigh(cross(block, matmul(g, block)))
        top = matmul(block, rotation[:, -count:]) * jnp.sqrt(
            jnp.maximum(values[None, -count:], 1e-6)
        )
        f = top.T.reshape(count, n, n)
        return (f + f.mT) / 2, block

    block = probe((min(2 * count + 2, n * n), n, n), cumulant.dtype, stream=10)
    start = 0 * block[:count], (block + block.mT).reshape(len(block), -1).T
    return lax.fori_loop(0, 25, step, start)[0]


def covariance_span(cumulant: Array, count: int, precision: float) -> tuple[Array, Array]:
    """The F_a, and the relative residual of their fit."""
    norm = lax.stop_gradient(jnp.sqrt(inner(cumulant, cumulant)))
    model = CumulantModel(cumulant / norm)
    found = levenberg_marquardt(model, _start(lax.stop_gradient(model.data), count), 60, precision)
    return as_minimizer(model, found.point) * jnp.sqrt(norm), jnp.sqrt(2 * found.loss)
