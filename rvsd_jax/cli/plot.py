"""``rvsd plot``."""

import argparse

from rvsd_jax.sweep import plot
from rvsd_jax.sweep.config import read_config
from rvsd_jax.sweep.store import load_sweep


def run(args: argparse.Namespace) -> None:
    sweep = load_sweep(args.folder)
    summary, grid = sweep.summary, sweep.manifest["parameters"]
    figures = read_config(args.config or sweep.manifest["config"]).figure
    if args.config:
        figures = plot.checked_figures(figures, grid, summary["metric"].unique().to_pylist())
    print(*plot.draw(sweep.folder, figures, grid, summary), sep="\n")
