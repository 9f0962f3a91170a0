"""Running any part of a sweep's rows, on every process."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from rvsd_jax.backend.code_cache import free_memory_maps
from rvsd_jax.sweep.schedule import Shape


class Task(NamedTuple):
    """Some instances of a shape, each at the same noise levels."""

    shape: Shape
    numbers: np.ndarray
    levels: np.ndarray

    @property
    def chunk(self) -> int:
        return self.shape.chunk(len(self.numbers), len(self.levels))

    def lower(self) -> Any:
        return self.shape.lower(self.chunk, len(self.levels))


def tasks_for(shapes: list[Shape], wanted: np.ndarray) -> Iterator[Task]:
    """The tasks that give exactly the rows of this mask."""
    by_shape = wanted.reshape(len(shapes), -1, shapes[0].layout.width)
    for shape, rows in zip(shapes, by_shape, strict=True):
        left = rows.any(axis=1)
        while left.any():
            levels = rows[left.argmax()]
            alike = (rows == levels).all(axis=1)
            yield Task(shape, np.flatnonzero(alike), np.flatnonzero(levels))
            left &= ~alike


def run_tasks(tasks: list[Task]) -> Iterator[dict[str, np.ndarray]]:
    """The rows a step at a time, computed one step ahead and compiled one task ahead."""
    with ThreadPoolExecutor(1) as compiler:
        following = compiler.submit(tasks[0].lower()) if tasks else None
        for number, task in enumerate(tasks, 1):
            assert following is not None
            (shape, numbers, levels), chunk = task, task.chunk
            lowered = tasks[number].lower() if number < len(tasks) else None
            call = following.result()
            free_memory_maps()  # Here no other thread is compiling.
            following = None if lowered is None else compiler.submit(lowered)
            output = call(*shape.inputs(numbers, levels, chunk))
            while len(numbers):
                current, numbers, ready = numbers[:chunk], numbers[chunk:], output
                if len(numbers):
                    output = call(*shape.inputs(numbers, levels, chunk))
                yield shape.rows(current, levels, ready)


def require_same_everywhere(description: Any) -> None:
    """Refuse processes whose configs, functions or versions differ: their rows would be mixed."""
    if jax.process_count() > 1:
        from jax.experimental.multihost_utils import process_allgather

        digest = hashlib.sha256(json.dumps(description).encode()).digest()
        digests = process_allgather(np.frombuffer(digest, np.int32))
        if others := np.flatnonzero((digests != digests[0]).any(axis=1)).tolist():
            raise ValueError(
                f"the config, the own functions or the versions of process {others[0]} differ "
                "from those of process 0"
            )


def from_first_process(function: Callable[[], np.ndarray], size: int) -> np.ndarray:
    """Run on process 0, and give every process the mask of this size, or a failure."""
    if jax.process_count() == 1:
        return function()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    words, failed = np.zeros(-(-size // 32), np.int32), True
    try:
        if jax.process_index() == 0:
            words.view(np.uint8)[: -(-size // 8)] = np.packbits(function())
            failed = False
    finally:
        failed = bool(broadcast_one_to_all(np.int32(failed)))
    if failed:
        raise ValueError("process 0 refused the folder; see its message")
    return np.unpackbits(broadcast_one_to_all(words).view(np.uint8), count=size).astype(bool)
