"""Keeping a failed trial out of the gradient of a loss that masks it.

``jnp.where(ok, loss, 0)`` sends a zero cotangent into a failed trial. The backward pass multiplies
it by that trial's NaNs, and the product spoils every parameter that the trials share. So each
result votes, in the backward pass, on whether it was masked, and if all that the loss uses agree,
the NaNs are taken out of the arguments' cotangents. A loss that does use a failure stays NaN.

The votes travel as the cotangent of a ``ballot``, an array that runs beside the function from its
arguments to its results. It counts the votes for, and all the votes. Finite numbers pass
unchanged in both directions, so the derivatives of a good trial are exact to any order.
"""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import reduce, wraps
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

_inside = ContextVar("inside a maskable function", default=False)
# Fields of a result that refuse any cotangent. No function's derivative depends on them, but tied
# to the other arguments they would receive an array of zeros.
_MARGINS = {".floor", ".gap", ".uncertainty", ".defect", ".margins", ".independence"}


def _zero(like: Array) -> Array:
    """A scalar 0 that JAX takes for a linear function of this array."""
    return jnp.sum(lax.slice_in_dim(like[None], 0, 0).real).astype(jnp.float32)


@jax.jit
def _tied(arrays: Any) -> Any:
    """The same values, each of which is batched, or has a tangent, if any of them is or has."""
    zero = reduce(operator.add, map(_zero, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), arrays)


def _identity(arrays: Any, transpose: Callable[[Any], Any]) -> Any:
    """The arrays, with a backward pass of our own. ``custom_vjp`` would rule out forward mode."""
    # The solve fails on a right side of which only a part has a tangent, in either direction.
    solved = lax.custom_linear_solve(
        lambda x: x, _tied(arrays), lambda _, x: x, lambda _, y: transpose(y)
    )
    return _tied(solved)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero)


@jax.custom_jvp
def _enter(arrays: list[Array]) -> tuple[list[Array], Array]:
    return arrays, jnp.full(2, _zero(arrays[0]))


@jax.jit
def _count_votes(tangents: list[Array]) -> tuple[list[Array], Array]:
    def transpose(cotangents: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        arrays, ballot = cotangents
        masked = (ballot[0] == ballot[1]) & (ballot[1] > 0)
        return [jnp.where(masked & ~jnp.isfinite(x), 0, x) for x in arrays], ballot

    return _identity((tangents, jnp.zeros(2, jnp.float32)), transpose)


def _enter_jvp(primals: tuple[list[Array]], tangents: tuple[list[Any]]) -> tuple[Any, Any]:
    moving, ballot = _count_votes([x for x in tangents[0] if not _is_zero(x)])
    return _enter(*primals), ([x if _is_zero(x) else moving.pop(0) for x in tangents[0]], ballot)


@jax.custom_jvp
def _leave(array: Array, ballot: Array, failed: Array, unchecked: Array) -> Array:
    return array


@jax.jit
def _vote(tangent: Array, ballot: Array, failed: Array, unchecked: Array) -> Array:
    def transpose(cotangents: tuple[Array, Array]) -> tuple[Array, Array]:
        masked = failed & (unchecked | jnp.all(cotangents[0] == 0))
        return cotangents[0], jnp.stack([masked, True]).astype(ballot.dtype)

    return _identity((tangent, ballot), transpose)[0]


def _leave_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
    tangent, ballot = tangents[:2]
    still = _is_zero(tangent) or _is_zero(ballot)
    return _leave(*primals), tangent if still else _vote(tangent, ballot, *primals[2:])


_enter.defjvp(_enter_jvp, symbolic_zeros=True)
_leave.defjvp(_leave_jvp, symbolic_zeros=True)


def _differentiable(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)


@jax.jit
def _any_not_finite(arrays: list[Array]) -> Array:
    return reduce(operator.or_, (jnp.any(~jnp.isfinite(x)) for x in arrays), jnp.asarray(False))


def maskable[Function: Callable[..., Any]](function: Function) -> Function:
    """Give a trial that failed, and that the loss masks, a gradient of zero in place of NaN.

    It goes directly below ``entry_point``. A trial has failed if its result is not ``ok``, or,
    lacking a verdict, not finite. After ``check=False`` a result that is not ``ok`` counts as
    masked whatever its cotangent, which the caller's own arithmetic may have turned into NaN.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        named, structure = jax.tree.flatten_with_path((args, kwargs))
        leaves = [(x, _differentiable(x) and _MARGINS.isdisjoint(map(str, at))) for at, x in named]
        arrays = [x for x, moves in leaves if moves]
        if not arrays or _inside.get():  # Only the outermost call knows what its caller asked for.
            return function(*args, **kwargs)
        # Each trial gets a copy of a shared argument, so that trials are masked before they add up.
        arrays, ballot = _enter(_tied(arrays) if len(arrays) > 1 else arrays)
        args, kwargs = jax.tree.unflatten(
            structure, [arrays.pop(0) if moves else x for x, moves in leaves]
        )
        token = _inside.set(True)
        try:
            result = function(*args, **kwargs)
        finally:
            _inside.reset(token)
        if hasattr(result, "ok"):
            failed, unchecked = ~result.ok, not kwargs.get("check", True)
        else:
            outputs = list(filter(_differentiable, jax.tree.leaves(result)))
            failed, unchecked = _any_not_finite(outputs), not kwargs.get("check", True)
        return jax.tree.map(
            lambda x: _leave(x, ballot, failed, unchecked) if _differentiable(x) else x, result
        )

    return cast(Function, call)
