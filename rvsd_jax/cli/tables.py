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


def without_index(
    columns: Mapping[int, np.ndarray],
    header: Sequence[str] | None,
    names: list[str],
    left_out: list[int],
) -> Table:
    """The table of these numeric columns, less any that the header shows to number the rows."""

    def is_index(j: int, name: str) -> bool:
        if (j == 0 and not name) or _UNNAMED.fullmatch(name):
            return True
        x = columns[j]
        return bool(_ROW_NUMBER.fullmatch(name)) and len(np.unique(x[x == x.round()])) == len(x)

    places = [j for j in columns if not (header and is_index(j, header[j]))]
    if not places:
        raise ValueError("no column of numbers is left")
    others = [names[j] for j in sorted({*left_out, *columns} - {*places})]
    notes = [f"left out {others}"] if others else []
    first = columns[places[0]]
    if len(first) > 3 and first[0] in (0, 1) and (np.diff(first) == 1).all():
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
