"""Reading a table of numbers from delimited text, as people really save it."""

import csv
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice, product, zip_longest
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from rvsd_jax.cli.cells import decimal_mark, is_number, values
from rvsd_jax.cli.header import Row, aligned, find_header
from rvsd_jax.cli.tables import Table, kept_columns, without_index
from rvsd_jax.linalg.limits import require_memory

SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_SEPARATORS = "\t;|, "
_SUMMARY = re.compile(r"(grand |sub)?(?P<sum>totals?|sum):?|(mean|average):?", re.IGNORECASE)
_BYTES_PER_CHARACTER = 30  # Python's strings and lists, while a file is parsed.
_SAMPLE = 21  # Rows that show the separator and the columns; the last, as titles come first.


def _holds_separator(word: str) -> bool:
    """Whether a mark seems to end a cell in this word: at the word's end, or beside a number."""
    parts = re.split(r"[\t;|,]", word)
    return len(parts) > 1 and not is_number(word) and (not parts[-1] or any(map(is_number, parts)))


def _separator(lines: list[str]) -> str:
    """The one that yields the most numbers.

    Text has spaces too, so the space comes last if it leaves another separator in most rows.
    """
    sample = list(islice((x[:10_000] for x in reversed(lines) if re.search(r"\d", x)), _SAMPLE))

    def score(separator: str) -> float:
        rows = [next(csv.reader([x], delimiter=separator, skipinitialspace=True)) for x in sample]
        count = sum(bool(is_number(cell.strip())) for row in rows for cell in row)
        if separator != " ":
            return count
        stray = sum(any(map(_holds_separator, row)) for row in rows)
        # Rows that are alike with such a mark and without it show that the mark is text.
        in_labels = stray < len(rows) and len(set(map(len, rows))) == 1
        return min(count, 0.5) if 2 * stray >= len(rows) and not in_labels else count

    return max(_SEPARATORS, key=score)


def _parse(path: Path) -> tuple[dict[int, Row], str]:
    """The rows that are not empty, by the line on which they start, and the separator."""
    with path.open(encoding="utf-8-sig") as file:
        lines = [line.replace("\N{MINUS SIGN}", "-") for line in file]
    if any("\0" in line for line in lines):
        raise UnicodeError
    csv.field_size_limit(2**31 - 1)
    separator, rows, line = _separator(lines), {}, 1
    # Unless it is strict, the reader lets a quote that is never closed swallow the rows below.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(row := list(map(str.strip, cells))):
                rows[line] = row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray quote ({error})") from None
    if not rows:
        raise ValueError("it is empty")
    return rows, separator


def _shape(rows: list[Row]) -> tuple[int, list[int]]:
    """The usual number of cells in a row, and the columns that mostly hold numbers."""
    numbered = (row for row in reversed(rows) if any(map(is_number, row)))
    sample = list(islice(numbered, _SAMPLE))
    if not sample:
        raise ValueError("it has no rows of numbers")
    sample = [row for row in sample if not row[0].startswith("#")] or sample
    width = mode(map(len, sample))
    columns = zip(*(row for row in sample if len(row) == width), strict=True)
    counts = np.array([sum(map(bool, map(is_number, column))) for column in columns])
    return width, np.flatnonzero(2 * counts >= counts.max()).tolist()


def _is_comment(row: Row, width: int, numeric: list[int], separator: str) -> bool:
    """A row that starts with # and cannot be data, unlike #N/A,5,6 or #00ff00,5,6."""
    if not row[0].startswith("#"):
        return False
    fits = numeric[-1] < len(row) <= width
    if separator == " ":
        return row[0] == "#" or not fits
    if row[0].startswith("# "):
        return 0 in numeric or not fits
    return not fits and not any(map(is_number, row))


def _refuse_summary(labels: list[Sequence[str]], table: np.ndarray, lines: list[int]) -> None:
    """Totals or means among the last rows are not observations. "Average" may also be a grade."""
    for column, k in product(labels, range(max(1, len(lines) - 5), len(lines))):
        if (found := _SUMMARY.fullmatch(column[k])) and column.count(column[k]) == 1:
            near = np.abs(table[k] - table[:k].mean(axis=0)) <= 0.2 * table[:k].std(axis=0)
            if found["sum"] or near.all() or len(set(column)) == len(column):
                raise ValueError(f"line {lines[k]} is a summary ({column[k]}), not data; remove it")


def _table(path: Path, drop: Sequence[str], header_line: int | None, square: bool) -> Table:
    parsed, separator = _parse(path)
    width, numeric = _shape(list(parsed.values()))
    lines = [
        line
        for line, row in parsed.items()
        if line == header_line or not _is_comment(row, width, numeric, separator)
    ]
    rows = [parsed[line] for line in lines]
    if header_line is None and rows:
        header, start = find_header(rows, lines, numeric, width, square)
    elif header_line and header_line not in lines:
        raise ValueError(f"line {header_line} is empty, so it cannot be the header")
    else:
        start = bisect_left(lines, (header_line or 0) + 1)
        header = start - 1 if header_line else None
    body, data_lines = rows[start:], lines[start:]
    if not body:
        raise ValueError("it has no rows of numbers")
    for line, row in zip(data_lines, body, strict=True):
        if len(row) != width and (len(row) <= numeric[-1] or any(row[width:])):
            raise ValueError(f"line {line} has {len(row)} cells, and others have {width}")
    columns = list(islice(zip_longest(*body, fillvalue=""), width))
    above = rows[start - 1] if start else []
    if (separator, width, len(above)) == (",", 2, 1) and "".join(columns[1]).isdigit():
        raise ValueError(f"line {data_lines[0]} may hold two numbers or one with a decimal comma")

    given = None if header is None else aligned(rows[header], body, width)[: len(columns)]
    names, kept = kept_columns(given, len(columns), drop)
    labels = [j for j in kept if not any(map(is_number, columns[j]))]
    chosen = sorted(set(kept) - set(labels))
    decimal = decimal_mark([columns[j] for j in chosen], separator)
    found: dict[int, Any] = {j: values(columns[j], decimal) for j in chosen}
    left_out = [j for j in labels if any(columns[j]) or (given and given[j])]
    table = without_index(found, given, names, left_out)
    for j in table.places:
        for at in np.flatnonzero(~np.isfinite(found[j]))[:1]:
            raise ValueError(
                f"line {data_lines[at]} has {columns[j][at][:40]!r} for {names[j]!r}, which is "
                "not a plain finite number; correct it, --drop the column, or name the --header"
            )
    _refuse_summary([columns[j] for j in labels], table.values, data_lines)
    skipped = sorted(parsed.keys() - {*data_lines, None if header is None else lines[header]})
    notes = [f"skipped titles, units or comments on lines {skipped[:20]}"] * bool(skipped)
    if header is not None and header_line is None and any(map(is_number, rows[header])):
        notes.append(f"took line {lines[header]} as the header; --header 0 makes it data")
    return table._replace(notes=(*notes, *table.notes))


def read_delimited(
    path: Path, drop: Sequence[str] = (), header: int | None = None, square: bool = False
) -> Table:
    """Read UTF-8 text with tabs, semicolons, bars, commas or spaces between the cells.

    ``header`` is the line of the column names, or 0 for none; by default it is found. Every row
    below it but a comment is data, and a cell that spoils a column of numbers is refused.
    """
    require_memory(_BYTES_PER_CHARACTER * path.stat().st_size, np.uint8, f"reading {path}")
    try:
        return _table(path, drop, header, square)
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from None
