"""A finished sweep: its tables, figures and fitted exponents."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rvsd_jax.sweep.figure_spec import FigureSpec, checked_figures, read_figure
from rvsd_jax.sweep.manifest import read_manifest
from rvsd_jax.sweep.tables import SUMMARY, TRIALS, opened, read_table, require_whole
from rvsd_jax.text import require_known

if TYPE_CHECKING:
    import pyarrow as pa
    from matplotlib.figure import Figure

    from rvsd_jax.sweep.summary import Cells


class Sweep(NamedTuple):
    """A finished sweep. Its tables are read on demand, as ``pyarrow.Table``."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def trials(self) -> pa.Table:
        """A row for each trial."""
        return read_table(self.folder / TRIALS)

    @property
    def summary(self) -> pa.Table:
        """A row for each point of the grid and each measured column."""
        return read_table(self.folder / SUMMARY)

    def _figure(self, name: str | None, keys: dict[str, Any]) -> tuple[Cells, FigureSpec]:
        from rvsd_jax.sweep.summary import Cells

        cells = Cells(self.folder, self.manifest)
        if name is not None and keys:
            raise ValueError("give either the name of a figure, or the keys of a new one")
        figures = [read_figure(keys)] if keys else stored_figures(self.manifest)
        named = {x.name: x for x in checked_figures(figures, cells.grid, cells.measured)}
        if not named:
            raise ValueError("this sweep has no parameter to plot against")
        require_known("figure", [name := name or next(iter(named))], named)
        return cells, named[name]

    def plot(self, name: str | None = None, **keys: Any) -> Figure:
        """Draw a figure, and write no file.

        Args:
            name: One of the config's figures; by default the first.
            **keys: Or the keys of a ``[[figure]]`` table, as in
                ``sweep.plot(x="noise", y="error/noise", facet="kappa")``.

        Returns:
            A Matplotlib ``Figure``, to change and to ``savefig``.
        """
        from rvsd_jax.sweep.figures.compose import compose

        return compose(*self._figure(name, keys))[0]

    def fits(self, name: str | None = None, **keys: Any) -> pa.Table:
        """The exponents that a figure prints, with 95% bootstrap intervals and their ranges.

        Args:
            name: As in :meth:`plot`.
            **keys: As in :meth:`plot`, such as ``sweep.fits(x="noise", y="error", fit=True)``.

        Returns:
            A ``pyarrow.Table`` with a row for each quantity and series that is fitted.
        """
        from rvsd_jax.sweep.figures.compose import compose

        return compose(*self._figure(name, keys))[1]


def stored_figures(manifest: dict[str, Any]) -> list[FigureSpec]:
    """The figures of the config that a folder was last run with."""
    return [read_figure(table) for table in manifest["config"]["figure"]]


def load_sweep(folder: str | PathLike[str]) -> Sweep:
    """Open the folder of a finished sweep. It imports and runs none of the sweep's functions.

    Args:
        folder: The ``out`` of :func:`run_sweep`. While it grows, it opens as it last finished.

    Returns:
        A :class:`Sweep`, whose tables are read when asked for.

    >>> load_sweep("results/noise").summary.to_pandas()  # doctest: +SKIP
    """
    sweep = Sweep(Path(folder), read_manifest(Path(folder)))
    if not (sweep.folder / SUMMARY).exists():
        raise ValueError(f"the sweep in {folder} has not finished; run it again to resume")
    with opened(sweep.folder / SUMMARY):
        if (sweep.folder / TRIALS).exists():  # Plain curves need only the summary.
            require_whole(sweep.folder / TRIALS, sweep.manifest["rows"])
    return sweep
