"""Reading and writing a sweep's tables. Every file appears whole or not at all."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rvsd_jax.files import atomic_write

if TYPE_CHECKING:
    import pyarrow as pa

TRIALS, SUMMARY, SUMMARY_TEXT = "trials.parquet", "summary.parquet", "summary.csv"


@contextmanager
def opened(path: Path) -> Generator[Any]:
    """A Parquet file. Its footer is written last, so one that is cut off does not open."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except FileNotFoundError, PermissionError, MemoryError:
        raise
    except pa.ArrowException, OSError:
        raise ValueError(
            f"{path} is cut off or damaged; delete it, and run the sweep again to redo it"
        ) from None


def read_table(path: Path) -> pa.Table:
    """A whole Parquet file."""
    with opened(path) as file:
        return file.read()


def row_count(path: Path) -> int | None:
    """None for a file that is missing or cut off."""
    with suppress(FileNotFoundError, ValueError), opened(path) as file:
        return file.metadata.num_rows
    return None


def require_whole(path: Path, rows: int) -> None:
    """Refuse a table that rows were taken from or added to."""
    with opened(path) as file:
        found = file.metadata.num_rows
    if found != rows:
        raise ValueError(
            f"{path} has {found:,} of the sweep's {rows:,} rows; move it away, and run the sweep "
            "again to redo it"
        )


def write_table(path: Path, table: pa.Table) -> None:
    """Write a .parquet or .csv file."""
    import pyarrow.csv
    import pyarrow.parquet as pq

    with atomic_write(path, replace=True) as file:
        if path.suffix == ".csv":
            pyarrow.csv.write_csv(table, file)
        else:
            pq.write_table(table, file, write_page_checksum=True)


def as_table(
    columns: Mapping[str, Any], schema: pa.Schema, defaults: Mapping[str, Any]
) -> pa.Table:
    """A table with this schema. A column that is not given takes its default, or is null."""
    import pyarrow as pa

    size = len(columns["trial"])
    full = [
        columns[x.name]
        if x.name in columns
        else pa.repeat(pa.scalar(defaults.get(x.name), x.type), size)
        for x in schema
    ]
    return pa.table(full, schema.names).cast(schema)
