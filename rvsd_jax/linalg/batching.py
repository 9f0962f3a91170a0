"""Control over how ``vmap`` runs a function on a CPU. An accelerator takes the whole batch at once.

Nested vmaps are flattened into one batch. The functions given here must not close over traced
arrays, and the results have no derivatives.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from rvsd_jax.backend import cpu
from rvsd_jax.backend.compiling import is_plain_call, quick_jit
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.backend.lanes import in_lanes, with_lane_rule

Function = Callable[..., Any]

use_lanes = jax.make_user_context(True)
"""Tracing ``with use_lanes(False)`` gives a program that is slower, but compiles much sooner."""


class _Batch(NamedTuple):
    """The arguments of ``size`` calls. A leaf has the batch first, or its axis is None."""

    leaves: list[Array]
    axes: tuple[int | None, ...]
    structure: Any
    size: int

    def each(self, change: Callable[[Array], Any]) -> list[Any]:
        """The leaves, with the batched ones changed."""
        return [
            x if at is None else change(x) for x, at in zip(self.leaves, self.axes, strict=True)
        ]

    def item(self) -> Any:
        """The shapes and dtypes of one call's arguments."""
        shapes = self.each(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype))
        return jax.tree.unflatten(self.structure, shapes)

    @property
    def worth_compiling(self) -> bool:
        """Whether the items are enough to repay a quicker program that compiles for longer."""
        return self.size >= cpu.FEWEST_LANES and use_lanes.value

    def lanes(self) -> int:
        """The items to take at once in lanes, or 1 if they are too few or too large."""
        largest = max(x.size for x in jax.tree.leaves(self.item()))
        if not self.worth_compiling or largest > cpu.LANE_ENTRIES:
            return 1
        if self.size >= 4 * cpu.LANES:  # Padding the last chunk then costs little.
            return cpu.LANES
        chunks = max(1, self.size // cpu.LANES)
        return 8 * math.ceil(self.size / chunks / 8)  # Whole vectors.

    def flat(self, function: Function) -> Function:
        """The function, taking leaves."""
        return lambda *leaves: function(*jax.tree.unflatten(self.structure, leaves))

    def at_once(self, function: Function) -> Any:
        return jax.vmap(self.flat(function), self.axes)(*self.leaves)

    def at(self, places: Array, function: Function, mapping: Any) -> Any:
        """The results for some items. A single one goes through the function as it is."""
        if len(places) > 1:
            return mapping(self.flat(function), self.axes)(*self.each(lambda x: x[places]))
        one = self.each(lambda x: lax.dynamic_index_in_dim(x, places[0], keepdims=False))
        return jax.tree.map(lambda x: x[None], self.flat(function)(*one))

    def in_chunks(self, function: Function, chunk: int, mapping: Any = in_lanes) -> Any:
        """The last chunk is padded: a remainder would compile the function a second time."""
        if chunk == self.size > 1:
            return mapping(self.flat(function), self.axes)(*self.leaves)
        padded = chunk * math.ceil(self.size / chunk)
        places = np.minimum(np.arange(padded, dtype=np.int32), self.size - 1).reshape(-1, chunk)
        results = lax.map(lambda places: self.at(places, function, mapping), places)
        return jax.tree.map(lambda x: x.reshape(padded, *x.shape[2:])[: self.size], results)

    def where(self, needed: Array, function: Function, others: Any, chunk: int) -> Any:
        """The function's results for the items ``needed``, which are gathered into chunks."""
        order, count = jnp.argsort(~needed), jnp.sum(needed, dtype=jnp.int32)

        def step(k: Array, results: Any) -> Any:
            places = order[jnp.minimum(k * chunk + jnp.arange(chunk), count - 1)]
            new = self.at(places, function, in_lanes)
            return jax.tree.map(lambda x, y: x.at[places].set(y), results, new)

        return lax.fori_loop(jnp.int32(0), (count + chunk - 1) // chunk, step, others)


def _with_batch_rule(function: Function, rule: Callable[[_Batch], Any]) -> Function:
    """The function, whose ``vmap`` on a CPU is computed by the rule."""

    def run(shape: tuple[int, ...], mapped: tuple[bool, ...], *args: Any) -> Any:
        if not shape:
            return function(*args)
        leaves, structure = jax.tree.flatten(args)
        axes = tuple(0 if x else None for x in mapped)
        batch = _Batch(leaves, axes, structure, size := math.prod(shape))
        batch = batch._replace(leaves=batch.each(lambda x: x.reshape(size, *x.shape[len(shape) :])))
        on_cpu = jax.default_backend() == "cpu" and size > 0
        results = rule(batch) if on_cpu else batch.at_once(function)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)

    @cache
    def over(shape: tuple[int, ...], mapped: tuple[bool, ...]) -> Function:
        call = custom_vmap(lambda *args: run(shape, mapped, *args))

        @call.def_vmap
        @standard_promotion
        def one_more_axis(size: int, batched: Any, *args: Any) -> Any:
            def widened(x: Array, before: bool, now: bool) -> Array:
                if before == now:
                    return x
                if before:
                    return jnp.broadcast_to(x, (size, *x.shape))
                return jnp.moveaxis(jnp.broadcast_to(x, shape + x.shape), len(shape), 0)

            leaves, structure = jax.tree.flatten(args)
            before, now = mapped or (False,) * len(leaves), jax.tree.leaves(batched)
            args = jax.tree.unflatten(structure, map(widened, leaves, before, now, strict=True))
            results = over((size, *shape), tuple(map(max, before, now, strict=True)))(*args)
            return results, jax.tree.map(lambda _: True, results)

        return jax.jit(call)

    return over((), ())


def chunked(function: Function, size: Callable[..., int | None]) -> Function:
    """Make ``vmap(function)`` a loop over chunks of the batch.

    ``size`` maps one item's arguments (shapes and dtypes) to the largest chunk, or to None. Call
    the result under ``stop_gradient`` or inside a ``custom_jvp``.
    """
    function = jax.jit(function)

    def rule(batch: _Batch) -> Any:
        limit = size(*batch.item())
        if limit is None or batch.size <= limit:
            return batch.at_once(function)
        divisors = (d for d in range(limit, limit // 2, -1) if batch.size % d == 0)
        return batch.in_chunks(function, next(divisors, max(limit, 1)), jax.vmap)

    return _with_batch_rule(function, rule)


def with_lanes(function: Function, for_lanes: Function, entries: int) -> Function:
    """Make ``vmap(function)``, of an array this small, call ``for_lanes`` with the batch last."""

    def rule(batch: _Batch) -> Array:
        (array,) = batch.leaves
        if batch.lanes() == 1 or array.size > batch.size * entries:
            return batch.at_once(function)
        return jnp.moveaxis(for_lanes(jnp.moveaxis(array, 0, -1)), -1, 0)

    return _with_batch_rule(function, rule)


def small_problems(function: Function) -> Function:
    """Make ``vmap(function)`` run in lanes if it can fill them, and else one item at a time."""
    function = quick_jit(function)
    traced = _with_batch_rule(function, lambda batch: batch.in_chunks(function, batch.lanes()))
    return lambda *args: function(*args) if is_plain_call() else traced(*lax.stop_gradient(args))


def quick_first(quick: Function, thorough: Function) -> Function:
    """``thorough``, with a shortcut: ``quick`` returns the same, and whether it has succeeded.

    A batch takes the shortcut, in lanes if it can, and then the problems that are left go one at a
    time, so none waits for another. A plain call compiles ``thorough`` only when it first needs it.
    """
    quick, thorough = quick_jit(quick), quick_jit(thorough)

    def rule(batch: _Batch) -> Any:
        if not batch.worth_compiling:
            return batch.in_chunks(thorough, 1)
        results, succeeded = batch.in_chunks(quick, batch.lanes())
        return batch.where(~succeeded, thorough, results, 1)

    traced = _with_batch_rule(thorough, rule)

    def call(*args: Any) -> Any:
        if not is_plain_call():
            return traced(*lax.stop_gradient(args))
        result, succeeded = quick(*args)
        return result if succeeded else thorough(*args)

    return call


def if_needed(function: Function, alone: bool = False) -> Function:
    """The function of ``(needed, default, *args)`` that gives ``function(*args)`` if ``needed``.

    A batch pays only for the items that need it, and a plain call compiles it only then.
    Items whose work varies widely should go ``alone``, not in lanes.
    """
    function = quick_jit(function)

    def either(needed: Array, default: Any, *args: Any) -> Any:
        def run() -> Any:
            return jax.tree.map(lambda x, y: jnp.where(needed, x, y), function(*args), default)

        return lax.cond(anywhere(needed), run, lambda: default)

    def rule(batch: _Batch) -> Any:
        needed, defaults = batch.at_once(lambda needed, default, *_: (needed, default))
        chunk = 1 if alone else batch.lanes()
        if batch.size < 10 * chunk:  # One item in need should not cost a tenth of the batch.
            chunk = min(chunk, cpu.FEWEST_LANES)
        return batch.where(needed, lambda _, __, *args: function(*args), defaults, chunk)

    traced = _with_batch_rule(either, rule)

    def call(needed: Array, default: Any, *args: Any) -> Any:
        if not is_plain_call():
            return traced(*lax.stop_gradient((needed, default, *args)))
        return function(*args) if needed else default

    return call


@custom_vmap
def _any(condition: Array) -> Array:
    return jnp.any(condition)


@_any.def_vmap
@standard_promotion
def _any_rule(axis_size: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return _any(condition), False


anywhere = with_lane_rule("anywhere", _any, lambda live, x: _any(jnp.where(live, x, False)))
"""Whether a condition holds for any item of the enclosing vmaps.

``lax.cond`` runs both branches on a batched predicate, and only one on this.
"""
