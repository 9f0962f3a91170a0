"""The rows in a sweep's folder: its table, and the parts that have not yet joined the table.

A part is deleted only once the table holds all its rows, and the table is replaced only by one
that holds all of its own. So a kill at any moment loses no stored row.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rvsd_jax.files import atomic_write
from rvsd_jax.sweep.layout import Layout
from rvsd_jax.sweep.tables import TRIALS, as_table, opened, row_count, write_table

PARTS = "parts"
_WINDOW = 2**17  # The rows that are sorted in memory at a time.


class _Piece(NamedTuple):
    """A row group of a file, the span of its places, and whether the grid holds all its rows."""

    path: Path
    group: int
    first: int
    last: int
    inside: bool


class Store:
    """A folder's rows, seen from one grid. ``defaults`` fill parameters that older rows lack."""

    def __init__(
        self, folder: Path, layout: Layout, schema: pa.Schema, defaults: Mapping[str, Any]
    ) -> None:
        self.folder, self.layout, self.schema, self.defaults = folder, layout, schema, defaults

    def table(self, columns: Mapping[str, Any]) -> pa.Table:
        """These rows, with every column of the sweep."""
        return as_table(columns, self.schema, self.defaults)

    def _read(self, file: Any, group: int, names: list[str]) -> pa.Table:
        found = [name for name in names if name in file.schema_arrow.names]
        rows = file.read_row_group(group, found, use_threads=False)
        schema = pa.schema([self.schema.field(name) for name in names])
        return as_table({name: rows[name] for name in found}, schema, self.defaults)

    def scan(self) -> tuple[np.ndarray, list[_Piece]]:
        """The mask of the rows that are stored, and where. Files that are cut off do not count."""
        stored, pieces = np.zeros(self.layout.size, bool), []
        for path in [self.folder / TRIALS, *sorted((self.folder / PARTS).glob("*.parquet"))]:
            if row_count(path) is None:
                continue
            with opened(path) as file:
                for group in range(file.num_row_groups):
                    places = self.layout.places(self._read(file, group, self.layout.axes))
                    inside = places[places >= 0]
                    stored[inside] = True
                    span = inside.min(initial=self.layout.size), inside.max(initial=-1)
                    pieces.append(_Piece(path, group, *span, len(inside) == len(places)))
        return stored, pieces

    def in_order(self, pieces: list[_Piece], wanted: np.ndarray) -> Iterator[pa.Table]:
        """The rows of this mask, each once and in order, without holding the others."""
        for start in range(0, len(wanted), _WINDOW):
            stop, found = start + _WINDOW, []
            for piece in pieces if wanted[start:stop].any() else ():
                if piece.first < stop and piece.last >= start:
                    with opened(piece.path) as file:
                        rows = self._read(file, piece.group, self.schema.names)
                    places = self.layout.places(rows)
                    found.append(rows.filter((start <= places) & (places < stop) & wanted[places]))
            if found:
                rows = pa.concat_tables(found)
                yield rows.take(np.unique(self.layout.places(rows), return_index=True)[1])

    def write_part(self, rows: pa.Table) -> None:
        """Store new rows."""
        (self.folder / PARTS).mkdir(exist_ok=True)
        write_table(self.folder / PARTS / f"{secrets.token_hex(8)}.parquet", rows)

    def merge(self, before_replacing: Callable[[], None]) -> None:
        """Write every row of the grid to the table, and then delete the parts that it holds."""
        stored, pieces = self.scan()
        if not stored.all():
            raise ValueError(f"rows were lost from {self.folder / PARTS}; run the sweep again")
        with atomic_write(self.folder / TRIALS, replace=True) as file:
            with pq.ParquetWriter(file, self.schema, write_page_checksum=True) as writer:
                for rows in self.in_order(pieces, stored):
                    writer.write_table(rows)
            before_replacing()
        kept = {piece.path for piece in pieces if not piece.inside}
        for path in set((self.folder / PARTS).glob("*.parquet")) - kept:
            path.unlink()
        with suppress(OSError):
            (self.folder / PARTS).rmdir()
