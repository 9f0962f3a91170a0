"""Products at full precision and other small array helpers."""

from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.backend import cpu
from rvsd_jax.backend.lane_rules import product
from rvsd_jax.backend.lanes import with_lane_rule

# A GPU multiplies float32 in TF32 (three digits) unless each product asks for more.
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def dagger[Either: (Array, np.ndarray)](a: Either) -> Either:
    """The conjugate transpose of the last two axes."""
    return a.swapaxes(-1, -2).conj()


def cross(a: Array, b: Array) -> Array:
    """aᴴ b, the inner products of two sets of columns."""
    if min(*a.shape[-2:], b.shape[-1]) < cpu.TRANSPOSE_FROM or jnp.iscomplexobj(a):
        return matmul(dagger(a), b)
    return matmul(lax.optimization_barrier(dagger(a)), b)


def abs2[Either: (Array, np.ndarray)](a: Either) -> Either:
    """|a|², which unlike ``abs(a) ** 2`` is smooth at zero."""
    return cast(Either, a.real**2 + a.imag**2 if jnp.iscomplexobj(a) else a * a)


def row_products[Either: (Array, np.ndarray)](a: Either, b: Either) -> Either:
    """The outer product of each row of ``a`` with the same row of ``b``, flattened."""
    return cast(Either, (a[:, :, None] * b[:, None, :]).reshape(len(a), -1))


def _real_dot(x: Array, y: Array) -> Array:
    return jnp.sum((x.conj() * y).real)


def _real_dot_in_lanes(_: Array, x: Array, y: Array) -> Array | None:
    """XLA's own sum is several times slower once it has fused the arithmetic that leads to it."""
    found = product(x.conj(), y, (((0,), (0,)), ((), ()))) if x.ndim == y.ndim == 2 else None
    return None if found is None else found.real.ravel()


_dot = with_lane_rule("real_dot", _real_dot, _real_dot_in_lanes)


def inner(a: Any, b: Any) -> Array:
    """The real inner product of two pytrees."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    first, *rest = (_dot(x.ravel(), y.ravel()) for x, y in pairs)
    return sum(rest, first)


def safe_sqrt(x: Array) -> Array:
    """The square root, with derivative 0 in place of infinity at 0. NaN stays NaN."""
    zero = x <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def safe_divide(a: Array, b: Array) -> Array:
    """a / b, and 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def poisoned(a: Array, ok: Array) -> Array:
    """NaN in the value and in its derivatives unless ``ok``: how a traced call fails."""
    return a * jnp.where(ok, 1, jnp.nan).astype(a.dtype)


def add_scaled[Tree](a: Tree, scale: Array | float, b: Tree) -> Tree:
    """a + scale · b for pytrees."""
    return jax.tree.map(lambda x, y: x + scale * y, a, b)


def select[Tree](condition: Array, a: Tree, b: Tree) -> Tree:
    """``jnp.where`` for pytrees."""
    return jax.tree.map(partial(jnp.where, condition), a, b)


def eye_like(a: Array) -> Array:
    """The identity that multiplies ``a`` on the right."""
    return jnp.eye(a.shape[-1], dtype=a.dtype)


def epsilon(a: Array) -> float:
    """The machine epsilon of an array's dtype."""
    return float(jnp.finfo(a.dtype).eps)


def rounding_level(a: Array) -> float:
    """The relative size below which a computed number cannot be told from 0: 30 epsilons."""
    return 30 * epsilon(a)


def gram_rounding_level(a: Array) -> float:
    """The same for a singular value that is computed from its square: 30 √epsilon."""
    return float(30 * epsilon(a) ** 0.5)


def tolerance(a: Array) -> float:
    """Where iterations stop: 5e-14 in float64 and 1e-6 in float32."""
    return float(epsilon(a) ** 0.85)


def single_precision(a: Array) -> np.dtype:
    """float32 for real arrays and complex64 for complex ones."""
    return np.dtype(np.complex64 if jnp.iscomplexobj(a) else np.float32)


def is_traced(*trees: Any) -> bool:
    """Whether any array belongs to a transformation, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_key(key: Any) -> Array:
    """A JAX key, from a key or an integer seed. None stands for the seed 0."""
    if key is None:  # Unlike jax.random.key, this compiles nothing.
        zeros: Any = np.zeros(2, np.uint32)
        return jax.random.wrap_key_data(zeros, impl="threefry2x32")
    is_seed = jnp.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer)
    return jax.random.key(key) if is_seed else key


def standard_normal(key: Array | None, shape: tuple[int, ...], like: Array) -> Array:
    """Gaussian entries, complex if ``like`` is, and the same in single and double precision."""
    dtype = jnp.complex64 if jnp.iscomplexobj(like) else jnp.float32
    return jax.random.normal(as_key(key), shape, dtype).astype(like.dtype)


def generator(key: Array | None) -> np.random.Generator:
    """A NumPy generator with the seed of ``as_key``. None needs nothing compiled."""
    seed = [0, 0] if key is None else np.asarray(jax.random.key_data(as_key(key)))
    return np.random.default_rng(seed)


def probe(shape: tuple[int, ...], dtype: Any, stream: int = 0) -> Array:
    """Fixed pseudo-random real entries of mean 0 and variance 1, for starting vectors.

    An integer hash of the index compiles to one loop, far quicker than ``jax.random``,
    and gives the same numbers in every dtype.
    """
    bits = lax.iota(np.uint32, int(np.prod(shape))) + np.uint32((stream + 1) * 0x9E3779B9 % 2**32)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 0x27D4EB2F)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    uniform = (bits >> 8).astype(np.float32) / 2**23 - 1
    return (uniform * 3**0.5).astype(dtype).reshape(shape)
