"""Where each row of a sweep belongs.

A row is known by its parameters and its trial number, and not by its place in a file. So the
rows of a smaller grid, or of an interrupted run, find their places in any grid that holds them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa


class Layout:
    """The order of the rows: by the static parameters, the traced ones, the trial, the noise."""

    def __init__(self, grid: Mapping[str, list[Any]], trials: int) -> None:
        self.grid, self.trials = grid, trials
        self.static = [name for name, values in grid.items() if type(values[0]) is not float]
        self.traced = [name for name in grid if name not in (*self.static, "noise")]
        self.levels = None if "noise" in self.static else grid.get("noise")
        self.axes = [*self.static, *self.traced, "trial", *["noise"] * bool(self.levels)]
        self.shape = tuple(trials if x == "trial" else len(grid[x]) for x in self.axes)
        self.size = math.prod(self.shape)
        self.width = len(self.levels or [None])

    def places(self, table: pa.Table) -> np.ndarray:
        """The place of each of the table's rows, or −1 for a row outside this grid."""
        import pyarrow as pa
        import pyarrow.compute as pc

        places, inside = np.zeros(len(table), np.int64), np.ones(len(table), bool)
        for name, count in zip(self.axes, self.shape, strict=True):
            column = table[name]
            if name != "trial":
                column = pc.index_in(column, pa.array(self.grid[name]))
            index = column.fill_null(-1).to_numpy()
            places = places * count + index
            inside &= (index >= 0) & (index < count)
        return np.where(inside, places, -1)

    def along(self, name: str, values: Sequence[Any] | np.ndarray) -> np.ndarray:
        """The values on the axis of this name, ready to broadcast against all the rows."""
        return np.reshape(values, [-1 if axis == name else 1 for axis in self.axes])

    def first_trials(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Of these rows, a mask, the first ``count`` at each point of the grid."""
        cells = rows.reshape(self.shape)
        ranks = np.cumsum(cells, axis=self.axes.index("trial"), dtype=np.int32)
        return (cells & (ranks <= count)).ravel()
