"""Medians against a parameter, in a band from 10% to 90%; proportions in their 95% interval."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from rvsd_jax.sweep.figure_spec import fitted_values, is_numeric
from rvsd_jax.sweep.figures import style
from rvsd_jax.sweep.figures.style import Marks
from rvsd_jax.sweep.figures.view import Point, View, is_word
from rvsd_jax.sweep.fits import Estimate, has_logarithm, medians, power_exponent

Fit = dict[str, Any]

_MOST_TICKS = 8


def _curves(view: View, quantity: str, xs: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The middle, low and high values, with shape (series, 3, x); and those that set the scale.

    All facets set it together, so that they get the same.
    """
    found, proportion = view.cells.statistics(quantity), view.cells.is_proportion(quantity)
    names = ("mean", "mean_low", "mean_high") if proportion else ("median", "q10", "q90")

    def along_x(*parts: Point) -> list[list[float | None]]:
        rows = [found.get(view.key(*parts, {view.panel.x: x}), {}) for x in xs]
        return [[row.get(name) for row in rows] for name in names]

    curves = np.array([along_x(series) for series in view.series], float)
    everywhere = np.array([along_x(x, y) for x in view.all_facets for y in view.series], float)
    heights = np.append(everywhere[:, 0], everywhere[everywhere > 0])
    return np.where(np.isfinite(curves), curves, np.nan), heights


def interval(estimate: Estimate) -> str:
    """An exponent with its interval."""
    if np.isnan(estimate.value):
        return "not fitted"
    value, low, high = (f"{round(x, 2) + 0.0:.2f}".replace("-", "−") for x in estimate)
    return f"{value} [{low}, {high}]"


def fit_row(view: View, quantity: str, series: Point, values: np.ndarray) -> Fit:
    """The power of x that a series' median follows, over the values that have a logarithm."""
    xs = fitted_values(view.panel, view.grid[view.panel.x])
    trials = view.trials(values, series, xs)
    usable = has_logarithm(medians(trials))
    x = np.array(xs, float)[usable]
    estimate = power_exponent(x, trials[usable])
    chosen = {**view.facet, **series}
    return {
        "metric": quantity,
        "series": ", ".join(y if is_word(y) else f"{name} {y}" for name, y in chosen.items()),
        **dict(zip(("exponent", "exponent_low", "exponent_high"), estimate, strict=True)),
        "x": view.panel.x,
        "x_from": min(x, default=np.nan),
        "x_to": max(x, default=np.nan),
    }


def _exponent_entries(fits: list[Fit], marks: list[Marks]) -> list[tuple[str, Marks]]:
    """Each exponent with its interval, under the range that it was fitted over."""
    entries, heading = [], ""
    for fit, line in zip(fits, marks, strict=True):
        estimate = Estimate(fit["exponent"], fit["exponent_low"], fit["exponent_high"])
        extent = f"exponent, {style.number(fit['x_from'])} to {style.number(fit['x_to'])}:"
        if not np.isnan(estimate.value) and extent != heading:
            entries.append((heading := extent, style.NOTE))
        entries.append((interval(estimate), line))
    return entries


def _draw_series(
    axes: Axes, x: np.ndarray, curve: np.ndarray, marks: Marks, first: bool, joined: bool
) -> None:
    """The first quantity of a panel has markers and shows its spread. The others are lines."""
    middle, lower, upper = curve
    if joined:
        alone = not first and np.count_nonzero(~np.isnan(middle)) == 1
        axes.plot(x, middle, **(marks | {"marker": "x"} if alone else marks))
        if first:
            axes.fill_between(x, lower, upper, color=marks["color"], alpha=0.13, linewidth=0)
    elif first:
        unjoined: Marks = marks | {"linestyle": "none", "linewidth": 1.2}
        axes.errorbar(x, middle, np.maximum([middle - lower, upper - middle], 0), **unjoined)
    else:
        axes.hlines(middle, x - 0.1, x + 0.1, marks["color"], marks["linestyle"])


def _set_axes(axes: Axes, view: View, xs: list[Any], heights: np.ndarray) -> None:
    panel, numeric = view.panel, is_numeric(xs)
    usual = "log" if panel.fitted and fitted_values(panel, xs) else "auto"
    xscale, yscale = (usual if x == "auto" else x for x in (panel.xscale, panel.yscale))
    if numeric:
        style.set_scale(axes, "x", xscale, xs, panel.xlim)
    else:
        axes.set_xlim(-0.5, len(xs) - 0.5)
    if not numeric or (type(xs[0]) is int and len(xs) <= _MOST_TICKS and panel.xlim is None):
        axes.set_xticks(xs if numeric else range(len(xs)), [view.value(x) for x in xs])
        axes.set_xticks([], minor=True)
    shares = all(map(view.cells.is_proportion, panel.y))
    if shares and yscale != "log":
        style.set_scale(axes, "y", "linear", heights, panel.ylim or [-0.04, 1.04])
    else:
        style.set_scale(axes, "y", yscale, heights, panel.ylim)
    label = f"share of trials: {view.label(panel.y[0])}" if shares else view.label(panel.y[0])
    axes.set_xlabel(style.plain(panel.xlabel) or view.label(panel.x))
    axes.set_ylabel(style.plain(panel.ylabel) or label)
    axes.grid(alpha=0.25)


def draw_curves(axes: Axes, view: View) -> list[Fit]:
    """Each series has its colour and marker, and each quantity its dashes."""
    panel, joined = view.panel, is_numeric(view.grid[view.panel.x])  # Words have no order.
    xs = sorted(view.grid[panel.x]) if joined else view.grid[panel.x]
    if joined and (panel.fitted or panel.xscale == "log"):
        xs = [x for x in xs if x > 0] or xs
    if joined and panel.xlim:
        xs = [x for x in xs if panel.xlim[0] <= x <= panel.xlim[1]] or xs
    x = np.array(xs if joined else range(len(xs)), float)
    quantities, fitted, fits, heights = [], [], [], []
    for number, quantity in enumerate(panel.y):
        (curves, extent), first = _curves(view, quantity, xs), number == 0
        heights.append(extent)
        present = [k for k, curve in enumerate(curves) if not np.isnan(curve[0]).all()]
        line: Marks = {"linewidth": 1.4, "linestyle": style.DASHES[number % len(style.DASHES)]}
        # A later quantity that is the same in every series is drawn once, in black.
        shared = joined and not first and np.allclose(curves[:, 0], curves[0, 0], 1e-3, 0, True)
        values, black = view.cells.values(quantity) if panel.fitted else None, {"color": "black"}
        marks = line | black
        for k in present[:1] if shared else present:
            own = view.marks(view.series[k])
            marks = own if first else line | (black if shared else {"color": own["color"]})
            aside = 0 if joined else (k - (len(curves) - 1) / 2) * 0.6 / max(len(curves), 4)
            _draw_series(axes, x + aside, curves[k], marks, first, joined)
            if values is not None and joined:
                fits.append(fit_row(view, quantity, view.series[k], values))
                fitted.append(marks)
        label = view.label(quantity) + ("" if present else " (nowhere finite)")
        quantities.append((label, marks if len(present) == 1 else line | black))
    _set_axes(axes, view, xs, np.concatenate(heights))
    style.legend_below(axes, quantities * (len(quantities) > 1) + _exponent_entries(fits, fitted))
    return fits
