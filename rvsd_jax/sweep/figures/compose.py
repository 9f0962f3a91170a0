"""Laying the panels of a figure out."""

from collections import defaultdict

import pyarrow as pa
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rvsd_jax.sweep.figure_spec import FigureSpec, facets
from rvsd_jax.sweep.figures import style
from rvsd_jax.sweep.figures.curves import draw_curves
from rvsd_jax.sweep.figures.phase import draw_phase
from rvsd_jax.sweep.figures.tails import draw_tails
from rvsd_jax.sweep.figures.view import View
from rvsd_jax.sweep.summary import Cells

_WIDTH, _HEIGHT, _LEGEND_LINE = 3.9, 3.1, 0.2  # In inches.
_MOST_ENTRIES = 24


def _rows(groups: list[list[View]]) -> list[list[View]]:
    """A row for each panel and a column for each facet; or, if there is one of either, wrapped."""
    if len(groups) > 1 and max(map(len, groups)) > 1:
        return groups
    views = [view for group in groups for view in group]
    across = 2 if len(views) == 4 else 3
    return [views[start : start + across] for start in range(0, len(views), across)]


def _legend_lines(figure: Figure) -> dict[int, int]:
    """For each row of panels that has legends, the lines of the longest."""
    lines: dict[int, int] = defaultdict(int)
    for axes in figure.axes:
        if (legend := axes.get_legend()) and (place := axes.get_subplotspec()):
            count = sum(len(text.get_text().splitlines()) for text in legend.texts)
            lines[place.rowspan.start] = max(lines[place.rowspan.start], count)
    return lines


def _series_legend(figure: Figure, views: list[View], last_row: list[Axes], room: int) -> int:
    """One legend for the series of all panels. Returns the lines that it adds to the figure."""
    marks = {view.series_name(x): view.marks(x) for view in views for x in view.series}
    entries = [(name, x) for name, x in marks.items() if name]
    free = [axes for axes in last_row if not axes.get_legend()]
    if not entries:
        return 0
    if free and len(entries) <= room:
        style.legend_below(free[0], entries)
        return 0
    # Shades run in order, so a long legend needs only some of them.
    names, styles = zip(*entries[:: -(-len(entries) // _MOST_ENTRIES)], strict=True)
    width = 0.7 + 0.075 * max(map(len, names))
    across = max(1, min(len(names), int(figure.get_figwidth() / width)))
    handles = [Line2D([], [], **x) for x in styles]
    figure.legend(handles, names, loc="outside lower center", ncols=across)
    return 1 - (-len(names) // across)


def _share_scale(alike: list[Axes]) -> None:
    """Facets compare only on one scale."""
    ends = [end for axes in alike for end in axes.get_ylim()]
    for axes in alike[1:]:
        axes.sharey(alike[0])
    alike[0].set_ylim(min(ends), max(ends))
    if alike[0].get_yscale() == "log":
        style.log_ticks(alike[0].yaxis)


@rc_context(style.SETTINGS)
def compose(cells: Cells, spec: FigureSpec) -> tuple[Figure, pa.Table]:
    """The figure, and the exponents that it prints."""
    groups = [[View(cells, spec, x, y) for y in facets(spec, x, cells.grid)] for x in spec.panel]
    rows = _rows(groups)
    # A panel with tails takes two rows.
    starts = [0]
    for row in rows:
        starts.append(starts[-1] + 1 + any(view.panel.kind == "tails" for view in row))
    across = max(map(len, rows))
    figure = Figure((_WIDTH * across + 0.6, _HEIGHT * starts[-1]), layout="constrained")
    slots, fits, copies = figure.add_gridspec(starts[-1], across), [], defaultdict(list)
    for start, row in zip(starts, rows, strict=False):
        last_row = []
        for column, view in enumerate(row):
            axes, panel = figure.add_subplot(slots[start, column]), view.panel
            copies[id(panel)].append(axes)
            title = filter(None, [style.plain(panel.title), view.describe(view.facet)])
            axes.set_title(": ".join(title), loc="left")
            if panel.kind == "phase":
                mesh = draw_phase(axes, view)
                if len(copies[id(panel)]) == len(view.all_facets):
                    mean = "share of trials:" if cells.is_proportion(panel.value) else "mean of"
                    label = f"{mean} {view.label(panel.value)}"
                    figure.colorbar(mesh, ax=copies[id(panel)], label=label)
                continue
            found = draw_curves(axes, view)
            if panel.kind == "tails":
                axes = figure.add_subplot(slots[start + 1, column])
                found = draw_tails(axes, view)
            last_row.append(axes)
            fits += found
    for alike in copies.values():
        _share_scale(alike)
    lines, drawn = (
        _legend_lines(figure),
        [x for row in rows for x in row if x.panel.kind != "phase"],
    )
    more = _series_legend(figure, drawn, last_row, lines.get(starts[-1] - 1, 0))
    more += len(lines) + sum(lines.values())
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * more)
    if spec.title:
        figure.suptitle(style.plain(spec.title), wrap=True)
        figure.set_figheight(figure.get_figheight() + 0.3)
    names = dict.fromkeys(name for fit in fits for name in fit)
    return figure, pa.table({name: [fit.get(name) for fit in fits] for name in names})
