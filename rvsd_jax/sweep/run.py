"""Running a sweep from start, or from wherever it stopped, to its figures."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.threads import with_serial_blas
from rvsd_jax.sweep import store
from rvsd_jax.sweep.config import read_config
from rvsd_jax.sweep.measure import Metric
from rvsd_jax.sweep.schedule import Shape, make_shapes
from rvsd_jax.sweep.trial import Model, Study

if TYPE_CHECKING:
    import pyarrow as pa

_PART_SECONDS = 2.0
_PART_ROWS = 20_000


def _schema(name: str, grid: Mapping[str, list[Any]], shapes: list[Shape]) -> "pa.Schema":
    import pyarrow as pa

    known = {"model": [name], **grid, "seed": [0], "trial": [0]}
    types = {name: pa.array(values).type for name, values in known.items()}
    widest = {"b": pa.bool_(), "i": pa.int64(), "u": pa.int64(), "f": pa.float64()}
    for shape in shapes:
        types |= {name: widest[dtype.kind] for name, dtype in shape.columns.items()}
    return pa.schema(types)


def _steps(shapes: list[Shape], done: int) -> Iterator[dict[str, np.ndarray]]:
    """The rows from ``done`` onward, a step at a time, computed one step ahead."""
    work = []
    for shape in shapes:
        if done < shape.instances * shape.width:
            work.append((shape, done // shape.width))
        done = max(0, done - shape.instances * shape.width)
    with ThreadPoolExecutor(1) as compiler:
        following = compiler.submit(work[0][0].program.lower().compile) if work else None
        for number, (shape, first) in enumerate(work, 1):
            assert following is not None
            lowered = work[number][0].program.lower() if number < len(work) else None
            call = following.result()
            following = None if lowered is None else compiler.submit(lowered.compile)
            output = call(shape.inputs(first))
            for start in range(first, shape.instances, shape.chunk):
                current, stop = output, start + shape.chunk
                output = call(shape.inputs(stop)) if stop < shape.instances else None
                yield shape.rows(start, current)


def _record(
    steps: Iterator[dict[str, np.ndarray]], folder: Path, schema: "pa.Schema", bar: Any
) -> None:
    import pyarrow as pa

    stored, pending, saved = bar.n, [], time.monotonic()
    try:
        for rows in steps:
            size = len(rows["trial"])
            columns = [pa.array(rows[x]) if x in rows else pa.nulls(size) for x in schema.names]
            pending.append(pa.table(columns, schema.names).cast(schema))
            bar.update(size)
            waiting = sum(map(len, pending))
            if waiting >= _PART_ROWS or time.monotonic() - saved > _PART_SECONDS:
                ready, pending = pending, []
                store.write_part(folder, stored, pa.concat_tables(ready))
                stored, saved = stored + waiting, time.monotonic()
    finally:
        if pending:
            store.write_part(folder, stored, pa.concat_tables(pending))


def _from_first_process(function: Callable[[], int]) -> int:
    """Run on process 0, and give every process the result or a failure."""
    if jax.process_count() == 1:
        return function()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    value = -1
    try:
        value = function() if jax.process_index() == 0 else value
    finally:
        value = int(broadcast_one_to_all(np.int32(value)))
    if value < 0:
        raise ValueError("process 0 refused the folder; see its message")
    return value


def run_sweep(
    config: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    model: Model | None = None,
    metrics: Mapping[str, Metric] | None = None,
    chunk: int | None = None,
    progress: bool = True,
) -> store.Sweep | None:
    """Run seeded trials over a grid, on every JAX device, and write tables and figures to ``out``.

    Run it again to resume after an interruption. With several hosts, every process makes the
    same call; process 0 writes the folder and the others return None.

    Args:
        config: A TOML file, or a dict with the same keys.
        out: A new or empty folder, or the folder of the same sweep.
        model: ``model(key, name=default, ...)`` returns an ``Instance``, or a dict of scalars.
            Its parameters become keys of the grid, and those with float defaults are traced.
        metrics: More columns: each ``metric(instance, result)`` returns a scalar.
        chunk: Instances for each device in one step. It changes speed and memory, not results.
        progress: Whether to show a progress bar.
    """
    from tqdm.auto import tqdm

    from rvsd_jax.sweep import plot, summary

    settings, folder = read_config(config), Path(out)
    study = Study(model or settings.model, settings.metrics, metrics)
    grid = study.complete(settings.grid)
    shapes = make_shapes(
        study, settings, grid, chunk if chunk is None else positive_integer("chunk", chunk)
    )
    schema = _schema(study.name, grid, shapes)
    measured = [x for x in schema.names if any(x in shape.columns for shape in shapes)]
    settings = replace(settings, figure=plot.checked_figures(settings.figure, grid, measured))
    total = sum(shape.instances * shape.width for shape in shapes)
    description = {
        "config": asdict(replace(settings, model=study.name)),
        "parameters": grid,
        "functions": study.fingerprints,
        "rows": total,
        "device": jax.devices()[0].device_kind,
    }

    with ExitStack() as held:

        def begin() -> int:
            held.enter_context(store.claim(folder, description))
            return store.rows_done(folder, total)

        done = _from_first_process(begin)
        if jax.process_index() > 0:
            for _ in _steps(shapes, done):
                pass
            return None
        with tqdm(total=total, initial=done, unit="trial", disable=not progress) as bar:
            with_serial_blas(partial(_record, _steps(shapes, done), folder, schema, bar))
        store.merge_parts(folder, schema)
        if not (folder / store.SUMMARY).exists():
            order = [*shapes[0].static, *shapes[0].traced, "trial"]
            order += [name for name in grid if name not in order]
            table = summary.summarize(folder / store.TRIALS, grid, order, measured)
            store.write_table(folder / "summary.csv", table)
            plot.draw(folder, settings.figure, grid, table)
            store.write_table(folder / store.SUMMARY, table)  # Last: it marks the sweep finished.
    return store.load_sweep(folder)
