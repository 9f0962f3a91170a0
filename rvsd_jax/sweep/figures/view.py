"""What one panel sees of a sweep: its series, their trials, and the words for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rvsd_jax.sweep.columns import LABELS
from rvsd_jax.sweep.figure_spec import (
    FigureSpec,
    Panel,
    facets,
    factors,
    points,
    shown_grid,
    varying,
)
from rvsd_jax.sweep.figures.style import Marks, number, plain, series_marks
from rvsd_jax.sweep.summary import Cells

Point = Mapping[str, Any]


class View:
    """A panel at one ``facet``. Each point of the other parameters that vary is a series."""

    def __init__(self, cells: Cells, figure: FigureSpec, panel: Panel, facet: Point) -> None:
        self.cells, self.panel, self.facet = cells, panel, facet
        # A user's own measurements may have the names of ours, and mean something else.
        self.labels = (LABELS if cells.knows_columns else {}) | figure.labels
        self.grid = shown_grid(panel, cells.grid) | {name: [x] for name, x in facet.items()}
        self.all_facets = facets(figure, panel, cells.grid)
        self.series = points(self.grid, varying(self.grid, *panel.axes))
        # Marks go by the whole grid, so that a series has the same in every panel.
        chosen = varying(cells.grid, *panel.axes, *facet)
        self._apart = [x for x in chosen if any(_varies(x, other, cells) for other in figure.panel)]
        self._all_series = points(cells.grid, self._apart)

    def point(self, *parts: Point) -> dict[str, Any]:
        """The point of the grid with these values, and with the panel's for the rest."""
        first = {name: values[0] for name, values in self.grid.items()}
        return first | {name: value for part in parts for name, value in part.items()}

    def key(self, *parts: Point) -> tuple[Any, ...]:
        """Where ``Cells.statistics`` has that point."""
        return tuple(map(self.point(*parts).get, self.cells.axes))

    def trials(self, values: np.ndarray, series: Point, xs: list[Any]) -> np.ndarray:
        """Of ``Cells.values``, the trials of a series, with a row for each of these x."""
        rows = [values[self.cells.index(self.point(series, {self.panel.x: x}))] for x in xs]
        return np.reshape(rows, (len(xs), values.shape[-1]))

    def marks(self, series: Point) -> Marks:
        """How a series is drawn."""
        place = self._all_series.index(self._identify(series))
        return series_marks(place, len(self._all_series))

    def _identify(self, series: Point) -> dict[str, Any]:
        return {name: self.point(series)[name] for name in self._apart}

    def series_name(self, series: Point) -> str:
        """The words that tell a series from the figure's others."""
        return self.describe(self._identify(series))

    def label(self, quantity: str) -> str:
        """The words for a column, a parameter, or a product or quotient of them."""
        if quantity in self.labels:
            return plain(self.labels[quantity])
        words = (
            f" {'/' if sign == '/' else '×'} {self.labels.get(name, name.replace('_', ' '))}"
            for sign, name in factors(quantity)
        )
        return plain("".join(words)[3:])

    def value(self, value: Any) -> str:
        """The words for a parameter's value. A user's function goes by its own name."""
        if isinstance(value, str):
            return plain(self.labels.get(value, value.rpartition(":")[2]))
        return number(float(f"{value:.3g}") if type(value) is float else value)

    def describe(self, point: Point) -> str:
        """Some parameters' values."""
        return ", ".join(
            self.value(x) if is_word(x) else f"{self.label(name)} = {self.value(x)}"
            for name, x in point.items()
        )


def is_word(value: Any) -> bool:
    """Whether a parameter's value says what it is without the parameter's name."""
    return isinstance(value, str) and value[0].isalpha()


def _varies(name: str, panel: Panel, cells: Cells) -> bool:
    return name in varying(shown_grid(panel, cells.grid), *panel.axes)
