"""The values of one parameter of a grid: from a value, a range, or a list of those."""

import math
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np

from rvsd_jax.core.options import block_sizes
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Sizes
from rvsd_jax.sweep.names import PLAIN, listed
from rvsd_jax.text import format_dims, parse_dims, require_known

MAX_CELLS = 100_000


def repeated_sizes(dims: str, s: int) -> Sizes:
    """The block sizes, repeated in turn until there are ``s`` blocks unless that is 0."""
    if s < 0:
        raise ValueError(f"s must be a number of blocks, or 0 to follow dims, not {s}")
    require_memory(s**2, float, f"an instance with s = {s}")
    sizes = parse_dims(dims)
    return tuple(islice(cycle(sizes), s or len(sizes)))


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) and abs(x) < 2**63


def _spaced(name: str, table: Mapping[str, Any]) -> list[Any]:
    """``points`` values on a log or linear ``scale``, or values ``step`` apart."""
    what = f"the range of {name}"
    require_known(f"key in {what}", table, ("from", "to", "points", "step", "scale", "integer"))
    scale = table.get("scale", "linear" if "step" in table else "log")
    require_known(f"scale in {what}", [scale], ("log", "linear"))
    first, last = ends = [table.get(end, math.nan) for end in ("from", "to")]
    if not all(map(_is_number, ends)):
        raise ValueError(f"{what} needs numbers 'from' and 'to'")
    if scale == "log" and min(ends) <= 0:
        raise ValueError(f'{what} needs positive numbers, not {ends}, or else scale = "linear"')
    if "step" in table:
        step = table["step"]
        if "points" in table or scale == "log" or not _is_number(step) or not step:
            raise ValueError(f"{what} takes either 'points', or a nonzero 'step' on a linear scale")
        steps = round((last - first) / step, 9)
        if steps < 0:
            raise ValueError(f"{what} cannot go from {first} to {last} in steps of {step}")
        points = math.floor(min(steps, MAX_CELLS)) + 1
        last = first + (points - 1) * step
    else:
        points = positive_integer(f"'points' in {what}", table.get("points"))
    if points > MAX_CELLS:
        raise ValueError(f"{what} passes the limit of {MAX_CELLS:,} points")
    # Rounding makes a value the same number in every range that holds it, so its rows are reused.
    if scale == "log":
        values = np.geomspace(first, last, points)
    else:
        digits = 14 - math.ceil(math.log10(max(abs(first), abs(last)) or 1))
        values = np.linspace(first, last, points).round(digits) + 0.0
    if table.get("integer"):
        return list(dict.fromkeys(round(x) for x in values))
    return [float(f"{x:.12g}") for x in values]


def grid_values(name: str, given: Any) -> list[Any]:
    """One parameter's values, checked."""
    values = []
    for item in listed(given):
        values += _spaced(name, item) if isinstance(item, Mapping) else [item]
    if name == "dims" and values:
        values = [values] if type(values[0]) is int else values
        values = [
            format_dims(block_sizes(parse_dims(x) if isinstance(x, str) else x)) for x in values
        ]
    values = [x.item() if isinstance(x, np.generic) else x for x in values]
    for x in values:
        if name == "method" and callable(x):
            raise ValueError('name your method: pass methods={"mine": f}, and list "mine" here')
        if not (PLAIN.fullmatch(x) if isinstance(x, str) else _is_number(x)):
            raise ValueError(f"{name} must hold finite numbers or plain words, not {x!r}")
    if not values or len(set(values)) < len(values):
        raise ValueError(f"{name} must list at least one value and none twice, not {values}")
    return values
