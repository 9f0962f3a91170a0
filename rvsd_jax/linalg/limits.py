"""Refusing work that cannot fit in memory, before anything is allocated."""

from typing import Any

import numpy as np
import psutil


def require_memory(entries: float, dtype: Any, what: str, advice: str = "") -> None:
    """Raise ValueError if this many entries exceed the machine's memory."""
    needed, present = entries * np.dtype(dtype).itemsize, psutil.virtual_memory().total
    if needed > present:
        raise ValueError(
            f"{what} needs about {needed / 2**30:,.0f} GiB, and this machine has "
            f"{present / 2**30:,.0f} GiB{'; ' + advice if advice else ''}"
        )
