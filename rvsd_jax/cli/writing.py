"""The outputs that commands share: summaries, saved arrays and pictures."""

import argparse
import csv
import io
import json
import math
import os
import zipfile
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from rvsd_jax.files import atomic_write, save_figure

_SUFFIXES: dict[str, tuple[str, ...]] = {"out": (".npz", ".mat"), "plot": (".png", ".svg", ".pdf")}
_DECADES = 6


def check_outputs(args: argparse.Namespace, inputs: Iterable[Path], table: bool = False) -> None:
    """Refuse a bad --out or --plot before any work is done."""
    for option, suffixes in _SUFFIXES.items():
        path = getattr(args, option)
        suffixes += (".csv",) * (table and option == "out")
        if path is None:
            continue
        if path.suffix.lower() not in suffixes:
            raise ValueError(f"--{option} {path} must end in {' or '.join(suffixes)}")
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"--{option} {path} must be a file in a folder that exists")
        if path.exists() and any(x.exists() and path.samefile(x) for x in inputs):
            raise ValueError(f"--{option} {path} is the input file; choose another name")
        if os.path.lexists(path) and not args.force:
            raise ValueError(f"{path} exists; choose another name or pass --force")


def print_json(summary: Mapping[str, Any]) -> None:
    """Print strict JSON, with null for numbers that are not finite and pairs for complex ones."""

    def clean(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: clean(item) for name, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        if isinstance(value, complex):
            return [clean(value.real), clean(value.imag)]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(clean(summary), allow_nan=False))


def save_arrays(path: Path, arrays: Mapping[str, Any], force: bool) -> None:
    """Write a .npz or .mat file. In a .npz file, ``load_npz`` reads the one sparse array."""
    sparse = {name: x for name, x in arrays.items() if scipy.sparse.issparse(x)}
    plain = {name: np.asarray(x) for name, x in arrays.items() if name not in sparse}
    with atomic_write(path, replace=force) as file:
        if path.suffix.lower() == ".mat":
            from scipy.io import savemat

            savemat(file, plain | sparse)
            return
        for x in sparse.values():
            scipy.sparse.save_npz(file, x, compressed=False)
        with zipfile.ZipFile(file, "a" if sparse else "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _as_text(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name


def save_result(
    args: argparse.Namespace, arrays: Mapping[str, Any], names: list[str], table: Any
) -> None:
    """Write --out, if it was given: the arrays, or for .csv the table under these column names."""
    if args.out is None:
        return None
    if args.out.suffix.lower() != ".csv":
        return save_arrays(args.out, arrays, args.force)
    with atomic_write(args.out, replace=args.force) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_as_text, names))
        writer.writerows(row.tolist() for row in np.asarray(table))
        text.detach()
    return None


def report(args: argparse.Namespace, summary: Mapping[str, Any], lines: Iterable[str]) -> None:
    """Print the summary as JSON, or else the lines, without control characters from the input."""
    if args.json:
        print_json(summary)
    else:
        for line in lines:
            print("".join(x if x.isprintable() else " " for x in line))


@contextmanager
def panels(args: argparse.Namespace, count: int, title: str = "") -> Generator[Any]:
    """Axes side by side, saved to --plot at the end. Names from the input stay plain text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(4.4 * count, 4), layout="constrained")
        figure.suptitle(title or args.file.name)
        yield figure.subplots(1, count, squeeze=False)[0]
        save_figure(figure, args.plot, replace=args.force)


def draw_points(axes: Any, x: np.ndarray, labels: Any) -> None:
    """Up to 5,000 rows in the plane of their first two principal components."""
    step = -(-len(x) // 5000)
    u, s, _ = np.linalg.svd(x[::step] - x[::step].mean(axis=0), full_matrices=False)
    plane = np.pad((u * s)[:, :2].real, ((0, 0), (0, 1)))
    axes.scatter(*plane.T[:2], c=np.asarray(labels)[::step] % 10, s=6, cmap="tab10", vmin=0, vmax=9)
    axes.set(xlabel="component 1", ylabel="component 2")


def draw_blocks(
    pair: Any, before: np.ndarray, after: np.ndarray, labels: tuple[np.ndarray, np.ndarray]
) -> None:
    """Draw the size of each entry over all the operators, before and after the change of basis."""
    from matplotlib.colors import LogNorm
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import MaxNLocator

    least = 10.0**-_DECADES
    for axes, name, operators in zip(
        pair, ("as given", "in the bases found"), (before, after), strict=True
    ):
        sizes = np.abs(operators).max(axis=0)
        image = axes.imshow(
            np.maximum(sizes / (sizes.max() or 1), least),
            norm=LogNorm(least, 1),
            cmap="Blues",
            aspect="auto",
        )
        axes.set(title=name, xlabel="column", ylabel="row")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    widths, heights = (np.bincount(x, minlength=max(map(max, labels)) + 1) for x in labels)
    for x, y, width, height in zip(widths.cumsum(), heights.cumsum(), widths, heights, strict=True):
        corner = (x - width - 0.5, y - height - 0.5)
        pair[1].add_patch(
            Rectangle(corner, int(width), int(height), fill=False, edgecolor="darkorange")
        )
    pair[1].figure.colorbar(
        image, ax=pair, format="{x:g}", label="largest entry over the operators (relative)"
    )
