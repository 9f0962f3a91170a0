"""The shipped configs and real models, through the whole sweep runner."""

import socket
import tomllib

import numpy as np
import pytest

import rvsd_jax as rv
from rvsd_jax.sweep import run, store
from tests.test_sweep import ROOT, start

PLANTED = {"trials": 6, "grid": {"dims": "1,2", "noise": [1e-9, 1e-5], "method": "spectral"}}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda x: x.stem)
def test_a_shipped_config_runs_and_draws_its_figures(path, tmp_path):
    config = tomllib.loads(path.read_text()) | {"trials": 2}
    table = rv.run_sweep(config, tmp_path, progress=False).trials
    assert set(table["trial"].to_pylist()) == {0, 1}
    error = table["error"].to_numpy()
    assert np.isfinite(error).all()
    if config.get("model") == "cur_guarantee":
        assert np.any(error <= table["bound"].to_numpy())
    else:  # Every study reaches down to problems that are easy.
        assert error.min() < 0.05
    for figure in config["figure"]:
        for suffix in ("png", "svg"):
            assert (tmp_path / f"{figure['name']}.{suffix}").stat().st_size > 10_000


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    rows = rv.run_sweep(PLANTED, tmp_path_factory.mktemp("whole"), chunk=1, progress=False).trials
    assert np.all(rows["error"].to_numpy() < 10 * rows["noise"].to_numpy())
    return rows


def test_an_interrupted_study_resumes_to_the_same_rows(whole, tmp_path, monkeypatch):
    write, starts = store.write_part, []

    def write_and_interrupt(folder, first, table):
        write(folder, first, table)
        starts.append(first)
        if len(starts) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "_PART_ROWS", 1)
    monkeypatch.setattr(store, "write_part", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rv.run_sweep(PLANTED, tmp_path, chunk=1, progress=False)
    assert rv.run_sweep(PLANTED, tmp_path, chunk=1, progress=False).trials.equals(whole)
    assert starts == [0, 4, 8]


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
