"""A quantity's mean over two parameters."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize

from rvsd_jax.sweep.figure_spec import is_numeric
from rvsd_jax.sweep.figures import style
from rvsd_jax.sweep.figures.view import View

_MOST_TICKS = 6


def _colour_scale(means: np.ndarray, proportion: bool) -> Normalize:
    """One scale for the whole grid, so that facets compare."""
    means = means[np.isfinite(means)]
    if proportion or not len(means):
        return Normalize(0, 1)
    logarithmic = style.spans_decades(means) and means.min() > 0
    return (LogNorm if logarithmic else Normalize)(means.min(), means.max())


def draw_phase(axes: Axes, view: View) -> QuadMesh:
    """A cell for each point, in colours that run from dark to light."""
    panel, found = view.panel, view.cells.statistics(view.panel.value)
    sides = []
    for axis, name, label, limits in (
        (axes.xaxis, panel.x, panel.xlabel, panel.xlim),
        (axes.yaxis, panel.y[0], panel.ylabel, panel.ylim),
    ):
        values = view.grid[name]
        if is_numeric(values):
            low, high = limits or (-np.inf, np.inf)
            values = sorted([x for x in values if low <= x <= high] or values)
        ticks = range(0, len(values), -(-len(values) // _MOST_TICKS) if is_numeric(values) else 1)
        axis.set_ticks([k + 0.5 for k in ticks], [view.value(values[k]) for k in ticks])
        axis.set_label_text(style.plain(label) or view.label(name))
        sides.append([{name: x} for x in values])
    means = [[found.get(view.key(x, y), {}).get("mean") for x in sides[0]] for y in sides[1]]
    everywhere = np.array([row["mean"] for row in found.values()], float)
    scale = _colour_scale(everywhere, view.cells.is_proportion(panel.value))
    cells = np.ma.masked_invalid(np.array(means, float))
    return axes.pcolormesh(cells, cmap="viridis", norm=scale, edgecolors="0.6", linewidth=0.2)
