"""The boundary between a caller's JAX settings and the numerical code."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import jax

from rvsd_jax.backend.code_cache import free_memory_maps
from rvsd_jax.backend.meshes import on_any_mesh


def standard_promotion[Function: Callable[..., Any]](function: Function) -> Function:
    """Trace with JAX's default dtype and rank promotion, however strict the caller's is.

    JAX runs a ``custom_jvp`` or ``custom_vmap`` rule after the entry point has returned, so
    each such rule needs this too.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return cast(Function, call)


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a public function or method that computes with JAX. It goes above ``jax.jit``.

    The function then works under strict promotion, on meshes with explicit axes and inside
    ``jax.shard_map``, and for any number of shapes in one process.
    """

    @wraps(function)
    @standard_promotion
    def call(*args: Any, **kwargs: Any) -> Any:
        free_memory_maps()
        return on_any_mesh(function, args, kwargs)

    return cast(Function, call)
