"""Telling a text table's header from its data."""

import re
from collections.abc import Sequence

import numpy as np

from rvsd_jax.cli.cells import is_missing, is_number, values
from rvsd_jax.cli.tables import counts_rows

Row = list[str]
_LABEL = re.compile(r"id|index|name|sample|label|class|country|date|time", re.IGNORECASE)


def _numbers(cells: Sequence[str]) -> np.ndarray:
    return values([cell.replace(",", ".") for cell in cells], ".").real


def _names_column(cell: str, column: Sequence[str]) -> int:
    """The signs that a cell names the column below it: "sample" over s1, s2, or "" over 0, 1."""
    if is_number(cell) or (cell and is_missing(cell)) or not all(column):
        return 0
    if counts_rows(_numbers(column)) or not (cell or any(map(is_number, column))):
        return 2
    own, *forms = (re.sub(r"[-\d.,]+", "0", x) for x in (cell, *column))
    return int(own not in forms and (set(forms) == {forms[0]} or bool(_LABEL.fullmatch(cell))))


def _signs_of_header(row: Row, below: list[Row], numeric: list[int]) -> int:
    """Count the signs that a row's numbers are names, such as years, wavelengths or 0, 1, 2."""
    columns = list(zip(*(other for other in below if len(other) >= len(row)), strict=False))
    places = [j for j in numeric if j < min(len(row), len(columns)) and is_number(row[j])]
    if not places or len({row[j] for j in places}) < len(places):
        return 0
    top, rest = _numbers([row[j] for j in places]), np.array([_numbers(columns[j]) for j in places])
    steps, low, high = np.diff(top), rest.min(axis=1), rest.max(axis=1)
    ordered = len(top) > 1 and (all(steps > 0) or all(steps < 0))
    # The only whole number in its column, or far from all the others.
    whole = [
        row[j].isdigit() and 5 * sum(map(str.isdigit, columns[j])) < len(below) for j in places
    ]
    far = np.maximum(low - top, top - high) > 3 * (high - low)
    unlike = len(below) > 2 and all(far | np.array(whole))
    # Examples typed by hand often start 1, 2, 3.
    even = len(top) > 2 and np.allclose(steps, steps[0]) and (unlike or not 0 < top[0] < 10)
    even = even and not np.allclose(np.diff(rest[:, 0], 2), 0)
    return (
        int(ordered) + int(even) + int(unlike) + max(map(_names_column, row, columns, strict=False))
    )


def aligned(row: Row, rows: list[Row], width: int) -> Row:
    """A header with a name for each column. R writes none above its row names."""
    body = [other for other in rows if len(other) >= width]
    labels = [other[0] for other in body]
    if len(row) == width - 1 and any(other[width - 1] for other in body):
        whole = width > 2 and all(map(str.isdigit, labels))
        distinct = len(set(labels)) == len(labels)
        if counts_rows(_numbers(labels)) or (
            distinct and (whole or not any(map(is_number, labels)))
        ):
            return ["", *row]
    return row + [""] * (width - len(row))


def find_header(
    rows: list[Row], lines: list[int], numeric: list[int], width: int, square: bool
) -> tuple[int | None, int]:
    """The places of the header, if there is one, and of the first row of data.

    ``numeric`` lists the columns of numbers. Any row below the header with a number in one of
    them, or with only missing values there, is data. With ``square``, a first row of numbers is
    data if that makes the matrix square.
    """

    def cells(row: Row) -> Row:
        return [row[j] if j < len(row) else "" for j in numeric]

    def is_data(row: Row) -> bool:
        return any(map(is_number, cells(row))) or all(map(is_missing, cells(row)))

    def is_names(row: Row) -> bool:
        row = aligned(row, rows[full : full + 200], width)
        filled = all(row[j] for j in numeric if j) and (row[0] or width > 1)
        return bool(filled) and not is_data(row) and not any(row[width:])

    full = next((k for k, row in enumerate(rows) if all(map(is_number, cells(row)))), len(rows) - 1)
    if named := [k for k in range(full) if is_names(rows[k])]:
        # Titles are narrower or set off by an empty line, and units come after names.
        header = max(named, key=lambda k: (sum(map(bool, rows[k])), lines[k] - k))
        return header, next((k for k in range(header + 1, full) if is_data(rows[k])), full)

    def is_title(row: Row) -> bool:
        narrow = not is_number(row[0]) and len(row) != width
        return narrow or not (is_data(row) and any(cells(row)))

    start = next((k for k in range(full) if not is_title(rows[k])), full)
    if square and len(rows) - start == len(numeric):
        return None, start
    signs = _signs_of_header(rows[start], rows[start + 1 : start + 13], numeric)
    if signs == 2:
        raise ValueError(
            f"line {lines[start]} may be a header or data: {rows[start][:6]}; "
            f"pass --header {lines[start]} or --header 0"
        )
    return (start, start + 1) if signs > 2 else (None, start)
