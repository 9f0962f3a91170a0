"""Writing a sweep's figures to its folder."""

from pathlib import Path

from rvsd_jax.files import save_figure
from rvsd_jax.sweep.figure_spec import FigureSpec
from rvsd_jax.sweep.names import PLAIN
from rvsd_jax.sweep.summary import Cells
from rvsd_jax.sweep.tables import write_table


def _paths(folder: Path, spec: FigureSpec) -> list[Path]:
    return [folder / f"{spec.name}.{suffix}" for suffix in ("png", "svg", "pdf")]


def lacks(folder: Path, spec: FigureSpec) -> bool:
    """Whether a figure has no file at all."""
    return not any(path.exists() for path in _paths(folder, spec))


def draw(cells: Cells, figures: list[FigureSpec]) -> list[Path]:
    """Write each figure as PNG, SVG and PDF, and any fitted exponents as CSV."""
    from matplotlib import rc_context

    from rvsd_jax.sweep.figures.compose import compose

    words = [x for name, values in cells.grid.items() for x in (name, *values) if type(x) is str]
    if not all(map(PLAIN.fullmatch, [*words, *cells.measured])):
        raise ValueError(f"the parameters in {cells.folder} are not plain words")
    written = []
    for spec in figures:
        figure, fits = compose(cells, spec)
        for path in _paths(cells.folder, spec):
            with rc_context({"pdf.fonttype": 42}):  # Journals refuse the default, Type 3.
                save_figure(figure, path, replace=True)
            figure.set_layout_engine("none")  # The layout is found once, and then stays.
            written.append(path)
        if fits:
            written.append(cells.folder / f"{spec.name}_fits.csv")
            write_table(written[-1], fits)
    return written
