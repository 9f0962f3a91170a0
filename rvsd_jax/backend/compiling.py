"""Shortening the wait for XLA at a first call."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any, cast

import jax
from jax.extend.core import get_opaque_trace_state


def quick_options(optimized: bool = True) -> dict[str, Any]:
    """Options that compile a program for a CPU sooner. XLA stops at any that it does not know.

    The code is as fast as ever if ``optimized``. If not, it takes about twice as long to run.
    An option that is set in XLA_FLAGS stays as it is.
    """
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": int(optimized)}
    return {k: x for k, x in options.items() if k not in os.environ.get("XLA_FLAGS", "")}


def is_plain_call() -> bool:
    """Whether no transformation is under way, so that values can be read."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()


def quick_jit[Function: Callable[..., Any]](
    function: Function, static_argnums: int | Sequence[int] = ()
) -> Function:
    """``jax.jit`` with the ``quick_options`` in a plain call. JAX allows none in a nested one."""
    jit = partial(jax.jit, function, static_argnums=static_argnums)
    # Asking for the backend at import would start it too early.
    nested, outermost = jit(), cache(lambda: jit(compiler_options=quick_options()))

    @wraps(function)
    def call(*args: Any) -> Any:
        return (outermost() if is_plain_call() else nested)(*args)

    return cast(Function, call)


def jit_unless_plain[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function of compiled parts, which in a plain call compiles only those that it meets."""
    whole = jax.jit(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        return (function if is_plain_call() else whole)(*args)

    return cast(Function, call)
