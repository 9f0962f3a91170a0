"""Control over how ``vmap`` runs a function."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from rvsd_jax.backend.entry import standard_promotion


def chunked(function: Callable[..., Any], size: Callable[..., int | None]) -> Callable[..., Any]:
    """Make ``vmap(function)`` run on a CPU as a loop over chunks of the batch.

    ``size`` maps one item's arguments (shapes and dtypes) to the largest chunk, or to None
    for no limit. Nested vmaps are flattened into one batch. The result has no reverse-mode
    derivative: call it under ``stop_gradient`` or inside a ``custom_jvp``.
    """
    function = jax.jit(function)

    def run(depth: int, *args: Any) -> Any:
        if depth == 0:
            return function(*args)
        batch = jax.tree.leaves(args)[0].shape[:depth]
        total = math.prod(batch)

        def regroup(tree: Any, axes: int, leading: tuple[int, ...]) -> Any:
            return jax.tree.map(lambda x: x.reshape(leading + x.shape[axes:]), tree)

        item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[depth:], x.dtype), args)
        limit = size(*item) if jax.default_backend() == "cpu" else None
        flat = regroup(args, depth, (total,))
        if limit is None or total <= limit:
            return regroup(jax.vmap(function)(*flat), 1, batch)
        if limit <= 1:
            return regroup(lax.map(lambda xs: function(*xs), flat), 1, batch)
        # Pad to whole chunks: a remainder would compile the function a second time.
        divisors = (d for d in range(limit, limit // 2, -1) if total % d == 0)
        chunk = next(divisors, limit)
        count = -(-total // chunk)
        if count * chunk > total:
            flat = jax.tree.map(
                lambda x: x[jnp.minimum(jnp.arange(count * chunk), total - 1)], flat
            )
        out = lax.map(lambda xs: jax.vmap(function)(*xs), regroup(flat, 1, (count, chunk)))
        out = jax.tree.map(lambda x: x[:total], regroup(out, 2, (count * chunk,)))
        return regroup(out, 1, batch)

    @cache
    def at_depth(depth: int) -> Callable[..., Any]:
        call = custom_vmap(lambda *args: run(depth, *args))

        @call.def_vmap
        @standard_promotion
        def rule(axis_size: int, batched: Any, *args: Any) -> Any:
            full = jax.tree.map(
                lambda x, has: x if has else jnp.broadcast_to(x, (axis_size, *x.shape)),
                args,
                tuple(batched),
            )
            out = at_depth(depth + 1)(*full)
            return out, jax.tree.map(lambda _: True, out)

        return jax.jit(call)

    return at_depth(0)


@custom_vmap
def anywhere(condition: Array) -> Array:
    """Whether a condition holds for any item of the enclosing vmaps.

    ``lax.cond`` runs both branches on a batched predicate, and only one on this.
    """
    return jnp.any(condition)


@anywhere.def_vmap
@standard_promotion
def _anywhere_rule(axis_size: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return anywhere(condition), False
