"""Reading and checking a sweep's definition."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rvsd_jax.core.options import block_sizes
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.text import format_dims, parse_dims, require_known

FORMAT = 1
"""The version of configs and of result folders."""

MAX_CELLS = 100_000
MAX_ROWS = 10**9
# Names and values end up in file names, plots and spreadsheets, where they must stay plain text.
PLAIN = re.compile(r"\w[\w .,()/+-]*")


def plain_name(what: str, name: Any) -> str:
    """Require letters, digits and underscores."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise ValueError(f"{what} must be a letter, then letters, digits or _, not {name!r}")
    return name


@dataclass(frozen=True)
class FigureSpec:
    """One figure. ``y`` lists panels, each with the columns that it draws."""

    name: str
    x: str
    y: list[list[str]]
    kind: str = "curves"
    value: str = "success"
    """The column whose mean colours a phase diagram."""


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


def _spaced(name: str, table: Mapping[str, Any]) -> list[float]:
    """Values evenly spaced on a log scale."""
    require_known(f"key in the range of {name}", table, ("from", "to", "points"))
    ends: list[Any] = [table.get("from"), table.get("to")]
    if not all(type(x) in (int, float) and 0 < x < math.inf for x in ends):
        raise ValueError(f"the range of {name} needs positive numbers 'from' and 'to', not {ends}")
    points = positive_integer(f"'points' in the range of {name}", table.get("points"))
    if points > MAX_CELLS:
        raise ValueError(f"the range of {name} has {points:,} points; the limit is {MAX_CELLS:,}")
    return [float(f"{x:.12g}") for x in np.geomspace(ends[0], ends[1], points)]


def _values(name: str, given: Any) -> list[Any]:
    """One parameter's values, from a value, a list or a range."""
    if isinstance(given, Mapping):
        return _spaced(name, given)
    given = given.tolist() if hasattr(given, "tolist") else given
    values: list[Any] = list(given) if isinstance(given, list | tuple | range) else [given]
    if name == "dims" and values:
        values = [values] if type(values[0]) is int else values
        values = [
            format_dims(block_sizes(parse_dims(x) if isinstance(x, str) else x)) for x in values
        ]
    values = [x.item() if isinstance(x, np.generic) else x for x in values]
    for x in values:
        if name == "method" and callable(x):
            raise ValueError('name your method: pass methods={"mine": f}, and list "mine" here')
        if not (
            PLAIN.fullmatch(x)
            if isinstance(x, str)
            else isinstance(x, int | float) and abs(x) < 2**63
        ):
            raise ValueError(f"{name} must hold finite numbers or plain words, not {x!r}")
    if not values or len(set(values)) < len(values):
        raise ValueError(f"{name} must list at least one value and none twice, not {values}")
    return values


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _figure(table: Any) -> FigureSpec:
    if not isinstance(table, Mapping):
        raise ValueError(f"each figure must be a [[figure]] table, not {table!r}")
    require_known("key in a figure", table, (x.name for x in fields(FigureSpec)))
    require_known("kind of figure", [table.get("kind", "curves")], ("curves", "phase", "tails"))
    y = _listed(table.get("y") or "error")
    panels = [_listed(panel) for panel in y] if isinstance(y[0], list | tuple) else [y]
    x = plain_name("a figure's x", table.get("x"))
    name = plain_name("a figure's name", table.get("name", x))
    return FigureSpec(**{**table, "name": name, "y": panels})


def read_config(source: str | PathLike[str] | Mapping[str, Any]) -> Config:
    """A config from a TOML file, or from a mapping with the same keys."""
    if not isinstance(source, Mapping):
        try:
            table = tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{source} is not TOML in UTF-8: {error}") from None
        if not table:
            raise ValueError(f"{source} is empty; `rvsd config` writes one to start from")
        source = table
    if source.get("format", FORMAT) != FORMAT:
        raise ValueError(f"format is {source['format']!r}, and this release reads format {FORMAT}")
    require_known("key", source, (x.name for x in fields(Config)))
    raw = Config(**source)
    if not isinstance(raw.grid, Mapping):
        raise ValueError(f"grid must be a table of parameters, not {raw.grid!r}")
    if type(raw.seed) is not int or not 0 <= raw.seed < 2**31:
        raise ValueError(f"seed must be an integer from 0 to 2^31 - 1, not {raw.seed!r}")
    config = Config(
        model=plain_name("model", raw.model),
        trials=positive_integer("trials", raw.trials),
        seed=raw.seed,
        metrics=sorted({plain_name("a metric", x) for x in _listed(raw.metrics)}),
        grid={name: _values(name, given) for name, given in raw.grid.items()},
        figure=[_figure(table) for table in _listed(raw.figure)],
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
