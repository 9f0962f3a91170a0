"""Telling whether stored rows came from the user's model and metrics as they are now."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rvsd_jax.sweep import store
from rvsd_jax.sweep.schedule import Shape
from rvsd_jax.sweep.steps import Task, as_table, from_first_process, run_tasks, tasks_between

if TYPE_CHECKING:
    import pyarrow as pa


def fingerprints(shapes: list[Shape]) -> dict[str, Any]:
    """What the manifest records of the user's functions."""
    found = [shape.fingerprint for shape in shapes if shape.fingerprint]
    if not found:
        return {}
    digests, complete = zip(*found, strict=True)
    return {
        "program": hashlib.sha256("".join(digests).encode()).hexdigest(),
        "complete": all(complete),
    }


def _agree(old: "pa.Table", new: "pa.Table", shapes: list[Shape]) -> bool:
    """Whether two tables are equal but for rounding."""
    import pyarrow as pa

    def close(name: str) -> bool:
        if not pa.types.is_floating(new[name].type):
            return old[name].equals(new[name])
        a, b = old[name].to_numpy(), new[name].to_numpy()
        single = any(shape.columns.get(name, b.dtype).itemsize < 8 for shape in shapes)
        tolerance = np.finfo(np.float32 if single else np.float64).eps ** 0.5
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, 0, tolerance * size, equal_nan=True)

    return old.schema.equals(new.schema) and all(map(close, new.column_names))


def check_sample(
    folder: Path, shapes: list[Shape], ends: list[int], schema: "pa.Schema", total: int
) -> None:
    """Run a trial of every stored point of the grid again, and refuse the folder if one differs."""
    import pyarrow as pa

    tasks = []
    for start, stop in zip(ends[::2], ends[1::2], strict=True):
        for shape, offset, numbers in tasks_between(shapes, start, stop):
            stride = max(1, min(shape.config.trials, len(numbers) // shape.chunk))
            tasks.append(Task(shape, offset, numbers[::stride]))
    new = pa.concat_tables(as_table(rows, schema) for rows in run_tasks(tasks))
    places = np.concatenate([task.places() for task in tasks])

    def compare() -> list[int]:
        pieces = store.stored_pieces(folder, total)
        old = (store.take(x, places[(x.start <= places) & (places < x.stop)]) for x in pieces)
        if not _agree(pa.concat_tables(old), new, shapes):
            raise store.refusal(folder, "own functions, or a release that computes other rows")
        return []

    from_first_process(compare)
