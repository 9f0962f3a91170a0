"""Time the command line, from the start of the process to its end."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import rvsd_jax as rv
from experiments.benchmark.timing import header, row, run_python
from experiments.problems import symmetric_blocks


def timed(folder: str, *arguments: str) -> tuple[float, float]:
    return run_python(folder, "-m", "rvsd_jax", *arguments)


def startup() -> None:
    header("Small inputs", "command", "cold cache s", "warm cache s", "MB")
    key, rng = jax.random.key(0), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "b.npy"), rv.planted(key, (2, 3, 4), kappa=10, noise=1e-4).operators)
        np.save(Path(folder, "s.npy"), symmetric_blocks(rng, (3, 6, 9), 5, 0.01))
        np.save(Path(folder, "t.npy"), np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 9, 3))))
        points = rv.planted_subspaces(key, (2, 3), 8, 200).points
        np.savetxt(
            Path(folder, "x.csv"), points + 0.01 * rng.normal(size=points.shape), delimiter=","
        )
        for command in (
            "--help",
            "decompose b.npy -s 3",
            "decompose b.npy",
            "blockdiag s.npy",
            "cp t.npy -k 3",
            "cluster x.csv -s 2",
            "mixture x.csv -s 2",
            "pca x.csv",
            "cur x.csv -k 3",
        ):
            cold, *warm = (timed(folder, *command.split()) for _ in range(3))
            row(f"`rvsd {command}`", cold[0], *min(warm))


def sweeps() -> None:
    header(
        "n = 9, κ = 10, 20 noise levels; the published rows include compiling",
        "method",
        "metrics",
        "trials",
        "s",
        "µs a trial",
        "MB",
    )
    cases = [("spectral", [], 10**k) for k in (4, 5, 6)] + [
        ("published", x, 10**5) for x in ([], ["bound"])
    ]
    with tempfile.TemporaryDirectory() as folder:
        for number, (method, metrics, rows) in enumerate(cases):
            Path(folder, "c.toml").write_text(
                f"trials = {rows // 20}\nmetrics = {metrics}\n[grid]\nkappa = 10\n"
                f"method = '{method}'\nnoise = {{from = 1e-9, to = 1e-4, points = 20}}\n"
            )
            for run in range(1 + (number == 0)):
                elapsed, memory = timed(
                    folder, "sweep", "c.toml", "--quiet", "--out", f"{number}-{run}"
                )
            row(method, ", ".join(metrics), f"{rows:,}", elapsed, 1e6 * elapsed / rows, memory)
