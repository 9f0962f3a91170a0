"""A sweep's folder. Every file appears whole or not at all, so a killed run can resume."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rvsd_jax import __version__
from rvsd_jax.files import atomic_write
from rvsd_jax.sweep.config import FORMAT

if TYPE_CHECKING:
    import pyarrow as pa

MANIFEST, TRIALS, SUMMARY, PARTS, LOCK = (
    "manifest.json",
    "trials.parquet",
    "summary.parquet",
    "parts",
    ".lock",
)


class Sweep(NamedTuple):
    """A finished sweep. Its tables are read on demand, as ``pyarrow.Table``."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def trials(self) -> "pa.Table":
        """A row for each trial."""
        import pyarrow.parquet as pq

        return pq.read_table(self.folder / TRIALS)

    @property
    def summary(self) -> "pa.Table":
        """A row for each point of the grid and each measured column."""
        import pyarrow.parquet as pq

        return pq.read_table(self.folder / SUMMARY)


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
    """Open the folder of a finished sweep."""
    sweep = Sweep(Path(folder), _read_manifest(Path(folder)))
    if not (sweep.folder / SUMMARY).exists():
        raise ValueError(f"the sweep in {folder} has not finished; run it again to resume")
    return sweep


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the rows. Figures do not."""
    config = manifest["config"]
    settings = {name: config[name] for name in ("model", "trials", "seed", "metrics")}
    return settings | manifest["parameters"] | {"own functions": manifest["functions"]}


@contextmanager
def claim(folder: Path, description: Mapping[str, Any]) -> Iterator[None]:
    """Hold a new folder or one with the same sweep; refuse any other, and change nothing in it."""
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
        if (folder / MANIFEST).exists():
            stored = _read_manifest(folder)
            old, new = _identity(stored), _identity(manifest)
            if changed := [name for name in old | new if old.get(name) != new.get(name)]:
                raise ValueError(
                    f"{folder} holds a sweep with different {', '.join(changed)}; choose another "
                    "folder, or restore the config to resume"
                )
        else:
            with atomic_write(folder / MANIFEST, replace=False) as file:
                whole = {"format": FORMAT, "versions": versions, **manifest}
                file.write(json.dumps(whole, indent=1).encode())
        for leftover in (*folder.glob(".*.partial"), *folder.glob(f"{PARTS}/.*.partial")):
            leftover.unlink()
        yield


def _parts(folder: Path) -> Iterator[tuple[Path, int]]:
    """The stored parts that follow on from each other, and the row at which each ends."""
    end = 0
    for path in sorted((folder / PARTS).glob("[0-9]*-[0-9]*.parquet")):
        start, stop = map(int, path.stem.split("-"))
        if start == end:
            end = stop
            yield path, end


def rows_done(folder: Path, total: int) -> int:
    """How many rows are stored."""
    return total if (folder / TRIALS).exists() else max((x[1] for x in _parts(folder)), default=0)


def write_table(path: Path, table: "pa.Table") -> None:
    """Write a .parquet or .csv file."""
    import pyarrow.csv
    import pyarrow.parquet as pq

    with atomic_write(path, replace=True) as file:
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pq.write_table)(table, file)


def write_part(folder: Path, start: int, table: "pa.Table") -> None:
    """Store the rows from ``start``."""
    (folder / PARTS).mkdir(exist_ok=True)
    write_table(folder / PARTS / f"{start:010}-{start + len(table):010}.parquet", table)


def merge_parts(folder: Path, schema: "pa.Schema") -> None:
    """Join the parts into one table, one at a time, and only then delete them."""
    import pyarrow.parquet as pq

    if not (folder / TRIALS).exists():
        with (
            atomic_write(folder / TRIALS, replace=True) as file,
            pq.ParquetWriter(file, schema) as writer,
        ):
            for path, _ in _parts(folder):
                writer.write_table(pq.ParquetFile(path).read(use_threads=False).cast(schema))
    shutil.rmtree(folder / PARTS, ignore_errors=True)
