"""How often a quantity lies far below its median, or far above."""

import numpy as np
from matplotlib.axes import Axes

from rvsd_jax.sweep.figure_spec import fitted_values
from rvsd_jax.sweep.figures import style
from rvsd_jax.sweep.figures.curves import Fit, fit_row, interval
from rvsd_jax.sweep.figures.view import View
from rvsd_jax.sweep.fits import has_logarithm, medians, tail_exponent

_MOST_POINTS = 200  # Of one curve, spaced evenly on the log scale.
_LAW: style.Marks = {"color": "black", "linewidth": 0.8, "linestyle": style.DASHES[1]}


def draw_tails(axes: Axes, view: View) -> list[Fit]:
    """The tail at each x, scaled by its median there. The fitted share of the trials is shaded."""
    panel, (quantity,) = view.panel, view.panel.y
    upper, values = panel.tail == "upper", view.cells.values(quantity)
    xs = fitted_values(panel, view.grid[panel.x]) or view.grid[panel.x]
    fits, entries, ratios = [], [], [np.ones(1)]
    least = min(1 / values.shape[-1], panel.tail_share) / 1.5
    for series in view.series:
        trials = view.trials(values, series, xs)
        trials = trials[has_logarithm(medians(trials))]
        if not len(trials):
            continue
        marks: style.Marks = view.marks(series) | {"linewidth": 0.9, "markevery": [0]}
        for row in trials / medians(trials)[:, None]:
            row = np.sort(row[~np.isnan(row)])[:: -1 if upper else 1]
            ranks = np.unique(np.geomspace(1, max(len(row) // 2, 1), _MOST_POINTS).astype(int))
            ratios.append(np.where(has_logarithm(row), row, np.nan)[ranks - 1])
            axes.plot(ratios[-1], ranks / len(row), **marks)
        estimate = tail_exponent(trials, panel.tail_share, upper)
        names = "tail_exponent", "tail_exponent_low", "tail_exponent_high"
        tail = dict(zip(names, estimate, strict=True))
        extent = {"tail": panel.tail, "tail_share": panel.tail_share}
        fits.append(fit_row(view, quantity, series, values) | tail | extent)
        entries.append((interval(estimate), marks))
        # The fitted law, from where the fit begins.
        ends = np.nanquantile(trials, abs(upper - panel.tail_share), 1, method="nearest") / medians(
            trials
        )
        chances = np.array([panel.tail_share, least])
        law = (chances / panel.tail_share) ** ((-1 if upper else 1) / estimate.value)
        axes.plot(np.median(ends) * law, chances, **_LAW)
    share = f"{'highest' if upper else 'lowest'} {100 * panel.tail_share:g}%"
    axes.axhspan(least, panel.tail_share, color="0.94", zorder=0)
    style.set_scale(axes, "x", "log", np.concatenate(ratios), None)
    style.set_scale(axes, "y", "log", [], [least, 0.6])
    axes.set_xlabel(f"t, a curve for each value of {view.label(panel.x)}")
    axes.set_ylabel(f"P({view.label(quantity)} {'>' if upper else '<'} t × median)")
    axes.grid(alpha=0.25)
    style.legend_below(axes, [(f"exponent, {share}:", _LAW), *entries])
    return fits
