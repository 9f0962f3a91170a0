"""Reporting the nested answers of a search for blocks."""

from collections import Counter
from typing import Any

import numpy as np


def summary(result: Any) -> dict[str, Any]:
    """The search's fields of a result, as plain values; none if the blocks were given."""
    if result.levels is None:
        return {}
    levels = [{"noise": x.noise, "sizes": x.sizes.tolist()} for x in result.levels]
    return {"levels": levels, "next_residual": float(result.next_residual)}


def _listed(sizes: list[Any]) -> str:
    names = Counter(str(x) if np.ndim(x) == 0 else f"{x[0]}x{x[1]}" for x in sizes)
    return ", ".join(name + (f" ({n} times)" if n > 1 else "") for name, n in names.items())


def show(summary: dict[str, Any]) -> None:
    """Print the levels if there are several, or what speaks for a single block."""
    levels = summary.get("levels", [])
    if len(levels) > 1:
        print("The data support nested answers; --tol picks one:")
        for level in levels:
            print(f"  --tol {level['noise']:.1e}  sizes {_listed(level['sizes'])}")
    elif levels and np.isnan(levels[0]["noise"]) and np.isfinite(summary["next_residual"]):
        print(
            f"The best split tried left {summary['next_residual']:.2g} off its blocks, which "
            "chance or a real coupling explains. One block shows no noise level."
        )
