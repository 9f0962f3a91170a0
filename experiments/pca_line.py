"""PCA's line beside the least-squares line: ``python -m experiments.pca_line [FIGURE.png]``.

Least squares minimises vertical distances, so noise in x flattens it. PCA minimises perpendicular
distances, which is right when both coordinates are equally noisy.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rvsd_jax as rv
from rvsd_jax.files import save_figure


def main(path: str | None = None) -> dict[str, float]:
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1000, 1)) * [1, 1] + 0.6 * rng.normal(size=(1000, 2))
    axis = rv.pca(points, 1).components[0]
    slopes = {
        "truth": 1.0,
        "PCA": float(axis[1] / axis[0]),
        "least squares": np.polyfit(*points.T, 1)[0],
    }
    print(", ".join(f"{name} {slope:.2f}" for name, slope in slopes.items()))
    if path:
        axes = Figure(layout="constrained").subplots()
        axes.scatter(*points.T, s=4, color="lightgray")
        for number, (name, slope) in enumerate(slopes.items()):
            axes.axline(points.mean(axis=0), slope=slope, color=f"C{number}", label=name)
        axes.set_aspect("equal")
        axes.legend()
        save_figure(axes.figure, Path(path), replace=False)
    return slopes


if __name__ == "__main__":
    main(*sys.argv[1:])
