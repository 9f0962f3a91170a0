"""Telling whether the rows in a folder are rows of the sweep that is about to run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rvsd_jax.sweep.manifest import Manifest, makers, same_platform
from rvsd_jax.sweep.schedule import Shape


def refusal(folder: Path, changed: str) -> ValueError:
    """The error for a folder that holds another sweep."""
    return ValueError(
        f"{folder} holds a sweep with different {changed}; choose another folder, or undo the "
        "change to resume"
    )


def stored_grid(stored: Manifest, defaults: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The folder's grid. A parameter that the model has gained since was at its default."""
    return {name: [default] for name, default in defaults.items()} | stored["parameters"]


def require_same_study(folder: Path, stored: Manifest, new: Manifest) -> None:
    """Refuse another model, seed or set of columns."""
    changed = [x for x in ("model", "seed", "metrics") if stored["config"][x] != new["config"][x]]
    if stored.get("own_metrics", new["own_metrics"]) != new["own_metrics"]:
        changed.append("own metrics")
    for name, values in stored["parameters"].items():
        if type(values[0]) is not type(new["parameters"].get(name, [None])[0]):
            changed.append(f"parameters ({name})")
    if changed:
        raise refusal(folder, ", ".join(changed))


def require_growth(
    folder: Path, stored: Manifest, new: Manifest, defaults: Mapping[str, Any]
) -> None:
    """Refuse a config that leaves out rows of the folder's table."""
    grid, trials = new["parameters"], stored["config"]["trials"]
    lost = [f"trials = {trials}"] * (trials > new["config"]["trials"])
    for name, values in stored_grid(stored, defaults).items():
        if absent := [str(x) for x in values if x not in grid[name]]:
            lost.append(f"{name} = {', '.join(absent)}")
    if lost:
        raise ValueError(
            f"{folder} holds different trials, which this config would drop: {'; '.join(lost)}. "
            "Keep them in the config, or choose another folder"
        )


def fingerprints(shapes: list[Shape]) -> dict[str, str]:
    """What the manifest records of the user's functions: a digest for each shape that has some."""
    return {shape.name: shape.fingerprint[0] for shape in shapes if shape.fingerprint}


def witnesses(shapes: list[Shape]) -> dict[str, Any]:
    """What it records where a fingerprint is not complete: outputs, and the grid that gave them."""
    layout = shapes[0].layout
    grid = {name: values for name, values in layout.grid.items() if name not in layout.static}
    opaque = [shape for shape in shapes if shape.fingerprint and not shape.fingerprint[1]]
    return {shape.name: {"grid": grid, "digest": shape.witness(grid)} for shape in opaque}


def is_proven(folder: Path, stored: Manifest, new: Manifest, shape: Shape) -> bool:
    """Whether the manifest shows that a shape's own functions are as they were.

    If not, only comparing rows can tell. If it shows an edit, the folder is refused.
    """
    (digest, complete), proven = shape.fingerprint or (None, True), True
    for maker in makers(stored):
        known = maker["functions"].get(shape.name)
        if known != digest:
            # The same functions may trace differently under other versions or on other devices.
            if known and same_platform(maker, new):
                raise refusal(folder, "own functions")
            proven = False
        elif not complete:
            seen = maker.get("witnesses", {}).get(shape.name)
            proven = proven and bool(seen) and shape.witness(seen["grid"]) == seen["digest"]
    return proven


def agree(old: pa.Table, new: pa.Table, shapes: list[Shape]) -> bool:
    """Whether two tables are equal but for rounding."""

    def close(name: str) -> bool:
        if not pa.types.is_floating(new[name].type):
            return old[name].equals(new[name])
        a, b = old[name].to_numpy(), new[name].to_numpy()
        single = any(shape.columns.get(name, b.dtype).itemsize < 8 for shape in shapes)
        epsilon = np.finfo(np.float32 if single else np.float64).eps
        # Our own columns have no unit, so one far below 1 may be nothing but rounding.
        floor = 0 if shapes[0].study.is_own_column(name) else epsilon**0.75
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, 0, max(epsilon**0.5 * size, floor), equal_nan=True)

    return all(map(close, new.column_names))
