"""Dropping compiled code before the process runs out of memory maps.

Each compiled CPU kernel holds about three maps for as long as JAX caches its program, and one
program has hundreds of kernels. Linux allows a process ``vm.max_map_count`` maps, by default
65,530, and the compiler crashes when it is refused one.
"""

import gc
import threading
from pathlib import Path
from typing import Any

import jax

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# Shares of the limit. The last quarter is room for whatever one call compiles.
_CROWDED = 3 / 4
_RELIEVED = 2 / 3

_compiled = threading.Event()
_after_release = 0.0


def _note_compile(event: str, duration_secs: float, **_: Any) -> None:
    if event == _COMPILE_EVENT:
        _compiled.set()


jax.monitoring.register_event_duration_secs_listener(_note_compile)


def map_usage() -> float:
    """The share of its memory maps that the process holds; 0 where there is no such limit."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except OSError:
        return 0.0


def _clear_own_caches() -> None:
    jitted: Any = type(jax.jit(map_usage))
    for function in [x for x in gc.get_objects() if type(x) is jitted]:
        if str(getattr(function, "__module__", "")).startswith("rvsd_jax."):
            function.clear_cache()


def free_memory_maps() -> None:
    """If maps run short, drop this package's programs, and all others if that is not enough.

    Maps are counted only after something was compiled, so a repeated call pays nothing.
    """
    global _after_release
    if not _compiled.is_set():
        return
    _compiled.clear()
    # Maps that no release frees, such as the caller's files, must not cause one at every call.
    if map_usage() <= max(_CROWDED, (1 + _after_release) / 2):
        return
    for clear in (_clear_own_caches, jax.clear_caches):
        clear()
        gc.collect()
        _after_release = map_usage()
        if _after_release <= _RELIEVED:
            return
