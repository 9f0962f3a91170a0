"""One run's dealings with its folder, in order: admit it, check its rows, add rows, finish."""

import io
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rvsd_jax.sweep import identity
from rvsd_jax.sweep.figure_spec import FigureSpec
from rvsd_jax.sweep.figures import files
from rvsd_jax.sweep.manifest import Manifest, other_versions, with_maker, write_manifest
from rvsd_jax.sweep.results import Sweep, load_sweep, stored_figures
from rvsd_jax.sweep.schedule import Shape
from rvsd_jax.sweep.store import Store
from rvsd_jax.sweep.summary import Cells
from rvsd_jax.sweep.tables import (
    SUMMARY,
    SUMMARY_TEXT,
    TRIALS,
    opened,
    read_table,
    require_whole,
    row_count,
    write_table,
)

_PART_SECONDS = 2.0
_PART_ROWS = 20_000
_TRIALS_OF_OTHER_VERSIONS = 16  # At each point. A new release may change only some of the trials.

Steps = Iterator[dict[str, np.ndarray]]


class Folder:
    """A claimed folder whose rows belong to this sweep. Until ``add``, nothing in it changes.

    Args:
        store: Its rows.
        manifest: What it says of itself.
        sweep: The part of a manifest that describes the sweep to run.
        maker: The part that describes this run's versions and functions.
        shapes: The sweep's programs.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        sweep: Manifest,
        maker: Manifest,
        shapes: list[Shape],
    ) -> None:
        self.path, self.store, self.shapes = store.folder, store, shapes
        self.manifest, self.sweep, self.maker = manifest, sweep, maker
        identity.require_same_study(self.path, manifest, sweep)
        if (self.path / TRIALS).exists():
            identity.require_growth(self.path, manifest, sweep, store.defaults)
        self.proven = [identity.is_proven(self.path, manifest, maker, x) for x in shapes]
        has_table = row_count(self.path / TRIALS) is not None
        finished = has_table and (self.path / SUMMARY).exists()
        if finished:
            require_whole(self.path / TRIALS, manifest["rows"])
        same_grid = identity.stored_grid(manifest, store.defaults) == sweep["parameters"]
        self.keeps_table = finished and same_grid and manifest["rows"] == sweep["rows"]
        self.stored, self.pieces = store.scan()
        self.others = ", ".join(other_versions(manifest, maker)) if self.stored.any() else ""
        self.mixes = bool(self.others) and not self.stored.all()
        if self.pieces and not self.keeps_table:
            self._require_same_columns(has_table)

    def _require_same_columns(self, has_table: bool) -> None:
        if (old := self.manifest["config"]["format"]) != self.sweep["config"]["format"]:
            raise identity.refusal(self.path, f"names for its columns (format = {old})")
        if has_table:
            with opened(self.path / TRIALS) as file:
                extra = [x for x in file.schema_arrow.names if x not in self.store.schema.names]
            if extra:
                raise identity.refusal(self.path, f"columns ({', '.join(extra)})")

    def sample(self) -> np.ndarray:
        """The mask of the stored rows to run again, because nothing else shows them to be ours."""
        layout = self.store.layout
        if self.mixes:
            return layout.first_trials(self.stored, _TRIALS_OF_OTHER_VERSIONS)
        doubted = self.stored & ~np.repeat(self.proven, layout.size // len(self.shapes))
        return layout.first_trials(doubted, 1) if doubted.any() else doubted

    def missing(self, sample: np.ndarray, steps: list[dict[str, np.ndarray]]) -> np.ndarray:
        """The mask of the rows to compute, if the sample came out as it is stored."""
        if steps:
            old = pa.concat_tables(self.store.in_order(self.pieces, sample))
            new = pa.concat_tables(map(self.store.table, steps))
            new = new.take(np.argsort(self.store.layout.places(new)))
            if not identity.agree(old, new, self.shapes):
                cause = f"rows, made with {self.others}" if self.mixes else "own functions"
                raise identity.refusal(self.path, cause)
        if self.others:
            checked = f"; {sample.sum():,} of them were run again, and agree" * self.mixes
            text = f"the rows in {self.path} were made with {self.others}{checked}"
            warnings.warn(text, stacklevel=2)
        return ~self.stored

    def add(self, steps: Steps, bar: Any) -> None:
        """Store the rows as they come, and those at hand when the run is interrupted."""
        self.manifest = with_maker(self.manifest, self.maker, identity.witnesses(self.shapes))
        write_manifest(self.path, self.manifest)
        pending, saved = [], time.monotonic()
        try:
            for rows in steps:
                pending.append(self.store.table(rows))
                bar.update(len(pending[-1]))
                waiting = sum(map(len, pending))
                if waiting >= _PART_ROWS or time.monotonic() - saved > _PART_SECONDS:
                    ready, pending = pending, []
                    self.store.write_part(pa.concat_tables(ready))
                    saved = time.monotonic()
        finally:
            if pending:
                self.store.write_part(pa.concat_tables(pending))

    def _describe_new_table(self) -> None:
        (self.path / SUMMARY).unlink(missing_ok=True)  # Without it, the sweep is not finished.
        self.manifest |= self.sweep
        write_manifest(self.path, self.manifest)

    def _has_summary(self) -> bool:
        """Whether both of the summary's files are there, and neither is cut off."""
        if row_count(self.path / SUMMARY) is None or not (self.path / SUMMARY_TEXT).exists():
            return False
        whole, text = io.BytesIO(), (self.path / SUMMARY_TEXT).read_bytes()
        pyarrow.csv.write_csv(read_table(self.path / SUMMARY), whole)
        # A file that its owner has edited is left as it is.
        return text == whole.getvalue() or not whole.getvalue().startswith(text)

    def finish(self, figures: list[FigureSpec]) -> Sweep:
        """Bring the table, the summary and the figures up to date."""
        if not self.keeps_table:
            self.store.merge(self._describe_new_table)
        drawn = stored_figures(self.manifest)
        config = self.manifest["config"] | {"figure": self.sweep["config"]["figure"]}
        cells = Cells(self.path, self.manifest)
        if not self._has_summary():
            write_table(self.path / SUMMARY_TEXT, cells.summary)
            files.draw(cells, figures)
            write_table(self.path / SUMMARY, cells.summary)  # Last: it marks the sweep finished.
        else:
            files.draw(cells, [x for x in figures if x not in drawn or files.lacks(self.path, x)])
        if figures != drawn:
            write_manifest(self.path, self.manifest | {"config": config})
        return load_sweep(self.path)
