"""Quantiles, means and confidence intervals for each point of a grid."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from rvsd_jax.sweep.figure_spec import factors, points
from rvsd_jax.sweep.layout import Layout
from rvsd_jax.sweep.tables import SUMMARY, TRIALS, opened, read_table, row_count

QUANTILES = {f"q{percent:02}": percent / 100 for percent in (1, 2, 5, 10, 25, 75, 90, 95, 99)}
QUANTILES["median"] = 0.5
_Z = float(special.ndtri(0.975))


def describe(values: np.ndarray, boolean: bool) -> dict[str, float]:
    """Statistics of the values that are not NaN, with 95% intervals for the median and the mean.

    The median's interval comes from order statistics, and a proportion's is Wilson's.
    """
    values = np.sort(values[~np.isnan(values)])
    n = len(values)
    if n == 0:
        return {"count": 0}
    found = {name: values[int(np.ceil(q * n)) - 1] for name, q in QUANTILES.items()}
    # The most values that can lie below the median with probability under 2.5%.
    k = int(np.floor(special.bdtrik(0.025, n, 0.5))) if n > 5 else -1
    low, high = (values[k], values[n - 1 - k]) if k >= 0 else (-np.inf, np.inf)
    with np.errstate(invalid="ignore"):
        centre = mean = values.mean()
        half = special.stdtrit(n - 1, 0.975) * values.std() / np.sqrt(max(n - 1, 1))
    if boolean:
        centre = (mean + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
        half = _Z * np.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    found |= {"min": values[0], "max": values[-1], "median_low": low, "median_high": high}
    return found | {"count": n, "mean": mean, "mean_low": centre - half, "mean_high": centre + half}


class Cells:
    """A folder's trials by point of the grid. Only one quantity is in memory at a time."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self.folder, self.grid = folder, manifest["parameters"]
        self.layout = Layout(self.grid, manifest["config"]["trials"])
        self.axes = [name for name in self.layout.axes if name != "trial"]
        self._model = manifest["config"]["model"]

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        with opened(self.folder / TRIALS) as file:
            return {x.name: x.type for x in file.schema_arrow}

    @cached_property
    def measured(self) -> list[str]:
        """The names of the measured columns."""
        if not (self.folder / TRIALS).exists():
            return self.summary["metric"].unique().to_pylist()
        return [x for x in self._types if x not in ("model", "seed", "trial", *self.grid)]

    @property
    def knows_columns(self) -> bool:
        """Whether the columns are the built-in ones, and not a user's own measurements."""
        return "noise_kind" in self.grid or not (self._model == "custom" or ":" in self._model)

    def is_proportion(self, quantity: str) -> bool:
        """Whether a quantity is true or false in each trial, so that its mean is what counts."""
        if (self.folder / TRIALS).exists():
            return self._types.get(quantity) == pa.bool_()
        return all({x["min"], x["max"]} <= {0, 1} for x in self.statistics(quantity).values())

    @cached_property
    def _places(self) -> np.ndarray:
        with opened(self.folder / TRIALS) as file:
            batches = file.iter_batches(columns=self.layout.axes, use_threads=False)
            return np.concatenate([self.layout.places(x).astype(np.int32) for x in batches])

    def _column(self, name: str) -> np.ndarray:
        if name in self.grid:
            return self.layout.along(name, self.grid[name])
        values, end = np.full(self.layout.size, np.nan), 0
        with opened(self.folder / TRIALS) as file:
            for batch in file.iter_batches(columns=[name], use_threads=False):
                places = self._places[end : (end := end + len(batch))]
                values[places] = batch[0].cast(pa.float64(), safe=False).to_numpy(False)
        return values.reshape(self.layout.shape)

    def values(self, quantity: str) -> np.ndarray:
        """A quantity in each trial, with an axis for each of ``axes`` and then the trials."""
        if not (self.folder / TRIALS).exists():
            raise ValueError(f"ratios and fits need {self.folder / TRIALS}, which is missing")
        values = np.ones(self.layout.shape)
        with np.errstate(all="ignore"):
            for sign, name in factors(quantity):
                (np.multiply if sign == "*" else np.divide)(values, self._column(name), out=values)
        return np.moveaxis(values, self.layout.axes.index("trial"), -1)

    def index(self, point: Mapping[str, Any]) -> tuple[int, ...]:
        """Where a point lies on ``axes``."""
        return tuple(self.grid[name].index(point[name]) for name in self.axes)

    def _describe(self, quantity: str) -> list[dict[str, Any]]:
        values, boolean = self.values(quantity), self.is_proportion(quantity)
        pairs = zip(points(self.grid, self.axes), np.ndindex(values.shape[:-1]), strict=True)
        rows = (x | {"metric": quantity} | describe(values[place], boolean) for x, place in pairs)
        return [row for row in rows if row["count"]]

    @cached_property
    def summary(self) -> pa.Table:
        """A row for each point and each measured column: the stored table, if there is one."""
        if row_count(self.folder / SUMMARY) is not None:
            return read_table(self.folder / SUMMARY)
        rows = [row for name in self.measured for row in self._describe(name)]
        return pa.Table.from_pylist(rows) if rows else pa.table({"metric": pa.array([], "str")})

    def statistics(self, quantity: str) -> dict[tuple[Any, ...], dict[str, Any]]:
        """The summary's rows for any quantity, by their values on ``axes``."""
        if quantity in self.measured:
            rows = self.summary.filter(pc.equal(self.summary["metric"], quantity)).to_pylist()
        else:
            rows = self._describe(quantity)
        return {tuple(row[name] for name in self.axes): row for row in rows}
