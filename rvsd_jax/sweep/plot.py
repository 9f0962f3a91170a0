"""Figures from a sweep's summary."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib import colormaps
from matplotlib.figure import Figure

from rvsd_jax.files import save_figure
from rvsd_jax.sweep.config import PLAIN, FigureSpec
from rvsd_jax.sweep.store import write_table
from rvsd_jax.sweep.summary import QUANTILES
from rvsd_jax.text import require_known

Grid = Mapping[str, list[Any]]
Rows = list[dict[str, Any]]

_LABELS = {
    "noise": "noise ‖ΔB‖ / ‖B‖",
    "kappa": "condition number κ",
    "error": "error of the worst block",
    "max_noise": "largest certified noise",
    "cramer_rao": "Cramér–Rao",
    "operator": "‖A − Ã‖",
    "null_space": "distance between the algebras",
    "projectors": "error of the worst projector",
    "sigma": "(s+1)-th singular value / ‖B‖",
    "eigenvalue_gap": "eigenvalue gap δ",
}
_STYLES = ("-", "--", ":", "-.")
_TAIL = ("q01", "q02", "q05", "q10", "q25")


def _label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def checked_figures(figures: list[FigureSpec], grid: Grid, measured: list[str]) -> list[FigureSpec]:
    """The figures asked for, or else one of the error against the most varied parameter."""
    if not figures and grid:
        x = max(grid, key=lambda name: (len(grid[name]), name == "noise"))
        drawn = ["error", "bound", "certificate", "cramer_rao"]
        y = [name for name in drawn if name in measured]
        return [FigureSpec(x, x, [y] if y else [[name] for name in measured[:4]])]
    for figure in figures:
        columns = [name for panel in figure.y for name in panel]
        phase = figure.kind == "phase"
        axes = [figure.x, *columns] if phase else [figure.x]
        require_known(f"parameter in the figure {figure.name!r}:", axes, grid)
        drawn = [figure.value] if phase else columns
        require_known(f"column in the figure {figure.name!r}:", drawn, measured)
        if not all(figure.y) or (phase and (len(axes) != 2 or axes[0] == axes[1])):
            raise ValueError(f"the figure {figure.name!r} cannot draw y = {figure.y}")
        if figure.kind == "tails" and not all(type(x) is float and x > 0 for x in grid[figure.x]):
            raise ValueError(
                f"the figure {figure.name!r} fits powers of {figure.x}: make it positive"
            )
    return figures


def _series(rows: Rows, grid: Grid, column: str, *axes: str) -> dict[str, Rows]:
    """A column's rows, grouped by the parameters that vary but are not on an axis."""
    others = [name for name in grid if len(grid[name]) > 1 and name not in axes]
    groups = defaultdict(list)
    for row in rows:
        if row["metric"] == column:
            words = (
                row[x] if str(row[x])[0].isalpha() and isinstance(row[x], str) else f"{x} {row[x]}"
                for x in others
            )
            groups[", ".join(words)].append(row)
    return groups


def _get(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def _panels(count: int, rows: int = 1) -> tuple[Figure, Any]:
    across = count if count <= 3 or rows > 1 else -(-count // 2)
    down = rows * -(-count // across)
    figure = Figure(figsize=(4.6 * across + (across == 1), 3.9 * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, k + 1) for k in range(count * rows)]


def _wide_range(values: Sequence[Any]) -> bool:
    positive = [x for x in values if not isinstance(x, str) and 0 < x < np.inf]
    return bool(positive) and max(positive) > 20 * min(positive)


def _curves(spec: FigureSpec, grid: Grid, rows: Rows) -> tuple[Figure, Rows]:
    """Medians in a band from 10% to 90%; proportions in their confidence interval."""
    figure, panels = _panels(len(spec.y))
    colours: dict[str, str] = {}
    for axes, columns in zip(panels, spec.y, strict=True):
        heights: list[float] = []
        for number, column in enumerate(columns):
            groups = _series(rows, grid, column, spec.x)
            medians = [_get(group, "median") for group in groups.values()]
            # A column that is the same in every series is drawn once.
            same = len(medians) > 1 and all(
                x.shape == medians[0].shape and np.allclose(x, medians[0], 1e-3, 0) for x in medians
            )
            proportion = all(
                {row["min"], row["max"]} <= {0, 1} for group in groups.values() for row in group
            )
            names = ("mean", "mean_low", "mean_high") if proportion else ("median", "q10", "q90")
            same = same and number > 0 and not proportion
            for name, group in list(groups.items())[: 1 if same else None]:
                group.sort(key=lambda row: 0 if isinstance(row[spec.x], str) else row[spec.x])
                x, y, low, high = (_get(group, key) for key in (spec.x, *names))
                colour = "black" if same else colours.setdefault(name, f"C{len(colours) % 10}")
                words = [_label(column)] * (number > 0 or not name) + [name] * (not same)
                style = _STYLES[number % 4] + "o" * (number == 0)
                label = ", ".join(filter(None, words))
                axes.plot(x, y, style, color=colour, markersize=3, linewidth=1.3, label=label)
                if number == 0:
                    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
                heights += y.tolist()
        if _wide_range(grid[spec.x]):
            least = min(abs(x) for x in grid[spec.x] if x)
            everywhere = min(grid[spec.x]) > 0
            axes.set_xscale("log") if everywhere else axes.set_xscale("symlog", linthresh=least)
        if _wide_range(heights) and min(heights) > 0:
            axes.set_yscale("log")
        axes.set(xlabel=_label(spec.x), ylabel=_label(columns[0]))
        axes.grid(alpha=0.25)
        if len(axes.lines) > 1:
            axes.legend(frameon=False, fontsize="small")
    return figure, []


def _phase(spec: FigureSpec, grid: Grid, rows: Rows) -> tuple[Figure, Rows]:
    """A column's mean over two parameters."""
    names = spec.x, spec.y[0][0]
    groups = _series(rows, grid, spec.value, *names) or {"": []}
    figure, panels = _panels(len(groups))
    means = [row["mean"] for group in groups.values() for row in group if np.isfinite(row["mean"])]
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        cells = np.full([len(grid[name]) for name in names], np.nan)
        for row in group:
            cells[tuple(grid[name].index(row[name]) for name in names)] = row["mean"]
        limits = {"vmin": min(means, default=0), "vmax": max(means, default=1)}
        image = axes.imshow(cells.T, origin="lower", aspect="auto", cmap="viridis", **limits)
        for axis, name in zip((axes.xaxis, axes.yaxis), names, strict=True):
            ticks = range(0, len(grid[name]), -(-len(grid[name]) // 7))
            values = [grid[name][k] for k in ticks]
            axis.set_ticks(ticks, [x if isinstance(x, str) else f"{x:.3g}" for x in values])
        axes.set(title=title, xlabel=_label(names[0]), ylabel=_label(names[1]))
    figure.colorbar(image, ax=panels, label=f"mean of {_label(spec.value)}")
    return figure, []


def _exponent(x: np.ndarray, y: np.ndarray) -> float:
    """The slope of a least-squares line on log scales."""
    usable = (x > 0) & (y > 0) & np.isfinite(x * y)
    if len(set(x[usable])) < 2:
        return np.nan
    return float(np.polyfit(np.log(x[usable]), np.log(y[usable]), 1)[0])


def _tails(spec: FigureSpec, grid: Grid, rows: Rows) -> tuple[Figure, Rows]:
    """Low quantiles against x, and the lower tail at each x, with fitted exponents."""
    columns = [name for panel in spec.y for name in panel]
    figure, panels = _panels(len(columns), rows=2)
    chances, fits = np.array([QUANTILES[name] for name in _TAIL]), []
    for column, above, below in zip(columns, panels, panels[len(columns) :], strict=False):
        for number, (name, group) in enumerate(_series(rows, grid, column, spec.x).items()):
            group.sort(key=lambda row: row[spec.x])
            x, median, low = (_get(group, key) for key in (spec.x, "median", "q01"))
            tails = np.array([_get(group, key) for key in _TAIL]).T
            tails, low = (np.where(y > 0, y, np.nan) for y in (tails, low))
            slope, power = _exponent(x, median), np.median([_exponent(t, chances) for t in tails])
            fits.append(
                {"metric": column, "series": name, "exponent": slope, "tail_exponent": power}
            )
            colour, prefix = colormaps["tab10"](number % 10), f"{name}: " if name else ""
            above.loglog(x, median, "-o", ms=3, color=colour, label=f"{prefix}exponent {slope:.2f}")
            above.loglog(x, low, ":", color=colour)
            lines = below.loglog((tails / median[:, None]).T, chances, color=colour, alpha=0.6)
            lines[0].set_label(f"{prefix}exponent {power:.2f}")
        above.set(xlabel=_label(spec.x), ylabel=_label(column), title="median and 1% quantile")
        below.set(xlabel="t", ylabel="P(value < t · median)", title=f"lower tail at each {spec.x}")
        below.set_xlim(right=1)
        below.xaxis.set_major_formatter("{x:g}")
        # Minor ticks need labels only where no second power of ten is in view.
        below.xaxis.set_minor_formatter("{x:g}" if below.get_xlim()[0] > 0.1 else "")
        for axes in (above, below):
            axes.grid(alpha=0.25)
            axes.legend(frameon=False, fontsize="small")
    return figure, fits


def draw(folder: Path, figures: list[FigureSpec], grid: Grid, summary: pa.Table) -> list[Path]:
    """Write each figure as PNG and SVG, and any fitted exponents as CSV."""
    words = [x for name, values in grid.items() for x in (name, *values) if isinstance(x, str)]
    if not all(map(PLAIN.fullmatch, words)):
        raise ValueError(f"the parameters in {folder} are not plain words")
    rows, written = summary.to_pylist(), []
    for spec in figures:
        painter = {"curves": _curves, "phase": _phase, "tails": _tails}[spec.kind]
        figure, fits = painter(spec, grid, rows)
        for suffix in ("png", "svg"):
            written.append(folder / f"{spec.name}.{suffix}")
            save_figure(figure, written[-1], replace=True)
        if fits:
            written.append(folder / f"{spec.name}_fits.csv")
            write_table(written[-1], pa.Table.from_pylist(fits))
    return written
