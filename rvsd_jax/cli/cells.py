"""What the cells of a text table hold: numbers, marks for missing values, or text."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

_SPACER = r"(?<=\d)[\s'’](?=\d{3})"  # Between thousands.
_REAL = rf"(\d+(({_SPACER}|[.,])\d{{3}})*(\.\d*|,\d+)?|[.,]\d+)(e[+-]?\d+)?"
# Wider than what can be read, so that a column of prices is refused rather than taken for text.
is_number = re.compile(
    rf"\(?[+-]?([$€£¥] ?)?-?{_REAL}(j|[+-]{_REAL}[ij]|\s?[%$€£¥])?\)?", re.IGNORECASE
).fullmatch
is_missing = re.compile(
    r"\W*|#[\w/]+[!?]?|n\W?[ad]\W?|<na>|null|none|missing|unknown|err(or)?|fail(ed)?"
    r"|[<>≤≥] ?(lo[dq]|[\d.,]+)|[+-]?(nan|inf(inity)?)",
    re.IGNORECASE,
).fullmatch
_THOUSANDS = {
    x: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{x}]\d{{3}})+((?![{x}])[.,]\d+)?") for x in ".,"
}


def decimal_mark(columns: Sequence[Sequence[str]], separator: str) -> str:
    """The point or the comma: whichever some number uses where it cannot mark thousands."""
    if separator != ";" and not any("," in "".join(column) for column in columns):
        return "."
    cells = [cell for column in columns for cell in column]
    proofs = {
        mark: proof
        for mark, grouped in _THOUSANDS.items()
        for proof in [next((x for x in cells if mark in x and not grouped.fullmatch(x)), "")]
        if is_number(proof)
    }
    if len(proofs) == 2:
        raise ValueError(f"{proofs['.']!r} and {proofs[',']!r} mark decimals differently; use one")
    if proofs:
        return next(iter(proofs))
    for column in columns:
        # A column that gives every number three decimals is not grouping thousands.
        marked = [x for x in column if any(g.fullmatch(x) for g in _THOUSANDS.values())]
        if marked and ("," in "".join(marked) or len(marked) < len(column)):
            raise ValueError(f"{marked[0]!r} may have decimals or thousands; save plain numbers")
    return "."


def _value(cell: str, decimal: str) -> complex:
    plain = re.sub(_SPACER, "", cell.replace("," if decimal == "." else ".", ""))
    # Python would read an accountant's negative, (4), as positive.
    if is_number(cell) and ("(" not in cell or "j" in cell):
        with suppress(ValueError):
            return complex(plain.replace(",", ".").replace("i", "j"))
    return np.nan


def values(cells: Sequence[str], decimal: str) -> np.ndarray:
    """A column's numbers, with NaN for every cell that is not one."""
    text = " ".join(cells)
    if "_" not in text:  # Python reads 1_1 as 11.
        plain = cells if decimal == "." else text.replace(".", "").replace(",", ".").split(" ")
        with suppress(ValueError):
            return np.array(plain, float).reshape(len(cells))
    found = np.array([_value(cell, decimal) for cell in cells])
    return found if found.imag.any() else found.real
