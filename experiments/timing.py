"""Timing and table printing for the benchmarks."""

import platform
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import psutil
from threadpoolctl import threadpool_limits


def seconds(function: Callable[..., Any], *args: Any, budget: float = 1.5) -> float:
    """The median time of as many calls as fit in the budget, after one to warm up.

    A first call that uses up the budget by itself is the measurement.
    """
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    warm = sorted(times[1:] or times)
    return warm[len(warm) // 2]


def best_threads(function: Callable[..., Any], *args: Any) -> float:
    """The time of a NumPy or SciPy peer on one BLAS thread or on all, whichever is better."""
    with threadpool_limits(1):
        single = seconds(function, *args)
    return min(single, seconds(function, *args))


class Compiled(NamedTuple):
    call: Callable[..., Any]
    seconds: float
    """Tracing and compiling."""
    megabytes: float
    """Arguments, results and temporaries, as XLA allocates them."""


def compiled(function: Callable[..., Any], *args: Any) -> Compiled:
    """Compile from cold."""
    jax.clear_caches()
    start = time.perf_counter()
    call = jax.jit(function).lower(*args).compile()
    elapsed, memory = time.perf_counter() - start, call.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Compiled(call, elapsed, size / 1e6)


def describe_machine() -> None:
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}, {psutil.cpu_count()} cores, {platform.machine()}")


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def row(*cells: Any) -> None:
    """One row of a Markdown table, with numbers to three digits."""

    def show(cell: Any) -> str:
        if isinstance(cell, str | int | Sequence):
            return str(cell)
        return f"{float(cell):,.0f}" if float(cell) >= 100 else f"{float(cell):.3g}"

    print(f"| {' | '.join(map(show, cells))} |", flush=True)
