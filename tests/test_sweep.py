import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import rvsd_jax as rv
from rvsd_jax.sweep.config import read_config
from rvsd_jax.sweep.summary import describe
from rvsd_jax.sweep.trial import Study
from tests.truth import worst

ROOT = Path(__file__).parents[1]
CONFIG = {"trials": 37, "grid": {"noise": [0.5, 2], "shift": [0, 1, 2], "n": [1, 3]}}


def toy(key, noise=0.0, shift=0.0, n=1):
    return {"value": shift + noise * jax.random.normal(key, (n,)).sum()}


def sweep(folder, config=CONFIG, **options):
    return rv.run_sweep(config, folder, **{"model": toy, "progress": False} | options)


def test_rows_summary_and_figures(tmp_path):
    found = sweep(tmp_path / "a")
    rows = found.trials.to_pylist()
    assert len(rows) == 37 * 12
    assert found.trials.equals(sweep(tmp_path / "b", chunk=4).trials)
    for row in rows[::150]:
        assert float(rv.rebuild_trial(row, model=toy).values["value"]) == pytest.approx(
            row["value"]
        )
    for cell in found.summary.to_pylist():
        values = [x["value"] for x in rows if all(x[k] == cell[k] for k in CONFIG["grid"])]
        assert (cell["count"], cell["median"]) == (37, np.median(values))
    assert {"shift.png", "shift.svg", "shift.pdf", "summary.csv"} <= set(os.listdir(found.folder))


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ({"from": 0, "to": 0.3, "step": 0.1}, [0, 0.1, 0.2, 0.3]),
        ({"from": -0.3, "to": 0.1, "points": 5, "scale": "linear"}, [-0.3, -0.2, -0.1, 0, 0.1]),
        ({"from": 9, "to": 2, "step": -3}, [9, 6, 3]),
        ({"from": 1, "to": 10, "points": 7, "integer": True}, [1, 2, 3, 5, 7, 10]),
        ([0, {"from": 1e-3, "to": 0.1, "points": 3}], [0, 1e-3, 1e-2, 0.1]),
    ],
)
def test_ranges(given, values):
    assert Study(toy, []).complete(read_config({"grid": {"shift": given}}).grid)["shift"] == values
    if min(values) >= 1:
        found = Study(toy, []).complete(read_config({"grid": {"n": given}}).grid)["n"]
        assert found == values and {type(x) for x in found} == {int}


def test_confidence_intervals_match_scipy():
    values = np.random.default_rng(0).normal(size=101)
    found, expected = (
        describe(values, False),
        scipy.stats.quantile_test(values).confidence_interval(),
    )
    assert (found["median_low"], found["median_high"]) == tuple(expected)
    assert (found["mean_low"], found["mean_high"]) == pytest.approx(
        tuple(scipy.stats.ttest_1samp(values, 0).confidence_interval())
    )
    found, expected = (
        describe(1.0 * (values > 1), True),
        scipy.stats.binomtest(int(sum(values > 1)), 101),
    )
    assert (found["mean_low"], found["mean_high"]) == pytest.approx(
        tuple(expected.proportion_ci(method="wilson"))
    )


def test_other_runs_are_refused_and_nothing_changes(tmp_path):
    sweep(tmp_path)
    before = {x: x.read_bytes() for x in tmp_path.glob("[!.]*")}
    with pytest.raises(ValueError, match="different trials"):
        sweep(tmp_path, CONFIG | {"trials": 5})
    with pytest.raises(ValueError, match="different own functions"):
        sweep(tmp_path, model=lambda key, noise=0.0, shift=0.0, n=1: {"value": noise})
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="is running"):
        sweep(tmp_path)
    sweep(tmp_path)
    assert before == {x: x.read_bytes() for x in tmp_path.glob("[!.]*")}
    with pytest.raises(ValueError, match="holds no sweep"):
        sweep(tmp_path.parent)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trails = 3", "did you mean 'trials'"),
        ("[grid]\nkapa = 3", "did you mean 'kappa'"),
        ("[grid]\nkappa = 0.5", "kappa must be"),
        ("[grid]\nm = 2.5", "m must hold integers"),
        ("[grid]\nmethod = 'best'", "method must be"),
        ("[grid]\nmethod = '=cmd()'", "plain words"),
        ("[grid]\nnoise = {from = 0, to = 1, points = 3}", "positive numbers"),
        ("[grid]\nnoise_kind = 'subspace'", "extra_dims"),
        ("trials = 10_000_000_000", "limit"),
        ("format = 3", "formats 1 to 2"),
        ("[grid]\nm = {from = 2, to = 5, points = 3}", "integer = true"),
        ("[grid]\nm = {from = 5, to = 2, step = 1}", "cannot go from 5 to 2"),
        ("[grid]\nnoise = {from = 0, to = 1, step = 1e-300}", "limit"),
        ("[grid]\nsolver = 'fast'", "solver must be"),
        ("model = 'tensor'\nmetrics = ['cramer_rao']", "has no metric 'cramer_rao'"),
        ("model = 'absent:model'", "cannot import absent:model"),
        ("model = 'a/b.py:model'", "as module:function"),
        ("metrics = ['math:absent']", "no function 'absent'"),
        ("trials 3", "not TOML"),
    ],
)
def test_bad_configs_are_named_before_any_work(rvsd, text, message):
    Path("c.toml").write_text(text)
    status, _, err = rvsd("sweep", "c.toml", "--out", "out")
    assert (status, Path("out").exists()) == (2, False)
    assert message in err


def test_every_config_is_valid_and_ships(rvsd):
    listed = [line.split()[0] for line in rvsd("config")[1].splitlines()]
    for path in (ROOT / "configs").glob("*.toml"):
        assert path.stem in listed
        assert rvsd("config", path.stem)[1] == path.read_text()
        config = read_config(path)
        assert Study(config.model, config.metrics, None).complete(config.grid)


def test_planted_sweep_with_bounds_and_an_own_metric(rvsd):
    grid = {"dims": "1,2", "noise": [1e-9, 1e-3], "method": "published", "noise_kind": "sparse"}
    config = {"trials": 6, "metrics": ["bound", "certificate"], "grid": grid}
    metrics = {"changed": lambda made, out: (made.operators != made.clean).sum()}
    rows = rv.run_sweep(config, "out", metrics=metrics, progress=False).trials.to_pylist()
    assert all(row["error"] <= row["bound"] and row["changed"] == 1 for row in rows)
    assert all(row["applies"] and row["certificate"] < 1e-7 for row in rows[::2])
    for row in rows:
        assert row["error"] <= row["certificate"]
        assert row["certified"] == (row["noise"] < row["max_noise"])
    trial = rv.rebuild_trial(rows[5])
    assert worst(trial.result.u_subspaces(), trial.instance.u_subspaces()) == pytest.approx(
        rows[5]["error"], rel=1e-6
    )
    noisy, key = trial.instance.operators, trial.keys.method
    replayed = rv.eigen_split(rv.null_space(rv.adjoint_operator(noisy), 2), key=key)
    assert worst(replayed.u_subspaces(), trial.result.u_subspaces()) < 1e-9
    made = rv.planted(trial.keys.model, (1, 2))
    np.testing.assert_allclose(made.clean, trial.instance.clean, atol=1e-13)
    assert "gap" not in rows[0] and rows[0]["unwhitened_gap"] > 0
    Path("out/noise.png").unlink()
    assert rvsd("plot", "out")[0] == 0
    assert Path("out/noise.png").stat().st_size > 10_000


def test_the_theorem_s_numbers_for_clustering():
    row = {"model": "clustering", "seed": 1, "trial": 2, "dims": "1,2", "n": 3, "points": 6}
    trial = rv.rebuild_trial(row | {"smoothing": 0.1, "method": "published", "basis_kappa": 0})
    made, values = trial.instance, trial.values
    u, v = (np.linalg.qr(x)[0] for x in (made.u_basis, made.v_basis))
    operators = v.T @ np.asarray(made.clean) @ u
    adjoint = np.block([[np.kron(b, np.eye(4)), -np.kron(np.eye(3), b.T)] for b in operators])
    sigma = np.linalg.svd(adjoint)[1][-3] / np.linalg.norm(operators)
    assert float(values["sigma"]) == pytest.approx(sigma)
    assert float(values["basis_kappa"]) == pytest.approx(np.linalg.cond(made.u_basis))
    assert values["error"] < 1e-9 and values["misclassified"] == 0


def test_an_own_method_in_a_sweep(tmp_path):
    def coordinate_axes(operators, count, key):
        return [jnp.split(jnp.eye(2), count, axis=1)] * 2

    methods = {"axes": coordinate_axes}
    config = {"trials": 2, "grid": {"dims": "1,1", "method": "axes"}}
    row = rv.run_sweep(config, tmp_path, methods=methods, progress=False).trials.to_pylist()[1]
    true = rv.planted(jax.random.split(jax.random.fold_in(jax.random.key(0), 1))[0], (1, 1))
    assert row["error"] == pytest.approx(worst(np.eye(2)[:, :, None], true.u_subspaces()))
    assert (row["method"], row["ok"]) == ("axes", False)
    with pytest.raises(ValueError, match="name your method"):
        rv.run_sweep({"grid": {"method": coordinate_axes}}, tmp_path)
    with pytest.raises(ValueError, match="a name of its own"):
        rv.run_sweep(config, tmp_path, methods={"refined": coordinate_axes})


def start(code, *args):
    prelude = "import sys, jax, rvsd_jax as rv; jax.config.update('jax_enable_x64', True)\n"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code, *map(str, args)], cwd=ROOT, env=environment
    )


def test_a_killed_sweep_resumes_to_the_same_rows(tmp_path):
    config, folder = CONFIG | {"trials": 5000}, tmp_path / "killed"
    code = "from tests.test_sweep import *; sweep(sys.argv[1], json.loads(sys.argv[2]), chunk=2)"
    process = start(code, folder, json.dumps(config))
    while process.poll() is None and not list(folder.glob("parts/*.parquet")):
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert list(folder.glob("parts/*.parquet")) and not (folder / "trials.parquet").exists()
    assert sweep(folder, config, chunk=500).trials.equals(
        sweep(tmp_path / "whole", config, chunk=700).trials
    )


TWO_PROCESSES = """
rv.connect(sys.argv[1], 2, int(sys.argv[2]))
import numpy as np
from tests.test_sweep import CONFIG, sweep
sweep(sys.argv[3], {"trials": 9, "model": "tests.test_sweep:toy"}, model=None)
config = CONFIG | {"model": "tests.test_sweep:toy"}
config["grid"]["noise"].append(0)
sweep(sys.argv[3], config, model=None)
try:
    sweep(sys.argv[3], config | {"seed": jax.process_index()}, model=None)
    sys.exit("processes with different configs were mixed")
except ValueError as error:
    assert "of process 1 differ" in str(error)
x = np.random.default_rng(0).normal(size=(400, 40)) * 0.7 ** np.arange(40)
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("rows",)), jax.P("rows"))
shards = jax.make_array_from_process_local_data(rows, np.split(x, 2)[jax.process_index()])
for mode in ("covariance", "svd"):
    found = rv.pca(shards, 2, mode=mode).explained_variance
    np.testing.assert_allclose(found, np.linalg.eigvalsh(np.cov(x.T))[:-3:-1], rtol=1e-6)
"""


def test_two_processes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start(TWO_PROCESSES, address, k, tmp_path / "two") for k in range(2)]
    try:
        assert [process.wait(150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    config = CONFIG | {"grid": CONFIG["grid"] | {"noise": [0.5, 2, 0]}}
    found, expected = rv.load_sweep(tmp_path / "two").trials, sweep(tmp_path / "one", config).trials
    np.testing.assert_allclose(found["value"], expected["value"])
