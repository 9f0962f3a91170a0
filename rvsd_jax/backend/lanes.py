"""Running a function on many small problems at once, with one problem in each vector lane.

``jax.vmap`` puts the batch first, so the innermost loop of each kernel runs over a few entries of
one small matrix. With the batch last it runs over the problems, and fills the processor's vectors.
``vmap`` cannot be asked for that, because its loops and products move the batch to the front.

So a function is traced for one problem, and each of its operations is evaluated here with an extra
last axis. Operations that have no rule in ``lane_rules``, LAPACK's among them, go through ``vmap``.
The result has no derivative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from rvsd_jax.backend.lane_rules import RULES

Rule = Callable[..., Array | None]
_OWN_RULES: dict[str, Rule] = {}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Value:
    """An array with its lanes first (0) or last (-1), or one that all lanes share (None).

    The axis moves only when an operation needs it, so a factor goes from one LAPACK call to the
    next without a transpose.
    """

    array: Any
    axis: int | None = field(default=None, metadata={"static": True})

    def last(self, live: Array) -> Array:
        """The array with its lanes last. There are as many as entries of ``live``."""
        if self.axis is None:
            shape = jnp.shape(self.array)
            return lax.broadcast_in_dim(self.array, shape + live.shape, range(len(shape)))
        return self.array if self.axis == -1 else jnp.moveaxis(self.array, 0, -1)


Values = Sequence[Value]


def in_lanes(function: Callable[..., Any], axes: Sequence[int | None]) -> Callable[..., Any]:
    """``jax.vmap(function, axes)``. Each argument is one array."""

    def call(*arrays: Array) -> Any:
        items = [
            jax.ShapeDtypeStruct(x.shape[axis is not None :], x.dtype, weak_type=x.weak_type)
            for x, axis in zip(map(jax.typeof, arrays), axes, strict=True)
        ]
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*items)
        live = jnp.ones(len(arrays[axes.index(0)]), bool)
        results = _evaluate(jaxpr, list(map(Value, arrays, axes, strict=True)), live)
        first = [x.array if x.axis == 0 else jnp.moveaxis(x.last(live), -1, 0) for x in results]
        return jax.tree.unflatten(jax.tree.structure(shapes), first)

    return call


def with_lane_rule(name: str, function: Callable[..., Array], rule: Rule) -> Callable[..., Array]:
    """The function, for which ``rule(live, *arrays)`` stands in on arrays with their lanes last.

    The rule returns such an array too, or a scalar that the lanes share, or None to decline.
    """

    def named(*arrays: Array) -> Array:
        return function(*arrays)

    named.__name__ = f"rvsd_{name}"
    _OWN_RULES[named.__name__] = rule
    return jax.jit(named)


def _evaluate(closed: Any, arguments: Values, live: Array) -> Values:
    """``live`` marks the lanes whose results count. No loop waits for the others."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, map(Value, closed.consts), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(x: Any) -> Value:
        return Value(x.val) if isinstance(x, Literal) else known[x]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)), live)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


_evaluate_once = jax.jit(_evaluate, static_argnums=0)


def _apply(equation: Any, values: Values, live: Array) -> Values:
    primitive, params = equation.primitive, equation.params

    def bind(*arrays: Any) -> Sequence[Array]:
        result = primitive.bind(*arrays, **params)
        return result if primitive.multiple_results else [result]

    if primitive.name in ("stop_gradient", "optimization_barrier"):
        return values
    if primitive.name == "custom_jvp_call":
        return _evaluate(params["call_jaxpr"], values, live)
    axes, arrays = [x.axis for x in values], [x.array for x in values]
    if all(axis is None for axis in axes):
        return list(map(Value, bind(*arrays)))
    if primitive.name in _CONTROL_FLOW:
        return _CONTROL_FLOW[primitive.name](equation, values, live)
    if primitive.name in RULES:
        result = RULES[primitive.name](equation, *_lasts(values, live))
        if result is not None:
            return [Value(result, -1)]
    return [Value(x, 0) for x in jax.vmap(bind, axes)(*arrays)]


def _lasts(values: Values, live: Array) -> list[Array]:
    return [x.last(live) for x in values]


def _values(lasts: Sequence[Array]) -> list[Value]:
    return [Value(x, -1) for x in lasts]


def _jit(equation: Any, values: Values, live: Array) -> Values:
    rule = _OWN_RULES.get(equation.params["name"])
    if rule is not None and (result := rule(live, *_lasts(values, live))) is not None:
        return [Value(result, -1 if result.ndim else None)]
    return _evaluate_once(equation.params["jaxpr"], values, live)


def _select(which: Array, *cases: Array) -> Array:
    shape = cases[0].shape
    return lax.select_n(lax.broadcast_in_dim(which, shape, (len(shape) - 1,)), *cases)


def _while(equation: Any, values: Values, live: Array) -> Values:
    """The loop runs while any lane goes on, and the lanes that have finished keep their state."""
    condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    middle = equation.params["cond_nconsts"]
    fixed = middle + equation.params["body_nconsts"]

    def proceeds(carry: list[Array]) -> Array:
        (flag,) = _evaluate_once(condition, [*values[:middle], *_values(carry)], live)
        return flag.array if flag.axis is None else flag.last(live) & live

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        active, carry = state
        arguments = [*values[middle:fixed], *_values(carry)]
        new = _lasts(_evaluate(body, arguments, active if active.ndim else live), live)
        new = list(map(partial(_select, active), carry, new, strict=True)) if active.ndim else new
        return proceeds(new), new

    start = _lasts(values[fixed:], live)
    return _values(lax.while_loop(lambda x: jnp.any(x[0]), step, (proceeds(start), start))[1])


def _cond(equation: Any, values: Values, live: Array) -> Values:
    index, *operands = values

    def run(branch: Any) -> list[Array]:
        return _lasts(_evaluate(branch, operands, live), live)

    branches = equation.params["branches"]
    if index.axis is None:
        return _values(lax.switch(index.array, [partial(run, x) for x in branches]))
    return _values(list(map(partial(_select, index.last(live)), *map(run, branches), strict=True)))


def _scan(equation: Any, values: Values, live: Array) -> Values:
    body, length, reverse = (equation.params[x] for x in ("jaxpr", "length", "reverse"))

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, body.jaxpr.outvars)
    fixed = unstacked(equation.invars, body.jaxpr.invars) - carried

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _lasts(_evaluate(body, [*values[:fixed], *_values(carry + xs)], live), live)
        return results[:carried], results[carried:]

    moving = _lasts(values[fixed:], live)
    carry, ys = lax.scan(step, moving[:carried], moving[carried:], length, reverse)
    return _values(carry + ys)


def _linear_solve(equation: Any, values: Values, live: Array) -> Values:
    lengths, solve = equation.params["const_lengths"], equation.params["jaxprs"].solve
    fixed = values[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return _evaluate(solve, [*fixed, *values[sum(lengths) :]], live)


_CONTROL_FLOW: dict[str, Callable[[Any, Values, Array], Values]] = {
    "jit": _jit,
    "while": _while,
    "cond": _cond,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
}
