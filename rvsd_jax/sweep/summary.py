"""Quantiles, means and confidence intervals for each point of a grid."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import special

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


def summarize(
    path: Path, grid: Mapping[str, list[Any]], order: Sequence[str], measured: Sequence[str]
) -> pa.Table:
    """Summarise a table whose rows run through ``order``: the parameters, and "trial".

    Only one column is in memory at a time.
    """
    file, names = pq.ParquetFile(path), [name for name in order if name != "trial"]
    counts = [len(grid[name]) if name != "trial" else -1 for name in order]
    rows = []
    for column in measured:
        boolean = file.schema_arrow.field(column).type == pa.bool_()
        values, end = np.empty(file.metadata.num_rows), 0
        for batch in file.iter_batches(columns=[column], use_threads=False):
            values[end : end + len(batch)] = batch[0].cast(pa.float64()).to_numpy(False)
            end += len(batch)
        cells = np.moveaxis(values.reshape(counts), order.index("trial"), -1)
        points = product(*(grid[name] for name in names))
        for point, place in zip(points, np.ndindex(cells.shape[:-1]), strict=True):
            if (found := describe(cells[place], boolean))["count"]:
                rows.append(dict(zip(names, point, strict=True)) | {"metric": column} | found)
    return pa.Table.from_pylist(rows)
