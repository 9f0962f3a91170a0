"""Refusing work that cannot fit in memory, before anything is allocated."""

from typing import Any

import numpy as np

from rvsd_jax.backend.memory import memory_limit


def fits_in_memory(entries: float, dtype: Any) -> bool:
    """Whether the machine or container has room for this many entries."""
    return entries * np.dtype(dtype).itemsize <= memory_limit()


def require_memory(entries: float, dtype: Any, what: str, advice: str = "") -> None:
    """Raise ValueError if this many entries exceed the memory of the machine or container."""
    if not fits_in_memory(entries, dtype):
        needed = entries * np.dtype(dtype).itemsize
        raise ValueError(
            f"{what} needs about {needed / 2**30:,.1f} GiB, and this machine has "
            f"{memory_limit() / 2**30:,.1f} GiB{'; ' + advice if advice else ''}"
        )
