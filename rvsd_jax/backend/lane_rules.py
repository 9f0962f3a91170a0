"""JAX's operations on arrays that have a last axis of lanes. See ``lanes``.

A rule takes an equation of the program for one problem, and its operands with that axis added. It
may return None, and leave the operation to ``vmap``.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from rvsd_jax.backend.cpu import UNROLLED_TERMS


def _as_it_is(equation: Any, *arrays: Array) -> Array:
    """For operations that name their axes from the front, and so leave the lanes alone."""
    return equation.primitive.bind(*arrays, **equation.params)


def _elementwise(equation: Any, *arrays: Array) -> Array:
    result, lanes = equation.outvars[0].aval, arrays[0].shape[-1]
    rank, shape = result.ndim, (*result.shape, lanes)
    if equation.primitive.name not in ("select_n", "clamp"):  # These broadcast only scalars.
        shape = (1,) * rank + (lanes,)
    full = [lax.broadcast_in_dim(x, shape, (rank,)) if x.ndim <= rank else x for x in arrays]
    return _as_it_is(equation, *full)


def _broadcast(equation: Any, array: Array) -> Array:
    shape, dimensions = equation.params["shape"], equation.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(array, (*shape, array.shape[-1]), (*dimensions, len(shape)))


def _reshape(equation: Any, array: Array) -> Array | None:
    plain = equation.params["dimensions"] is None
    return lax.reshape(array, (*equation.params["new_sizes"], array.shape[-1])) if plain else None


def _transpose(equation: Any, array: Array) -> Array:
    return lax.transpose(array, (*equation.params["permutation"], array.ndim - 1))


def _slice(equation: Any, array: Array) -> Array:
    starts, limits, strides = (
        equation.params[x] for x in ("start_indices", "limit_indices", "strides")
    )
    return lax.slice(array, (*starts, 0), (*limits, array.shape[-1]), strides and (*strides, 1))


def kernel(function: Callable[..., Array], static: Sequence[int] = ()) -> Callable[..., Array]:
    """Keep XLA from fusing a function into its consumers, which would compute it for every use."""
    compiled = jax.jit(function, static_argnums=static)
    return lambda *args: set_xla_metadata(compiled(*args), inlineable="false")


def _terms(array: Array) -> list[Array]:
    return [lax.index_in_dim(array, k, keepdims=False) for k in range(len(array))]


@kernel
def _total(array: Array) -> Array:
    return reduce(lax.add, _terms(array))


def _factor(x: Array, side: int, numbers: Any, terms: int, k: int) -> Array:
    """The part of one side of a ``dot_general`` that enters term k of each sum."""
    summed, batch = (axes[side] for axes in numbers)
    free = [axis for axis in range(x.ndim - 1) if axis not in (*summed, *batch)]
    shared, own = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, free))
    x = lax.transpose(x, (*summed, *batch, *free, x.ndim - 1))
    outer = (own, 1) if side == 0 else (1, own)
    return lax.index_in_dim(x.reshape(terms, -1, shared, *outer, x.shape[-1]), k, keepdims=False)


@partial(kernel, static=(1, 2))
def _partial_sums(copies: Sequence[tuple[Array, Array]], numbers: Any, terms: int) -> Array:
    """A ``dot_general`` in sums of so many terms, which read the copies of its operands in turn.

    The first axis of the result counts the sums.
    """
    factors = (
        [_factor(x, side, numbers, terms, k) for side, x in enumerate(copies[k % len(copies)])]
        for k in range(terms)
    )
    return reduce(lax.add, (lax.mul(*pair) for pair in factors))


def product(a: Array, b: Array, numbers: Any) -> Array | None:
    """A ``dot_general`` by unrolled sums of elementwise products, with its free axes flattened."""
    length = math.prod(a.shape[k] for k in numbers[0][0])
    terms = max(k for k in range(1, UNROLLED_TERMS + 1) if length % k == 0)
    if not a.size * b.size or a.dtype != b.dtype or terms < min(length, 3):
        return None
    # XLA splits even a small kernel between threads if it has more flops than bytes, and the split
    # takes longer than the kernel. It counts the bytes of an operand as often as that is passed.
    shared = math.prod(a.shape[k] for k in (*numbers[1][0], -1))
    entries, width = a.size * b.size // (shared * length * terms), a.dtype.itemsize
    copies = math.ceil((2 * terms - width) * entries / ((a.size + b.size) * width))
    sums = _partial_sums([(a, b)] * max(copies, 1), numbers, terms)
    if len(sums) > UNROLLED_TERMS:
        return jnp.sum(sums, axis=0)
    return sums if len(sums) == 1 else _total(sums)


def _dot(equation: Any, a: Array, b: Array) -> Array | None:
    found, wanted = product(a, b, equation.params["dimension_numbers"]), equation.outvars[0].aval
    if found is None or found.dtype != wanted.dtype:
        return None
    return found.reshape(*wanted.shape, a.shape[-1])


_UNARY = (
    "abs conj convert_element_type exp imag integer_pow is_finite log neg not real round sign sqrt"
)
_ON_AXES = "concatenate cumsum reduce_and reduce_max reduce_min reduce_or reduce_sum squeeze stack"
_BROADCASTING = "add add_any and clamp div eq ge gt le lt max min mul ne or select_n sub xor"

RULES: dict[str, Callable[..., Array | None]] = {
    **dict.fromkeys(f"{_UNARY} {_ON_AXES}".split(), _as_it_is),
    **dict.fromkeys(_BROADCASTING.split(), _elementwise),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": _transpose,
}
