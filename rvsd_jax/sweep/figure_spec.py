"""The ``[[figure]]`` tables of a config: reading them, and checking them against a sweep."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

from rvsd_jax.sweep.names import listed, plain_name
from rvsd_jax.sweep.ranges import grid_values
from rvsd_jax.text import require_known

Grid = Mapping[str, list[Any]]

_MOST_PANELS = 36


@dataclass(frozen=True)
class Panel:
    """One panel. Each of ``y`` is a column, or a product or quotient such as "error/noise"."""

    x: str
    y: list[str]
    kind: str = "curves"
    value: str = "success"
    """The column whose mean colours a phase diagram."""
    where: dict[str, list[Any]] = field(default_factory=dict)
    """The values of some parameters to which the panel is restricted."""
    title: str = ""
    xlabel: str = ""
    ylabel: str = ""
    xlim: list[float] | None = None
    ylim: list[float] | None = None
    xscale: str = "auto"
    yscale: str = "auto"
    fit: bool | list[float] = False
    """Whether to fit a power of x, or the range of x to fit it over."""
    tail: str = "lower"
    tail_share: float = 0.1

    @property
    def axes(self) -> list[str]:
        """The parameters that lie along its axes."""
        return [self.x, *self.y] if self.kind == "phase" else [self.x]

    @property
    def fitted(self) -> bool:
        """Whether it prints exponents."""
        return bool(self.fit) or self.kind == "tails"

    @property
    def quantities(self) -> list[str]:
        """What it draws."""
        return [self.value] if self.kind == "phase" else self.y


@dataclass(frozen=True)
class FigureSpec:
    """One figure. Its panels are repeated for each value of the parameter ``facet``."""

    name: str
    panel: list[Panel]
    title: str = ""
    facet: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """The words to print for columns, parameters and their values."""


def factors(quantity: str) -> list[tuple[str, str]]:
    """The factors of a quantity, each after its "*" or "/"."""
    parts = ["*", *(part.strip() for part in re.split(r"([*/])", quantity))]
    return list(zip(parts[::2], parts[1::2], strict=True))


def _check_interval(name: str, ends: Any, scale: str) -> None:
    numbers = isinstance(ends, list) and all(type(x) in (int, float) for x in ends)
    least = 0 if scale == "log" else -math.inf
    if not (numbers and len(ends) == 2 and least < ends[0] < ends[1] < math.inf):
        kind = "positive numbers" if scale == "log" else "numbers"
        raise ValueError(f"{name} must be two {kind}, the lower first, not {ends!r}")


def _panels(table: Mapping[str, Any]) -> list[Panel]:
    """The panels of one table: one for each list in ``y``, and for each quantity with a tail."""
    require_known("key in a panel", table, (x.name for x in fields(Panel)))
    given: Any = {name: list(x) if isinstance(x, tuple) else x for name, x in table.items()}
    panel = Panel(**given | {"x": plain_name("a figure's x", table.get("x")), "y": []})
    require_known("kind of figure", [panel.kind], ("curves", "phase", "tails"))
    require_known("scale", [panel.xscale, panel.yscale], ("auto", "linear", "log"))
    require_known("tail", [panel.tail], ("lower", "upper"))
    for name, scale in (("xlim", panel.xscale), ("ylim", panel.yscale)):
        if getattr(panel, name) is not None:
            _check_interval(name, getattr(panel, name), scale)
    if not isinstance(panel.fit, bool):
        _check_interval("fit", panel.fit, "log")
    if type(panel.tail_share) is not float or not 0 < panel.tail_share <= 0.5:
        raise ValueError(f"tail_share must be above 0 and at most 0.5, not {panel.tail_share!r}")
    if not isinstance(panel.where, Mapping):
        raise ValueError(f"where must be a table of parameters, not {panel.where!r}")
    y = listed(table.get("y") or "error")
    groups = [listed(x) for x in y] if any(isinstance(x, list | tuple) for x in y) else [y]
    names = [name for group in groups for name in group]
    texts = [*names, panel.value, panel.title, panel.xlabel, panel.ylabel]
    if not all(groups) or not all(isinstance(x, str) for x in texts):
        raise ValueError(f"a figure's y, value, title and labels must be text, not {texts}")
    where = {name: grid_values(name, values) for name, values in panel.where.items()}
    groups = [[name] for name in names] if panel.kind == "tails" else groups
    return [replace(panel, y=group, where=where) for group in groups]


def read_figure(table: Any) -> FigureSpec:
    """A figure from its table. Each ``[[figure.panel]]`` inherits the keys that it leaves out."""
    if not isinstance(table, Mapping):
        raise ValueError(f"each figure must be a [[figure]] table, not {table!r}")
    own = [x.name for x in fields(FigureSpec)]
    require_known("key in a figure", table, [*own, *(x.name for x in fields(Panel))])
    shared = {name: value for name, value in table.items() if name not in own}
    tables = listed(table.get("panel") or {})
    if not all(isinstance(x, Mapping) for x in tables):
        raise ValueError(f"each panel must be a [[figure.panel]] table, not {tables!r}")
    panels = [panel for x in tables for panel in _panels(shared | dict(x))]
    name = plain_name("a figure's name", table.get("name", panels[0].x))
    given: Any = {x: table[x] for x in own if x in table}
    spec = FigureSpec(**given | {"name": name, "panel": panels})
    if not isinstance(spec.labels, Mapping) or not all(
        isinstance(x, str) for x in (spec.title, *spec.labels.values())
    ):
        raise ValueError(f"the figure {name!r} needs text as its title, and a table of labels")
    return spec


def shown_grid(panel: Panel, grid: Grid) -> dict[str, list[Any]]:
    """The part of the grid that a panel shows."""
    return {
        name: [x for x in values if x in panel.where.get(name, values)]
        for name, values in grid.items()
    }


def is_numeric(values: Sequence[Any]) -> bool:
    """Whether a parameter's values can lie on a scale."""
    return type(values[0]) in (int, float)


def fitted_values(panel: Panel, values: Sequence[Any]) -> list[Any]:
    """The values of x over which a power is fitted."""
    low, high = (0, math.inf) if isinstance(panel.fit, bool) else panel.fit
    return sorted(x for x in values if x > 0 and low <= x <= high) if is_numeric(values) else []


def _check_panel(name: str, panel: Panel, grid: Grid, measured: Sequence[str]) -> None:
    require_known(f"parameter in the figure {name!r}:", [*panel.axes, *panel.where], grid)
    for parameter, values in panel.where.items():
        if absent := [x for x in values if x not in grid[parameter]]:
            raise ValueError(
                f"the figure {name!r} asks for {parameter} = {absent}, not in the grid"
            )
    numbers = [x for x in grid if is_numeric(grid[x])]
    used = [x for quantity in panel.quantities for _, x in factors(quantity)]
    require_known(f"column in the figure {name!r}:", used, [*measured, *numbers])
    if panel.kind == "phase" and (len(panel.y) != 1 or panel.x in panel.y or panel.fit):
        raise ValueError(f"the figure {name!r} needs two parameters as x and y, and takes no fit")
    if panel.fit and len(fitted_values(panel, shown_grid(panel, grid)[panel.x])) < 2:
        raise ValueError(f"the figure {name!r} needs two positive values of {panel.x} to fit")


def _default_figure(grid: Grid, measured: Sequence[str]) -> FigureSpec:
    """The error against the most varied parameter."""
    x = max(grid, key=lambda name: (len(grid[name]), name == "noise"))
    bounded = "block_error" if "block_error" in measured else "error"
    y = [name for name in (bounded, "bound", "certificate", "cramer_rao") if name in measured]
    panels = [y] if y else [[name] for name in measured[:4]]
    if y and x == "noise" and is_numeric(grid[x]) and min(grid[x]) > 0:
        panels.append([f"{name}/noise" for name in y])
    if "breaking_noise" in measured:
        panels.append(["breaking_noise"])
    return FigureSpec(x, [Panel(x, names) for names in panels])


def checked_figures(
    figures: list[FigureSpec], grid: Grid, measured: Sequence[str]
) -> list[FigureSpec]:
    """The figures asked for, if a sweep with these columns can give them, or else a default."""
    for figure in figures:
        for panel in figure.panel:
            _check_panel(figure.name, panel, grid, measured)
        if figure.facet is not None:
            others = [x for x in grid if not any(x in panel.axes for panel in figure.panel)]
            require_known(f"facet in the figure {figure.name!r}:", [figure.facet], others)
        count = sum(len(facets(figure, panel, grid)) for panel in figure.panel)
        if count > _MOST_PANELS:
            raise ValueError(
                f"the figure {figure.name!r} has {count} panels, and the limit is {_MOST_PANELS}: "
                "pick some values with where"
            )
    return figures or ([_default_figure(grid, measured)] if grid else [])


def varying(grid: Grid, *besides: str) -> list[str]:
    """The parameters with several values."""
    return [name for name in grid if len(grid[name]) > 1 and name not in besides]


def points(grid: Grid, names: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of these parameters' values."""
    return [dict(zip(names, x, strict=True)) for x in product(*(grid[name] for name in names))]


def facets(figure: FigureSpec, panel: Panel, grid: Grid) -> list[dict[str, Any]]:
    """The values that tell the copies of a panel apart. A phase diagram can show no series."""
    shown = shown_grid(panel, grid)
    if panel.kind == "phase":
        return points(shown, varying(shown, *panel.axes))
    return points(shown, [figure.facet] if figure.facet else [])
