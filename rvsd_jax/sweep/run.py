"""Running the rows of a sweep that its folder lacks, and then its tables and figures."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.backend.threads import serial_blas
from rvsd_jax.core.options import OwnMethod
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.sweep.config import FORMAT, Config, read_config
from rvsd_jax.sweep.figure_spec import checked_figures
from rvsd_jax.sweep.layout import Layout
from rvsd_jax.sweep.manifest import claim, this_maker
from rvsd_jax.sweep.measure import Metric
from rvsd_jax.sweep.noise import Noise
from rvsd_jax.sweep.own import modules_for
from rvsd_jax.sweep.results import Sweep
from rvsd_jax.sweep.schedule import Shape, make_shapes
from rvsd_jax.sweep.steps import from_first_process, require_same_everywhere, run_tasks, tasks_for
from rvsd_jax.sweep.trial import NAMED_FUNCTIONS, Model, Study

if TYPE_CHECKING:
    import pyarrow as pa


def _schema(name: str, grid: Mapping[str, list[Any]], shapes: list[Shape]) -> pa.Schema:
    import pyarrow as pa

    known = {"model": [name], **grid, "seed": [0], "trial": [0]}
    types = {name: pa.array(values).type for name, values in known.items()}
    widest = {"b": pa.bool_(), "i": pa.int64(), "u": pa.int64(), "f": pa.float64()}
    for shape in shapes:
        types |= {name: widest[dtype.kind] for name, dtype in shape.columns.items()}
    return pa.schema(types)


def _run(
    study: Study, config: Config, path: Path, chunk: int | None, progress: bool
) -> Sweep | None:
    from tqdm.auto import tqdm

    from rvsd_jax.sweep.folder import Folder
    from rvsd_jax.sweep.identity import fingerprints
    from rvsd_jax.sweep.store import Store

    layout = Layout(study.complete(config.grid), config.trials)
    shapes = make_shapes(study, config, layout, chunk)
    store = Store(path, layout, _schema(study.name, layout.grid, shapes), study.defaults)
    measured = [x for x in store.schema.names if any(x in shape.columns for shape in shapes)]
    figures = checked_figures(config.figure, layout.grid, measured)
    description = {
        "config": asdict(replace(config, model=study.name, figure=figures)),
        "own_metrics": sorted(study.custom),
        "parameters": layout.grid,
        "rows": layout.size,
    }
    sweep, maker = json.loads(json.dumps([description, this_maker(fingerprints(shapes))]))
    require_same_everywhere([sweep, maker, chunk])

    with ExitStack() as held:

        @cache
        def folder() -> Folder:
            """Only process 0 opens it."""
            manifest = held.enter_context(claim(path, {"format": FORMAT, **sweep, **maker}))
            return Folder(store, manifest, sweep, maker, shapes)

        held.enter_context(serial_blas())
        sample = from_first_process(lambda: folder().sample(), layout.size)
        repeated = list(run_tasks(list(tasks_for(shapes, sample))))
        missing = from_first_process(lambda: folder().missing(sample, repeated), layout.size)
        steps = run_tasks(list(tasks_for(shapes, missing)))
        if jax.process_index() > 0:
            for _ in steps:
                pass
            return None
        if missing.any():
            done = layout.size - int(missing.sum())
            with tqdm(total=layout.size, initial=done, unit="trial", disable=not progress) as bar:
                folder().add(steps, bar)
        return folder().finish(figures)


@standard_promotion
def run_sweep(
    config: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    model: Model | None = None,
    metrics: Mapping[str, Metric] | None = None,
    methods: Mapping[str, OwnMethod] | None = None,
    noises: Mapping[str, Noise] | None = None,
    chunk: int | None = None,
    progress: bool = True,
) -> Sweep | None:
    """Run seeded trials over a grid, on every JAX device, and write tables and figures to ``out``.

    Only the rows that ``out`` lacks are computed. So the same call resumes after an interruption,
    and one with more trials, values or methods extends the study.

    Args:
        config: A TOML file, or a dict with the same keys. Functions that it names as
            ``module:function`` are imported.
        out: A new or empty folder, or the folder of the same sweep or of a smaller one.
        model: ``model(key, name=default, ...)`` returns an ``Instance``, or a dict of scalars.
            Its parameters become keys of the grid, and those with float defaults are traced.
        metrics: More columns: each ``metric(instance, result)`` returns a scalar.
        methods: More names for ``method`` in the grid, each with a function that
            :func:`decompose` takes as its ``method``. It runs under jit and vmap.
        noises: More names for ``noise_kind``. Each ``noise(key, instance)`` returns a change in
            the operators, which is then scaled to each level of ``noise``.
        chunk: Instances for each device in one step. It changes speed and memory, not results.
        progress: Whether to show a progress bar.

    Returns:
        The finished :class:`Sweep`. With several hosts, every process makes the same call;
        process 0 writes the folder, and the others return None.

    Raises:
        ValueError: The config is wrong, or the folder holds another sweep. Nothing was changed.

    >>> import tempfile
    >>> def model(key, scale=1.0):
    ...     return {"value": scale * jax.random.normal(key)}
    >>> with tempfile.TemporaryDirectory() as out:
    ...     config = {"trials": 5, "grid": {"scale": [1, 2]}}
    ...     run_sweep(config, out, model=model, progress=False).trials.num_rows
    10
    """
    settings = read_config(config)
    chunk = chunk if chunk is None else positive_integer("chunk", chunk)
    beside = [] if isinstance(config, Mapping) else [Path(config).parent]
    named = [x for name in NAMED_FUNCTIONS for x in settings.grid.get(name, ())]
    with modules_for([settings.model, *settings.metrics, *named], *beside, Path()):
        functions = metrics, methods, noises
        study = Study(model or settings.model, settings.metrics, *functions, settings.format)
        return _run(study, settings, Path(out), chunk, progress)
