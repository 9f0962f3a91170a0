"""The shipped configs and real models, through the whole sweep runner."""

import re
import shutil
import socket
import tomllib

import numpy as np
import pytest

import rvsd_jax as rv
from rvsd_jax.sweep import folder, store
from tests.test_sweep import ROOT, start

PLANTED = {"trials": 6, "grid": {"dims": "1,2", "noise": [1e-9, 1e-5], "method": "spectral"}}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda x: x.stem)
def test_a_shipped_config_runs_and_draws_its_figures(path, tmp_path):
    config = tomllib.loads(path.read_text()) | {"trials": 2}
    table = rv.run_sweep(config, tmp_path, progress=False).trials
    assert set(table["trial"].to_pylist()) == {0, 1}
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "sweep-columns.md").read_text()))
    assert set(table.column_names) - documented <= {"seed", "trial"}
    if config.get("model") == "cur_guarantee":
        assert np.any(table["cur_error"].to_numpy() <= table["cur_bound"].to_numpy())
    elif config.get("model") == "independence":
        found = {(x["s"], x["n"], x["degree"]) for x in table.to_pylist() if x["independent"]}
        assert {(3, 6, 2), (7, 6, 3)} <= found and not {(4, 6, 2), (8, 6, 3), (2, 3, 3)} & found
    else:  # Every study reaches down to problems that are easy.
        error = table["parameter_error" if "family" in config["grid"] else "error"].to_numpy()
        assert np.isfinite(error).all() and error.min() < 0.05
    for figure in config["figure"]:
        for suffix in ("png", "svg", "pdf"):
            assert (tmp_path / f"{figure['name']}.{suffix}").stat().st_size > 10_000


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("model", "grid"),
    [
        ("clustering", {"dims": "1,2", "n": 4, "points": 12, "noise": 1e-10}),
        ("tensor", {"n": 3, "rank": 2, "cosine": 0.5, "noise": 1e-10}),
        ("mixture", {"n": 3, "s": 2, "samples": 20_000}),
    ],
)
def test_an_application_s_blocks_lie_within_every_bound(model, grid, tmp_path):
    metrics = ["bound", "certificate", "sensitivity"]
    config = {"model": model, "trials": 4, "metrics": metrics, "grid": {"method": "published"}}
    config["grid"] |= grid
    rows = rv.run_sweep(config, tmp_path, progress=False).trials.to_pylist()
    for row in rows:
        assert row["block_error"] <= min(row["bound"], row["certificate"], 1.5 * row["first_order"])
        assert row["block_error"] > 0.01 * row["first_order"]
        assert model == "mixture" or (row["applies"] and row["certified"])


def test_a_config_of_format_1_keeps_its_folder_and_its_names(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "format1", tmp_path / "old")
    rows = rv.load_sweep(old / "sweep").trials
    assert rv.run_sweep(old / "sweep.toml", old / "sweep", progress=False).trials.equals(rows)
    config = {"format": 1, "model": "cur_guarantee", "trials": 2, "grid": {"rows": 9, "columns": 5}}
    found = rv.run_sweep(config, tmp_path / "cur", progress=False).trials
    assert found.column_names[-3:] == ["bound", "error", "holds"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    rows = rv.run_sweep(PLANTED, tmp_path_factory.mktemp("whole"), chunk=1, progress=False).trials
    assert np.all(rows["error"].to_numpy() < 10 * rows["noise"].to_numpy())
    return rows


def test_an_interrupted_study_resumes_to_the_same_rows(whole, tmp_path, monkeypatch):
    write, sizes = store.Store.write_part, []

    def write_and_interrupt(self, rows):
        write(self, rows)
        sizes.append(len(rows))
        if len(sizes) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(folder, "_PART_ROWS", 1)
    monkeypatch.setattr(store.Store, "write_part", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rv.run_sweep(PLANTED, tmp_path, chunk=1, progress=False)
    assert rv.run_sweep(PLANTED, tmp_path, chunk=1, progress=False).trials.equals(whole)
    assert sizes == [4, 4, 4]


def test_two_hosts_give_the_rows_of_one(whole, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = "rv.connect(sys.argv[1], 2, int(sys.argv[2]))\n"
    code += f"rv.run_sweep({PLANTED}, sys.argv[3], progress=False)"
    processes = [start(code, address, k, tmp_path) for k in range(2)]
    try:
        assert [process.wait(250) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    found = rv.load_sweep(tmp_path).trials
    np.testing.assert_allclose(found["error"], whole["error"], atol=1e-13)
