"""Refusing work that cannot fit in memory, before anything is allocated."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

# Where a Linux container sees its own limit, under control groups version 2 and version 1.
_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@cache
def _memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # The file says "max" if there is no limit.
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(entries: float, dtype: Any, what: str, advice: str = "") -> None:
    """Raise ValueError if this many entries exceed the memory of the machine or container."""
    needed = entries * np.dtype(dtype).itemsize
    if needed > _memory():
        raise ValueError(
            f"{what} needs about {needed / 2**30:,.1f} GiB, and this machine has "
            f"{_memory() / 2**30:,.1f} GiB{'; ' + advice if advice else ''}"
        )
