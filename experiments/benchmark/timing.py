"""Timing and table printing for the benchmarks."""

import os
import platform
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil
import scipy.linalg  # noqa: F401  (loads the BLAS that the peers and jaxlib call)
from threadpoolctl import threadpool_info, threadpool_limits


def seconds(function: Callable[..., Any], *args: Any, budget: float = 1.5) -> float:
    """The least time of as many calls as fit in the budget, and of two if one takes under 5 s."""
    times: list[float] = []
    while sum(times) < (budget if len(times) > 1 else 5):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return min(times)


def best_threads(function: Callable[..., Any], *args: Any, budget: float = 1.5) -> float:
    """The time of a call on one BLAS thread or on all, whichever is better."""
    with threadpool_limits(1):
        alone = seconds(function, *args, budget=budget)
    # A call this slow is not run twice.
    return alone if alone > 30 else min(alone, seconds(function, *args, budget=budget))


def run_python(folder: str, *arguments: str) -> tuple[float, float]:
    """Seconds and peak megabytes of a process, with the compilation cache kept in the folder."""
    start, peak = time.perf_counter(), 0
    places = {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(Path(__file__).parents[2])}
    process = psutil.Popen(
        [sys.executable, *arguments], cwd=folder, env=os.environ | places, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed")
    return time.perf_counter() - start, peak / 1e6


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
    for x in threadpool_info():
        if x["user_api"] == "blas":
            kernel = x.get("architecture", "unknown")
            print(f"{x['internal_api']} {x['version']} with the kernel {kernel}")


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def show(cell: Any, digits: int = 3) -> str:
    if isinstance(cell, str | int | Sequence):
        return str(cell)
    number = float(cell)
    return f"{number:,.0f}" if 1e6 > number >= 10**digits - 0.5 else f"{number:.{digits}g}"


def row(*cells: Any) -> None:
    """One row of a Markdown table."""
    print(f"| {' | '.join(map(show, cells))} |", flush=True)


def comparison_header(title: str) -> None:
    columns = "task", "ms", "peer", "peer ms", "ratio", "error", "peer error", "first call s", "MB"
    header(title, *columns)


@contextmanager
def peak_megabytes() -> Iterator[list[float]]:
    """How far the process's resident memory rises, sampled every few milliseconds."""
    process, stop = psutil.Process(), threading.Event()
    start, peak = process.memory_info().rss, [0.0]

    def watch() -> None:
        while not stop.wait(0.004):
            peak[0] = max(peak[0], (process.memory_info().rss - start) / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        stop.set()
        watcher.join()


def compare(
    task: str,
    ours: Callable[[Any], Any],
    data: Any,
    peer_name: str,
    peer: Callable[[Any], Any],
    error: Callable[[Any], Any],
    peer_error: Callable[[Any], Any] | None = None,
) -> None:
    """One row. The first call includes compiling, and so does the memory."""
    with peak_megabytes() as memory:
        start = time.perf_counter()
        found = jax.block_until_ready(ours(data))
        first = time.perf_counter() - start
    mine, answers = best_threads(ours, data), deque(maxlen=1)
    theirs = best_threads(lambda: answers.append(peer(data)))
    errors = error(found), (peer_error or error)(answers[0])
    row(task, 1e3 * mine, peer_name, 1e3 * theirs, theirs / mine, *errors, first, memory[0])
