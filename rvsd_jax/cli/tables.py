"""Tables with named columns: which of the columns are data. Also Parquet files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rvsd_jax.cli.arrays import readable, require_room
from rvsd_jax.text import require_known

# What pandas, R and people call a column of row numbers.
_UNNAMED = re.compile(r"Unnamed: 0(\.\d+)?|\.\.\.1|__index_level_\d+__")
_ROW_NUMBER = re.compile(r"(?i:#|(.*[ _.])?id|idx|index|level_0|row(id|names?)?)|[Nn][or]\.?")
_R_ROW_NAMES = re.compile(r"X(\.\d+)?")  # What read.csv calls an unnamed column.


class Table(NamedTuple):
    """The numbers, their columns' names and places in the file, and what was left out."""

    values: Any
    names: list[str]
    places: Sequence[int] = ()
    notes: tuple[str, ...] = ()


def kept_columns(
    header: Sequence[str] | None, count: int, drop: Sequence[str]
) -> tuple[list[str], list[int]]:
    """A name for every column, and the places of those not in ``drop``, in any letter case."""
    names = [header[j] if header and header[j] else f"column {j + 1}" for j in range(count)]
    known, dropped = ([name.casefold() for name in x] for x in (names, drop))
    require_known("column", dropped, known)
    return names, [j for j, name in enumerate(known) if name not in dropped]


def counts_rows(x: np.ndarray) -> bool:
    return len(x) > 0 and x[0] in (0, 1) and bool((np.diff(x) == 1).all())


def _is_index(x: np.ndarray, place: int, header: Sequence[str]) -> bool:
    name = header[place]
    if (place == 0 and not name) or _UNNAMED.fullmatch(name):
        return True
    whole = len(np.unique(x[x == x.round()])) == len(x)
    if not (name and all(map(_R_ROW_NAMES.fullmatch, filter(None, header[: place + 1])))):
        return whole and bool(_ROW_NUMBER.fullmatch(name))
    if not whole or x.real.min(initial=1) < 1:
        return False
    # R's rows count from 1 until some are removed, and a coordinate X comes with a Y.
    if counts_rows(x) == ("Y" in header):
        raise ValueError(f"{name!r} may be data or R's row numbers; rename it, or --drop it")
    return counts_rows(x)


def without_index(
    columns: Mapping[int, np.ndarray],
    header: Sequence[str] | None,
    names: list[str],
    left_out: list[int],
) -> Table:
    """The table of these numeric columns, less any that the header shows to number the rows."""
    places = [j for j in columns if not (header and _is_index(columns[j], j, header))]
    if not places:
        raise ValueError("no column of numbers is left")
    others = [names[j] for j in sorted({*left_out, *columns} - {*places})]
    notes = [f"left out {others}"] if others else []
    if len(columns[places[0]]) > 3 and counts_rows(columns[places[0]]):
        notes.append(f"kept {names[places[0]]!r}, which counts the rows; --drop it if an index")
    values = np.column_stack([columns[j] for j in places])
    return Table(values, [names[j] for j in places], places, tuple(notes))


def read_parquet(path: Path, drop: Sequence[str] = ()) -> Table:
    """The numeric columns, but for an index that pandas saved. A null becomes NaN."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with readable(path):
        file = pq.ParquetFile(path)
        schema = file.schema_arrow
        index = (schema.pandas_metadata or {}).get("index_columns", [])
    require_room(file.metadata.num_rows * len(schema), str(path))
    names, kept = kept_columns(schema.names, len(schema), drop)
    kinds, types = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal), schema.types
    numeric = [j for j in kept if any(kind(types[j]) for kind in kinds) and names[j] not in index]
    with readable(path):
        table = file.read()
        columns = {j: table[j].cast(pa.float64(), safe=False).to_numpy() for j in numeric}
    return without_index(columns, schema.names, names, kept)
