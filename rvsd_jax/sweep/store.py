"""A sweep's folder. Every file appears whole or not at all, so a killed run can resume."""

import io
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rvsd_jax import __version__
from rvsd_jax.files import atomic_write
from rvsd_jax.sweep.config import FORMAT

if TYPE_CHECKING:
    import pyarrow as pa

MANIFEST, TRIALS, PARTS, LOCK = "manifest.json", "trials.parquet", "parts", ".lock"
SUMMARY, SUMMARY_TEXT = "summary.parquet", "summary.csv"


class Piece(NamedTuple):
    """A file that holds the rows from ``start`` up to ``stop``."""

    start: int
    stop: int
    path: Path


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A Parquet file. Its footer is written last, so one that is cut off does not open."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except (pa.ArrowException, OSError):
        raise ValueError(
            f"{path} is cut off or damaged; delete it, and run the sweep again to redo it"
        ) from None


def _read(path: Path) -> "pa.Table":
    with _opened(path) as file:
        return file.read()


def _row_count(path: Path) -> int | None:
    """None for a file that is missing or cut off."""
    with suppress(FileNotFoundError, ValueError), _opened(path) as file:
        return file.metadata.num_rows
    return None


def _require_whole(path: Path, rows: int) -> None:
    with _opened(path) as file:
        found = file.metadata.num_rows
    if found != rows:
        raise ValueError(
            f"{path} has {found:,} of the sweep's {rows:,} rows; move it away, and run the sweep "
            "again to redo it"
        )


class Sweep(NamedTuple):
    """A finished sweep. Its tables are read on demand, as ``pyarrow.Table``."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def trials(self) -> "pa.Table":
        """A row for each trial."""
        return _read(self.folder / TRIALS)

    @property
    def summary(self) -> "pa.Table":
        """A row for each point of the grid and each measured column."""
        return _read(self.folder / SUMMARY)


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"{folder} has no readable {MANIFEST}, so it holds no sweep") from None
    if version != FORMAT:
        raise ValueError(f"{folder} has format {version!r}, and this release reads format {FORMAT}")
    return manifest


def load_sweep(folder: str | PathLike[str]) -> Sweep:
    """Open the folder of a finished sweep.

    Args:
        folder: The ``out`` of :func:`run_sweep` or of ``rvsd sweep``.

    Returns:
        A :class:`Sweep`, whose tables are read when asked for.

    >>> load_sweep("results/noise").summary.to_pandas()  # doctest: +SKIP
    """
    sweep = Sweep(Path(folder), _read_manifest(Path(folder)))
    if not (sweep.folder / SUMMARY).exists():
        raise ValueError(f"the sweep in {folder} has not finished; run it again to resume")
    with _opened(sweep.folder / SUMMARY):
        if (sweep.folder / TRIALS).exists():  # Figures need only the summary.
            _require_whole(sweep.folder / TRIALS, sweep.manifest["rows"])
    return sweep


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the rows. Figures do not."""
    config = manifest["config"]
    settings = {name: config[name] for name in ("model", "trials", "seed", "metrics")}
    return settings | manifest["parameters"] | {"own functions": bool(manifest["functions"])}


def refusal(folder: Path, changed: str) -> ValueError:
    """The error for a folder that holds another sweep."""
    return ValueError(
        f"{folder} holds a sweep with different {changed}; choose another folder, or undo the "
        "change to resume"
    )


def _is_proven(folder: Path, stored: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether the fingerprints show that the user's functions are as they were."""
    if stored["functions"] == new["functions"]:
        return new["functions"].get("complete", True)
    # The same functions may trace differently under other versions or on other devices.
    if all(stored.get(name) == new[name] for name in ("versions", "device", "device_count")):
        raise refusal(folder, "own functions")
    return False


@contextmanager
def claim(folder: Path, description: Mapping[str, Any]) -> Iterator[bool]:
    """Hold a new folder or one with the same sweep; refuse any other, and change nothing in it.

    Yields False if only running trials again can show that the user's functions are the same.
    """
    import filelock

    manifest = json.loads(json.dumps(description))
    # A run killed before its manifest leaves only hidden files.
    if folder.exists() and any(not x.name.startswith(".") for x in folder.iterdir()):
        _read_manifest(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another sweep is running in {folder}") from None
    with lock:
        versions = {x: metadata.version(x) for x in ("jax", "jaxlib", "numpy", "pyarrow")}
        versions["rvsd-jax"] = __version__
        manifest, proven = {"format": FORMAT, "versions": versions, **manifest}, True
        if (folder / MANIFEST).exists():
            stored = _read_manifest(folder)
            old, new = _identity(stored), _identity(manifest)
            if changed := [name for name in old | new if old.get(name) != new.get(name)]:
                raise refusal(folder, ", ".join(changed))
            proven = _is_proven(folder, stored, manifest)
        else:
            with atomic_write(folder / MANIFEST, replace=False) as file:
                file.write(json.dumps(manifest, indent=1).encode())
        for leftover in (*folder.glob(".*.partial"), *folder.glob(f"{PARTS}/.*.partial")):
            leftover.unlink()
        yield proven


def stored_pieces(folder: Path, total: int) -> list[Piece]:
    """The whole table, or else the parts in order. Files that are cut off do not count."""
    if _row_count(folder / TRIALS) is not None:
        _require_whole(folder / TRIALS, total)
        return [Piece(0, total, folder / TRIALS)]
    pieces, end = [], 0
    for path in sorted((folder / PARTS).glob("*.parquet")):
        if named := re.fullmatch(r"(\d+)-(\d+)", path.stem):
            start, stop = map(int, named.groups())
            if end <= start < stop <= total and _row_count(path) == stop - start:
                pieces.append(Piece(start, end := stop, path))
    return pieces


def take(piece: Piece, places: np.ndarray) -> "pa.Table":
    """Some of a piece's rows, by their numbers in the sweep, without holding the others."""
    import pyarrow.dataset

    with _opened(piece.path):
        return pyarrow.dataset.dataset(piece.path).take(places - piece.start)


def write_table(path: Path, table: "pa.Table") -> None:
    """Write a .parquet or .csv file."""
    import pyarrow.csv
    import pyarrow.parquet as pq

    with atomic_write(path, replace=True) as file:
        if path.suffix == ".csv":
            pyarrow.csv.write_csv(table, file)
        else:
            pq.write_table(table, file, write_page_checksum=True)


def has_summary(folder: Path) -> bool:
    """Whether both of the summary's files are there, and neither is cut off."""
    import pyarrow.csv

    if _row_count(folder / SUMMARY) is None or not (folder / SUMMARY_TEXT).exists():
        return False
    whole, text = io.BytesIO(), (folder / SUMMARY_TEXT).read_bytes()
    pyarrow.csv.write_csv(_read(folder / SUMMARY), whole)
    # A file that its owner has edited is left as it is.
    return text == whole.getvalue() or not whole.getvalue().startswith(text)


def write_part(folder: Path, start: int, table: "pa.Table") -> None:
    """Store the rows from ``start``."""
    (folder / PARTS).mkdir(exist_ok=True)
    write_table(folder / PARTS / f"{start:010}-{start + len(table):010}.parquet", table)


def merge_parts(folder: Path, schema: "pa.Schema", total: int) -> None:
    """Join the parts into one table, one at a time, and only then delete them."""
    import pyarrow.parquet as pq

    if _row_count(folder / TRIALS) is None:
        pieces = stored_pieces(folder, total)
        if sum(piece.stop - piece.start for piece in pieces) < total:
            raise ValueError(f"rows were lost from {folder / PARTS}; run the sweep again")
        (folder / SUMMARY).unlink(missing_ok=True)  # It describes the table being replaced.
        with (
            atomic_write(folder / TRIALS, replace=True) as file,
            pq.ParquetWriter(file, schema, write_page_checksum=True) as writer,
        ):
            for piece in pieces:
                with _opened(piece.path) as part:
                    rows = part.read(use_threads=False)
                writer.write_table(rows.cast(schema))
    shutil.rmtree(folder / PARTS, ignore_errors=True)
