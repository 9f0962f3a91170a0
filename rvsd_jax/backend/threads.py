"""Keeping the BLAS thread pool from competing with XLA's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import scipy.linalg  # noqa: F401  (loads the BLAS that jaxlib calls)
from threadpoolctl import threadpool_limits


def serial_blas(wanted: bool = True) -> AbstractContextManager[Any]:
    """Hold BLAS to one thread for work that mixes small factorisations with large products.

    After each factorisation OpenBLAS's threads spin, and take half the processor from XLA's
    products. The limit holds for the whole process, so only the commands and the sweep runner
    set it. JAX computes asynchronously: wait for the results inside the ``with`` block.
    """
    if not wanted or jax.default_backend() != "cpu":
        return nullcontext()
    return threadpool_limits(limits=1, user_api="blas")
