"""Reading a table of numbers from delimited text, as people really save it."""

import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rvsd_jax.linalg.limits import require_memory

SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_MISSING = ("", "na", "n/a", "nan", "null")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)
_BYTES_PER_CHARACTER = 30  # Python's strings and lists, while a file is parsed.


class Table(NamedTuple):
    """The numbers, their column names if there is a header, and any columns left out."""

    values: np.ndarray
    names: list[str] | None = None
    skipped: tuple[str, ...] = ()


def _is_number(cell: str) -> bool:
    if "(" in cell and "j" not in cell:  # An accountant's negative, which Python reads as positive.
        return False
    try:
        complex(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell and any(map(str.isdigit, cell)) or cell.lower().lstrip("+-") == "inf"


def _split(lines: list[str], path: Path) -> tuple[list[list[str]], str]:
    """The cells of each row that has any, and the separator: the first that the last line uses."""
    last = next(csv.reader([lines[-1]], delimiter="\0", quoting=csv.QUOTE_NONE))[0]
    separator = next((x for x in "\t;|," if len(next(csv.reader([last], delimiter=x))) > 1), " ")
    try:
        reader = csv.reader(
            io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True
        )
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise ValueError(f"cannot read {path} as a table: {error}") from None
    return [row for row in rows if any(row)], separator


def _body(
    rows: list[list[str]], separator: str, path: Path
) -> tuple[list[str] | None, list[list[str]]]:
    """The header and the data. Rows above them with no number, or with one cell, are titles."""
    width = max(len(row) for row in rows[len(rows) // 2 :])

    def is_data(row: list[str]) -> bool:
        pairs = zip(row, rows[-1], strict=False)
        agrees = all(_is_number(a) or a.lower() in _MISSING or not _is_number(b) for a, b in pairs)
        return agrees and any(map(_is_number, row))

    start = next((k for k, row in enumerate(rows) if is_data(row)), None)
    if start is None:
        raise ValueError(f"{path} has no rows of numbers")
    for number, row in enumerate(rows[:start], 1):
        if 2 * sum(map(_is_number, row)) >= width > 1 and not (number == start and not row[0]):
            raise ValueError(f"row {number} of {path} is neither a header nor numbers: {row[:6]}")
    # pandas writes an empty corner above its row numbers, even when the names are numbers.
    if start == 0 and len(rows) > 1 and not rows[0][0] and all(row[0] for row in rows[1:]):
        start = 1
    if any(map(_SUMMARY.fullmatch, rows[-1])):
        raise ValueError(
            f"the last row of {path} is a summary, not data; remove it: {rows[-1][:6]}"
        )
    # Names come before units, so take the first row that is as full as the data.
    filled = [sum(map(bool, row)) for row in rows[:start]]
    fitting = (
        row for row, n in zip(rows, filled, strict=False) if n == width > 1 and separator != " "
    )
    header = next(fitting, rows[start - 1]) if start else []
    named = sum(map(bool, header)) > (width > 1) and len(header) <= width
    for number, row in enumerate(rows[start:], start + 1):
        if len(row) != width:
            raise ValueError(
                f"row {number} of {path} has {len(row)} cells, and others have {width}"
            )
    return [""] * (width - len(header)) + header if named else None, rows[start:]


def _numbers(cells: tuple[str, ...], decimal_comma: bool, where: str) -> np.ndarray | None:
    """One column's values; None if it holds only text."""
    try:
        return np.array(cells, float)
    except ValueError:
        numeric = [_is_number(cell) for cell in cells]
    if not any(numeric):
        return None
    for cell, good in zip(cells, numeric, strict=True):
        if not good and cell.lower() not in _MISSING:
            raise ValueError(f"{where} mixes numbers with the text {cell[:40]!r}")
    commas = [cell.partition(",")[2] for cell in cells if "," in cell]
    if commas and (all(len(x) == 3 for x in commas) or not decimal_comma or "." in "".join(cells)):
        raise ValueError(f"{where} has commas that may mark decimals or thousands; use points")
    pairs = zip(cells, numeric, strict=True)
    values = np.array([complex(x.replace(",", ".")) if good else math.nan for x, good in pairs])
    return values if values.imag.any() else values.real


def read_table(path: Path) -> Table:
    """Read UTF-8 text with tabs, semicolons, bars, commas or spaces between the cells.

    Titles, comments, empty rows and columns, columns of text, and an unnamed first column beside
    named ones (a saved index) are left out. Missing cells are NaN.
    """
    require_memory(_BYTES_PER_CHARACTER * path.stat().st_size, np.uint8, f"reading {path}")
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8")
    lines = [x.strip(" ") for x in text.split("\n") if x.strip(' \t;|,"') and x.lstrip()[0] != "#"]
    if not lines:
        raise ValueError(f"{path} is empty")
    rows, separator = _split(lines, path)
    header, body = _body(rows, separator, path)
    kept, names, skipped = [], [], []
    for k, cells in enumerate(zip(*body, strict=True)):
        name = header[k] if header and header[k] else f"column {k + 1}"
        index = header is not None and k == 0 and not header[0]
        values = None if index else _numbers(cells, separator != ",", f"{name!r} in {path}")
        if values is not None:
            kept.append(values)
            names.append(name)
        elif any(cells):
            skipped.append(name)
    if not kept:
        raise ValueError(f"{path} has no column of numbers")
    return Table(np.column_stack(kept), names if header else None, tuple(skipped))
