"""Reading and checking a sweep's definition."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.sweep.figure_spec import FigureSpec, read_figure
from rvsd_jax.sweep.names import is_reference, listed, plain_name
from rvsd_jax.sweep.ranges import MAX_CELLS, grid_values
from rvsd_jax.text import require_known

FORMAT = 2
"""The version of configs and of result folders. Every earlier one is read too."""

MAX_ROWS = 10**9


@dataclass(frozen=True)
class Config:
    """A sweep. ``grid`` lists the values of each parameter, and every combination is run."""

    model: str = "planted"
    trials: int = 100
    seed: int = 0
    metrics: list[str] = field(default_factory=list)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    figure: list[FigureSpec] = field(default_factory=list)
    format: int = FORMAT


def check_format(what: Any, version: Any) -> int:
    """Require a format that this release reads."""
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ValueError(f"{what} has format {version!r}; this release reads formats 1 to {FORMAT}")
    return version


def _function_name(what: str, name: Any) -> str:
    return name if is_reference(name) else plain_name(what, name)


def read_config(source: str | PathLike[str] | Mapping[str, Any]) -> Config:
    """A config from a TOML file, or from a mapping with the same keys. It imports no function."""
    if not isinstance(source, Mapping):
        try:
            table = tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{source} is not TOML in UTF-8: {error}") from None
        if not table:
            raise ValueError(f"{source} is empty; `rvsd config` writes one to start from")
        source = table
    version = check_format("the config", source.get("format", FORMAT))
    require_known("key", source, (x.name for x in fields(Config)))
    raw = Config(**source)
    if not isinstance(raw.grid, Mapping):
        raise ValueError(f"grid must be a table of parameters, not {raw.grid!r}")
    if type(raw.seed) is not int or not 0 <= raw.seed < 2**31:
        raise ValueError(f"seed must be an integer from 0 to 2^31 - 1, not {raw.seed!r}")
    config = Config(
        model=_function_name("model", raw.model),
        trials=positive_integer("trials", raw.trials),
        seed=raw.seed,
        metrics=sorted({_function_name("a metric", x) for x in listed(raw.metrics)}),
        grid={name: grid_values(name, given) for name, given in raw.grid.items()},
        figure=[read_figure(table) for table in listed(raw.figure)],
        format=version,
    )
    cells = math.prod(map(len, config.grid.values()))
    if cells > MAX_CELLS or cells * config.trials > MAX_ROWS:
        raise ValueError(
            f"{cells:,} combinations of {config.trials:,} trials pass the limit of "
            f"{MAX_CELLS:,} combinations and {MAX_ROWS:,} rows"
        )
    if len({figure.name.lower() for figure in config.figure}) < len(config.figure):
        raise ValueError("two figures have the same name; give each its own")
    return config
