"""What all panels share: marks that survive grey print, scales, ticks, and legends off the data."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from rvsd_jax.sweep.fits import has_logarithm

Marks = dict[str, Any]
"""The keywords that style a line."""

SETTINGS: Any = {
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.ymargin": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "text.usetex": False,
}
DASHES = ("-", (0, (5, 2)), (0, (1, 1.3)), (0, (6, 1.5, 1, 1.5)), (0, (6, 1.5, 1, 1.5, 1, 1.5)))
_MOST_TICKS = 6
_LEGEND_WIDTH = 38  # In characters.
NOTE: Marks = {"linestyle": "none"}
"""For an entry of a legend that has only words."""
_MARKERS = "so^Dv<>ph"


def plain(text: str) -> str:
    """Text that Matplotlib prints as it is, and does not read as a formula."""
    return text.replace("$", r"\$")


def series_marks(number: int, count: int) -> Marks:
    """Each series is darker and finer than the last, so none hides another, in grey either."""
    depth = number / (count - 1) if count > 1 else 0.8
    return {
        "color": colormaps["plasma"](0.8 - 0.78 * depth),
        "linewidth": 2.6 - 1.6 * depth,
        "marker": _MARKERS[number % len(_MARKERS) if count > 1 else 1],
        "markersize": 7 - 3.5 * depth,
        "markerfacecolor": "none",
    }


def spans_decades(values: Sequence[float] | np.ndarray) -> bool:
    """Whether the positive values call for a log scale."""
    positive = np.asarray(values, float)[has_logarithm(np.asarray(values, float))]
    return bool(len(positive)) and positive.max() > 10 * positive.min()


def log_ticks(axis: Axis) -> None:
    """Powers of ten, or, where too few of them are in view, plain numbers between them."""
    low, high = axis.get_view_interval()
    major: ticker.Locator = ticker.LogLocator(numticks=_MOST_TICKS)
    minor: ticker.Locator = ticker.LogLocator(subs="auto")
    if high < 6 * low:
        major, minor = ticker.MaxNLocator(5, steps=[1, 2, 5, 10]), ticker.NullLocator()
    elif high < 300 * low:
        major = ticker.LogLocator(subs=(1, 2, 5) if high < 30 * low else (1, 3))
    labels = ticker.FuncFormatter(lambda x, _: number(x))
    axis.set(major_locator=major, minor_locator=minor, minor_formatter=ticker.NullFormatter())
    axis.set_major_formatter(labels if high < 300 * low else ticker.LogFormatterSciNotation())


def set_scale(axes: Axes, side: str, scale: str, values: Any, limits: list[float] | None) -> None:
    """Set the scale and the limits of "x" or "y", with several labelled ticks at any range."""
    values, axis = np.asarray(values, float), getattr(axes, f"{side}axis")
    values = values[np.isfinite(values)]
    if scale == "auto":
        seen = values if limits is None else np.array(limits)
        scale = "linear" if not spans_decades(seen) else "log" if seen.min() > 0 else "symlog"
    if scale == "log" and limits is None and not has_logarithm(values).any():
        scale = "linear"
    options = {"linthresh": np.abs(seen[seen != 0]).min()} if scale == "symlog" else {}
    getattr(axes, f"set_{side}scale")(scale, **options)
    low, high = limits or getattr(axes, f"get_{side}lim")()
    if scale == "log" and limits is None and side == "y" and high < 10 * low:
        # Less than a decade would make a flat curve look steep.
        low, high = np.sqrt(low * high) * np.array([10**-0.5, 10**0.5])
    getattr(axes, f"set_{side}lim")(low, high)
    if scale == "log":
        log_ticks(axis)
    elif scale == "symlog":
        axis.get_major_locator().set_params(numticks=_MOST_TICKS)
    else:
        axes.ticklabel_format(axis=side, useOffset=False)  # type: ignore[arg-type]


def number(value: Any) -> str:
    """A value as a short label."""
    if isinstance(value, bool | str):
        return plain(str(value).lower() if isinstance(value, bool) else value)
    if isinstance(value, int):
        return f"{value:,}"
    if not value or 1e-3 <= abs(value) < 1e5:
        return f"{float(f'{value:.4g}'):g}"
    digits, _, power = f"{value:.2e}".partition("e")
    digits = digits.rstrip("0").rstrip(".")
    return rf"${'' if digits == '1' else digits + '{×}'}10^{{{int(power)}}}$"


def legend_below(axes: Axes, entries: list[tuple[str, Marks]]) -> None:
    """A legend under the label of the x axis, where it can cover nothing, and no wider than it."""
    if entries:
        under = axes.transAxes + ScaledTranslation(0, -0.6, axes.figure.dpi_scale_trans)
        handles = [Line2D([], [], **marks) for _, marks in entries]
        # A formula is short in print, and must not be broken.
        labels = [x if "$" in x else textwrap.fill(x, _LEGEND_WIDTH) for x, _ in entries]
        place: Any = {"bbox_to_anchor": (0, 0), "bbox_transform": under, "borderaxespad": 0}
        axes.legend(handles, labels, loc="upper left", borderpad=0, **place)
