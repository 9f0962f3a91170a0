"""Running any part of a sweep's rows, on every process."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from rvsd_jax.backend.code_cache import release_if_crowded
from rvsd_jax.sweep.schedule import Shape

if TYPE_CHECKING:
    import pyarrow as pa


class Task(NamedTuple):
    """Some instances of a shape whose rows start at ``offset``."""

    shape: Shape
    offset: int
    numbers: range

    def places(self) -> np.ndarray:
        """The numbers of its rows in the sweep."""
        width = self.shape.width
        return (self.offset + width * np.array(self.numbers)[:, None] + np.arange(width)).ravel()


def tasks_between(shapes: list[Shape], start: int, stop: int) -> Iterator[Task]:
    """The instances that give the rows from ``start`` up to ``stop``."""
    offset = 0
    for shape in shapes:
        first, last = ((row - offset) // shape.width for row in (start, stop))
        if numbers := range(max(0, first), min(shape.instances, last)):
            yield Task(shape, offset, numbers)
        offset += shape.row_count


def run_tasks(tasks: list[Task]) -> Iterator[dict[str, np.ndarray]]:
    """The rows a step at a time, computed one step ahead and compiled one shape ahead."""
    with ThreadPoolExecutor(1) as compiler:
        following = compiler.submit(tasks[0].shape.lower().compile) if tasks else None
        for number, (shape, _, numbers) in enumerate(tasks, 1):
            assert following is not None
            lowered = tasks[number].shape.lower() if number < len(tasks) else None
            call = following.result()
            release_if_crowded()  # Here no other thread is compiling.
            following = None if lowered is None else compiler.submit(lowered.compile)
            output = call(shape.inputs(numbers[: shape.chunk]))
            while numbers:
                current, numbers, ready = numbers[: shape.chunk], numbers[shape.chunk :], output
                output = call(shape.inputs(numbers[: shape.chunk])) if numbers else None
                yield shape.rows(current, ready)


def as_table(rows: Mapping[str, np.ndarray], schema: "pa.Schema") -> "pa.Table":
    import pyarrow as pa

    size = len(rows["trial"])
    columns = [pa.array(rows[x]) if x in rows else pa.nulls(size) for x in schema.names]
    return pa.table(columns, schema.names).cast(schema)


def from_first_process(function: Callable[[], list[int]]) -> list[int]:
    """Run on process 0, and give every process the result or a failure."""
    if jax.process_count() == 1:
        return function()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    values, size = [], -1
    try:
        if jax.process_index() == 0:
            size = len(values := function())
    finally:
        size = int(broadcast_one_to_all(np.int32(size)))
    if size < 0:
        raise ValueError("process 0 refused the folder; see its message")
    return broadcast_one_to_all(np.array(values or [0] * size, np.int32)).tolist() if size else []
