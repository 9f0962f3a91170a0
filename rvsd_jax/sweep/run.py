"""Running a sweep from start, or from wherever it stopped, to its figures."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.backend.threads import serial_blas
from rvsd_jax.core.options import OwnMethod
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.sweep import store
from rvsd_jax.sweep.config import read_config
from rvsd_jax.sweep.identity import check_sample, fingerprints
from rvsd_jax.sweep.measure import Metric
from rvsd_jax.sweep.schedule import Shape, make_shapes
from rvsd_jax.sweep.steps import as_table, from_first_process, run_tasks, tasks_between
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


def _record(
    steps: Iterator[dict[str, np.ndarray]], folder: Path, stored: int, schema: "pa.Schema", bar: Any
) -> None:
    import pyarrow as pa

    pending, saved = [], time.monotonic()
    try:
        for rows in steps:
            pending.append(as_table(rows, schema))
            bar.update(len(pending[-1]))
            waiting = sum(map(len, pending))
            if waiting >= _PART_ROWS or time.monotonic() - saved > _PART_SECONDS:
                ready, pending = pending, []
                store.write_part(folder, stored, pa.concat_tables(ready))
                stored, saved = stored + waiting, time.monotonic()
    finally:
        if pending:
            store.write_part(folder, stored, pa.concat_tables(pending))


@standard_promotion
def run_sweep(
    config: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    model: Model | None = None,
    metrics: Mapping[str, Metric] | None = None,
    methods: Mapping[str, OwnMethod] | None = None,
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
        methods: More names for ``method`` in the grid, each with a function that
            :func:`decompose` takes as its ``method``. It runs under jit and vmap.
        chunk: Instances for each device in one step. It changes speed and memory, not results.
        progress: Whether to show a progress bar.

    Returns:
        The finished :class:`Sweep`, with a row of ``trials`` for each trial at each grid point.

    >>> from tempfile import TemporaryDirectory
    >>> def draw(key, shift=0.0):
    ...     return {"value": shift + jax.random.uniform(key)}
    >>> config = {"trials": 5, "grid": {"shift": [0, 10]}}
    >>> with TemporaryDirectory() as folder:
    ...     run_sweep(config, folder, model=draw, progress=False).trials.num_rows
    10
    """
    from tqdm.auto import tqdm

    from rvsd_jax.sweep import plot, summary

    settings, folder = read_config(config), Path(out)
    study = Study(model or settings.model, settings.metrics, metrics, methods)
    grid = study.complete(settings.grid)
    shapes = make_shapes(
        study, settings, grid, chunk if chunk is None else positive_integer("chunk", chunk)
    )
    schema = _schema(study.name, grid, shapes)
    measured = [x for x in schema.names if any(x in shape.columns for shape in shapes)]
    settings = replace(settings, figure=plot.checked_figures(settings.figure, grid, measured))
    total = sum(shape.row_count for shape in shapes)
    description = {
        "config": asdict(replace(settings, model=study.name)),
        "parameters": grid,
        "functions": fingerprints(shapes),
        "rows": total,
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
    }

    with ExitStack() as held:

        def begin() -> list[int]:
            proven = held.enter_context(store.claim(folder, description))
            ends = Counter(row for x in store.stored_pieces(folder, total) for row in x[:2])
            return [proven, *(row for row in ends if ends[row] == 1)]

        # Runs of stored rows start and stop at these ends in turn.
        proven, *ends = from_first_process(begin)
        if ends and not proven:
            check_sample(folder, shapes, ends, schema, total)
        gaps = list(zip([0, *ends[1::2]], [*ends[::2], total], strict=True))
        if jax.process_index() > 0:
            for _ in run_tasks([task for gap in gaps for task in tasks_between(shapes, *gap)]):
                pass
            return None
        done = sum(ends[1::2]) - sum(ends[::2])
        with tqdm(total=total, initial=done, unit="trial", disable=not progress) as bar:
            for start, stop in gaps:
                steps = run_tasks(list(tasks_between(shapes, start, stop)))
                with serial_blas():
                    _record(steps, folder, start, schema, bar)
        store.merge_parts(folder, schema, total)
        if not store.has_summary(folder):
            order = [*shapes[0].static, *shapes[0].traced, "trial"]
            order += [name for name in grid if name not in order]
            table = summary.summarize(folder / store.TRIALS, grid, order, measured)
            store.write_table(folder / store.SUMMARY_TEXT, table)
            plot.draw(folder, settings.figure, grid, table)
            store.write_table(folder / store.SUMMARY, table)  # Last: it marks the sweep finished.
    return store.load_sweep(folder)
