"""``rvsd plot``."""

import argparse

from rvsd_jax.sweep.config import read_config
from rvsd_jax.sweep.figure_spec import checked_figures
from rvsd_jax.sweep.figures.files import draw
from rvsd_jax.sweep.results import load_sweep, stored_figures
from rvsd_jax.sweep.summary import Cells


def run(args: argparse.Namespace) -> None:
    sweep = load_sweep(args.folder)
    cells = Cells(sweep.folder, sweep.manifest)
    figures = read_config(args.config).figure if args.config else stored_figures(sweep.manifest)
    print(*draw(cells, checked_figures(figures, cells.grid, cells.measured)), sep="\n")
