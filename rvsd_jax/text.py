"""Block sizes as text, and hints for misspelt names. It imports nothing heavy."""

import difflib
from collections.abc import Iterable


def parse_dims(text: str) -> tuple[tuple[int, int], ...]:
    """Read "3,4" or, as dim U x dim V, "2x3,4x4"."""
    try:
        blocks = [
            [int(n) for n in part.split("x", 1)] for part in text.lower().strip("() ").split(",")
        ]
    except ValueError:
        raise ValueError(f"expected sizes like 3,4 or 2x3,4x4, not {text!r}") from None
    return tuple((block[0], block[-1]) for block in blocks)


def format_dims(sizes: Iterable[tuple[int, int]]) -> str:
    """The text that ``parse_dims`` reads."""
    return ",".join(str(u) if u == v else f"{u}x{v}" for u, v in sizes)


def require_known(what: str, names: Iterable[object], known: Iterable[str]) -> None:
    """Raise ValueError for the first name that is not known, with the nearest that is."""
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise ValueError(f"unknown {what} {name!r}; {hint}")
