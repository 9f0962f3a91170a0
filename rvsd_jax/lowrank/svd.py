"""The truncated singular value decomposition."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    as_key,
    dagger,
    is_traced,
    matmul,
    probe,
    rounding_level,
    safe_divide,
    safe_sqrt,
)
from rvsd_jax.linalg.checks import check_choice, positive_integer, require_finite
from rvsd_jax.linalg.failure import fail_unless
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank import krylov
from rvsd_jax.lowrank.dense import right_spectrum
from rvsd_jax.lowrank.derivatives import known_svd, moving_subspace
from rvsd_jax.lowrank.maps import Map, as_map

Solver = Literal["auto", "exact", "krylov"]
TOLERANCE = 1e-4


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class SVD:
    """a ≈ u · diag(s) · vt. It unpacks as ``u, s, vt``.

    Attributes:
        u: Shape (m, rank), with orthonormal columns.
        s: The singular values, descending.
        vt: Shape (rank, n), with orthonormal rows.
        residual: The largest ‖aᴴ u_i − s_i v_i‖ / s_i, rounding aside; 0 for the exact solver.
        ok: Whether the data are finite and ``residual`` is within ``tol``.
        _factors: Two factors of the approximation that stay smooth where singular values tie or
            vanish. ``dataclasses.replace`` drops them, as it should: they no longer belong to its
            result.
    """

    u: Array
    s: Array
    vt: Array
    residual: Array
    ok: Array
    _factors: Any = field(default=None, init=False, repr=False)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = (x.name for x in fields(self))
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> SVD:
        return _with_factors(cls(*children[:-1]), children[-1])

    def __iter__(self) -> Iterator[Array]:
        return iter((self.u, self.s, self.vt))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 3

    @property
    @entry_point
    @maskable
    def approximation(self) -> Array:
        """The best approximation of this rank. Differentiate this, not ``u * s @ vt``."""
        if self._factors is not None:
            return matmul(*self._factors)
        return matmul(self.u * self.s[..., None, :], self.vt)


def _with_factors(found: SVD, factors: tuple[Array, Array] | None) -> SVD:
    object.__setattr__(found, "_factors", factors)
    return found


def sign_factors(vectors: Array) -> Array:
    """The unit factors that make the largest entry of each column real and positive."""
    fixed = lax.stop_gradient(vectors)
    largest = jnp.take_along_axis(vectors, jnp.argmax(abs2(fixed), axis=0)[None], axis=0)
    return largest.conj() / jnp.abs(largest)


def _svd(a: Map, rank: int, exact: bool, tol: float, max_steps: int, key: Array | None) -> SVD:
    """For a matrix with at least as many rows as columns, unless the right side alone matters."""
    if exact:
        values, vectors = right_spectrum(a.dense())
        residual = 0 * values[0]
    else:
        shape = a.shape[1], krylov.block_width(rank)
        start = (
            probe(shape, a.dtype, 7)
            if key is None
            else jax.random.normal(as_key(key), shape, a.dtype)
        )
        values, vectors, residual = krylov.right_vectors(a, rank, start, tol, max_steps)
    scale = jnp.where(values[0] > 0, values[0], 1)
    v, squares = vectors[:, :rank], (values / scale) ** 2
    if not a.constant:
        unit = 1 / scale  # The derivative of a quotient would form 1 / scale², which overflows.
        v = moving_subspace(lambda x: a.adjoint(a(x) * unit) * unit, vectors, squares, rank, tol)
    image = a(v)
    u, triangle = lapack.qr(image / scale)
    pivots = jnp.diagonal(triangle)
    u = u * jnp.where(pivots == 0, 1, jnp.sign(pivots))[None, :]
    u, s, turn = known_svd(rounding_level(values), image, u, values[:rank])
    found = SVD(u, s, dagger(matmul(v, turn)), residual, residual <= tol)
    return _with_factors(found, (image, dagger(v)))


def _oriented(a: Map, *options: Any) -> SVD:
    if a.shape[0] >= a.shape[1]:
        found = _svd(a, *options)
        u, vt, (left, right) = found.u, found.vt, found._factors
    else:
        found = _svd(a.adjoint, *options)
        vt, u, right, left = map(dagger, (found.u, found.vt, *found._factors))
    signs = sign_factors(dagger(vt))
    return _with_factors(replace(found, u=u * signs, vt=vt * dagger(signs)), (left, right))


_compiled = jax.jit(_oriented, static_argnums=(1, 2, 3, 4))
_compiled_upright = jax.jit(_svd, static_argnums=(1, 2, 3, 4))


def check_rank(rank: Any, shape: tuple[int, ...]) -> int:
    """Require a rank that a matrix of this shape can have."""
    if positive_integer("rank", rank) > min(shape):
        raise ValueError(f"rank {rank} is more than a matrix of shape {shape} can have")
    return int(rank)


def within_tolerance(result: Any, tol: float) -> Any:
    """Raise if a concrete iteration fell short; under a transformation, give NaN."""
    residual, ok = result.residual, result.ok

    def error() -> RuntimeError:
        require_finite("the data", reached := float(residual))
        return RuntimeError(
            f"the iteration reached a residual of {reached:.2g}, not {tol:.2g}: the spectrum is "
            'flat; raise max_steps or tol, or use solver="exact"'
        )

    return jax.tree.map(
        lambda x: x if x is residual or x is ok else fail_unless(ok, x, error), result
    )


def solve(
    a: Map,
    rank: int,
    solver: Solver,
    tol: float,
    max_steps: int,
    key: Array | None,
    upright: bool = False,
) -> SVD:
    """The unchecked SVD. ``upright`` iterates on the right side even if it is the longer."""
    check_choice("solver", solver, Solver)
    rank, short, long = check_rank(rank, a.shape), min(a.shape), max(a.shape)
    if not 0 <= tol < 1:
        raise ValueError(f"tol must be from 0 to below 1, not {tol}")
    small = solver == "auto" and a.is_dense and short <= 6 * krylov.block_width(rank)
    exact = solver == "exact" or small or not krylov.fits_window(rank, short)
    require_memory(4 * long * (short if exact else 8 * rank), a.dtype, f"an SVD of rank {rank}")
    options = rank, exact, float(tol), positive_integer("max_steps", max_steps), key
    if a.free:  # It may close over traced values, which must not enter a lasting cache.
        return jax.jit(partial(_svd if upright else _oriented, a, *options))()
    return (_compiled_upright if upright else _compiled)(a, *options)


@entry_point
@maskable
def svd(
    a: Any,
    rank: int,
    *,
    solver: Solver = "auto",
    tol: float = TOLERANCE,
    max_steps: int = 300,
    key: Array | None = None,
    check: bool = True,
) -> SVD:
    """The best approximation of a given rank, as ``u, s, vt``.

    Works under jit, vmap and grad. The derivatives of the subspaces and of ``approximation``
    are right when values tie on either side of the cut, and on rank-deficient input. The largest
    entry of each row of ``vt`` is positive.

    Args:
        a: An array, a SciPy or JAX sparse matrix, a NumPy memory map, a SciPy
            ``LinearOperator`` or a :class:`LinearMap`.
        rank: Static.
        solver: "exact" is LAPACK, "krylov" is randomised block Lanczos, and "auto" picks by
            shape. A matrix too small to hold a Krylov basis is always solved exactly.
        tol: The ``residual`` at which the iteration stops. Vectors are accurate to about ``tol``
            over their relative gap, and values to about its square.
        max_steps: Each step is one product with ``a`` and one with its transpose.
        key: For the starting block. None stands for a fixed one, so results repeat.
        check: Whether falling short of ``tol`` raises (plain call) or gives NaN (traced).

    Returns:
        An :class:`SVD`. For ``a`` of shape (m, n), ``u`` has shape (m, rank), ``s`` has (rank,)
        and descends, and ``vt`` has (rank, n).

    >>> u, s, vt = svd(jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2)
    >>> s.tolist()
    [3.0, 2.0]
    """
    found = solve(as_map(a), rank, solver, tol, max_steps, key)
    return within_tolerance(found, tol) if check else found


@entry_point
@maskable
def latent_factors(a: Any, rank: int, **options: Any) -> tuple[Array, Array]:
    """Coordinates of the rows and of the columns, each scaled by the root of the singular values.

    Args:
        a, rank, options: As in :func:`svd`.

    Returns:
        For ``a`` of shape (m, n), ``rows`` of shape (m, rank) and ``columns`` of shape (n, rank).
        ``rows @ columns.T`` is the best approximation of this rank.

    >>> rows, columns = latent_factors(jnp.diag(jnp.array([1.0, 9.0, 4.0])), 2)
    >>> jnp.diag(rows @ columns.T).round().tolist()
    [0.0, 9.0, 4.0]
    """
    u, s, vt = found = svd(a, rank, **options)
    top = lax.stop_gradient(jnp.where(s[0] > 0, s[0], 1))
    root = (safe_sqrt(s / top) * jnp.sqrt(top))[None, :]
    if not is_traced(s):
        return u * root, vt.T * root
    # Zero, but with the part of the product's derivative that the factors miss where values tie.
    (left, right), v = found._factors, lax.stop_gradient(dagger(vt))
    missed = matmul(left, matmul(right, v)) - matmul(u * s[None, :], matmul(vt, v))
    missed = jnp.where(s > rounding_level(s) * s[0], missed - lax.stop_gradient(missed), 0)
    return u * root + safe_divide(missed, lax.stop_gradient(root)), vt.T * root
