"""Keeping the BLAS thread pool from fighting XLA's."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import scipy.linalg  # noqa: F401  (loads the BLAS that jaxlib calls)
from threadpoolctl import ThreadpoolController

from rvsd_jax.linalg.arrays import is_traced

_LOCK = threading.Lock()


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def with_serial_blas(function: Callable[..., Any], *args: Any) -> Any:
    """Run a plain CPU call that mixes small factorisations with large products.

    After each factorisation OpenBLAS's threads spin, and take half the processor from XLA's
    products. The limit is lifted when the call ends, and changes no result beyond rounding.
    """
    if is_traced(args) or jax.default_backend() != "cpu" or not _LOCK.acquire(blocking=False):
        return function(*args)
    try:
        with _controller().limit(limits=1, user_api="blas"):
            return jax.block_until_ready(function(*args))
    finally:
        _LOCK.release()
