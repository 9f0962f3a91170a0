"""What a sweep does with a folder that already holds rows."""

import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest

import rvsd_jax as rv
from rvsd_jax.sweep import plot, schedule
from rvsd_jax.sweep.fingerprint import fingerprint

CONFIG = {"trials": 6, "grid": {"scale": [1, 2], "n": [1, 2]}}
SETTINGS = {"shift": 0.0}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch, request):
    if "rvsd" not in request.fixturenames:
        monkeypatch.setattr(plot, "draw", lambda *args: [])


def model(key, scale=1.0, n=1):
    # Only the last point of the grid feels the setting.
    return {"y": scale * jax.random.normal(key) + (n - 1) * (scale - 1) * SETTINGS["shift"]}


def through_callback(key, scale=1.0, n=1):
    like = jax.ShapeDtypeStruct((), jnp.float64)
    moved = lambda x: np.asarray(x) + SETTINGS["shift"]  # noqa: E731
    return {"y": jax.pure_callback(moved, like, scale, vmap_method="expand_dims")}


def sweep(folder, **options):
    return rv.run_sweep(CONFIG, folder, **{"model": model, "progress": False} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("sweep"))


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished.folder, tmp_path / "copy"))


def changed_in_the_middle(value):
    table = np.zeros(5000)
    table[2500] = value
    return table


@pytest.mark.parametrize(
    "function",
    [
        lambda v: lambda x: x * (1 + 1e-15 * v),
        lambda v: lambda x: x + jnp.asarray(changed_in_the_middle(v)),
        lambda v: jax.jit(lambda x: jax.jit(lambda y: y + changed_in_the_middle(v))(x)),
        lambda v: lambda x: jax.lax.fori_loop(0, 3, lambda k, y: y + v, x),
        lambda v: lambda x: jax.lax.cond(x > 0, jnp.sin, [jnp.cos, jnp.tan][v], x),
        lambda v: (lambda key: lambda x: jax.random.normal(key))(jax.random.key(v)),
        lambda v: lambda x: [x - 2 * x, 2 * x - x][v],
        lambda v: lambda x: {"ab"[v]: jax.nn.relu(x)},
    ],
)
def test_a_fingerprint_changes_with_the_program_and_only_then(function):
    first, again, other = (fingerprint(function(v), np.float64(1)) for v in (0, 0, 1))
    assert first == again != other


def test_an_edited_setting_is_refused(folder, monkeypatch):
    before = contents(folder)
    sweep(folder, chunk=1)
    monkeypatch.setitem(SETTINGS, "shift", 1e-12)
    with pytest.raises(ValueError, match="different own functions"):
        sweep(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(x < 99, f, f, x)]
)
def test_an_edit_reaches_a_helper_that_jax_has_traced(wrap, tmp_path, monkeypatch):
    helper = wrap(lambda x: 0 * x + SETTINGS["shift"])

    def run(name):
        def own(key):
            return {"y": helper(jax.random.normal(key))}

        return rv.run_sweep({"trials": 2}, tmp_path / name, model=own, progress=False).trials

    assert run("old").equals(run("old"))
    monkeypatch.setitem(SETTINGS, "shift", 3.0)
    with pytest.raises(ValueError, match="different own functions"):
        run("old")
    assert run("new")["y"].to_pylist() == [3, 3]


def test_trials_are_compared_where_a_fingerprint_cannot_tell(folder, tmp_path, monkeypatch):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["device_count"]  # As 0.2.0 wrote it.
    manifest["functions"] = {"model": "0123456789abcdef"}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    runs = {folder: model, tmp_path / "callback": through_callback}
    for place, function in runs.items():
        rows = sweep(place, model=function).trials
        assert sweep(place, model=function).trials.equals(rows)
    monkeypatch.setitem(SETTINGS, "shift", 1e-4)
    for place, function in runs.items():
        with pytest.raises(ValueError, match="different own functions"):
            sweep(place, model=function)


def test_only_the_rows_of_a_cut_off_part_are_redone(folder, finished, monkeypatch):
    (folder / "parts").mkdir()
    for start, stop in ((0, 7), (7, 16), (16, 24)):
        path = folder / "parts" / f"{start:010}-{stop:010}.parquet"
        pq.write_table(finished.trials[start:stop], path)
    cut(folder / "parts" / "0000000007-0000000016.parquet")
    (folder / "trials.parquet").unlink()
    made, rows = [], schedule.Shape.rows
    monkeypatch.setattr(schedule.Shape, "rows", lambda *x: made.extend(x[1]) or rows(*x))
    assert sweep(folder).trials.equals(finished.trials)
    assert len(made) == 9


@pytest.mark.parametrize("name", ["trials.parquet", "summary.parquet", "summary.csv"])
def test_a_cut_off_table_is_named_and_redone(folder, finished, name):
    cut(folder / name)
    if name.endswith(".parquet"):
        with pytest.raises(ValueError, match=f"{name} is cut off"):
            rv.load_sweep(folder)
    found = sweep(folder)
    assert found.trials.equals(finished.trials) and found.summary.equals(finished.summary)
    assert (folder / "summary.csv").read_text() == (finished.folder / "summary.csv").read_text()


def test_a_table_with_rows_removed_is_named_and_kept(folder, finished):
    pq.write_table(finished.trials[:10], folder / "trials.parquet")
    before = contents(folder)
    for call in (rv.load_sweep, sweep):
        with pytest.raises(ValueError, match="trials.parquet has 10 of the sweep's 24 rows"):
            call(folder)
    assert contents(folder) == before


def test_a_folder_from_0_2_0_loads_plots_and_rebuilds(rvsd):
    shutil.copytree(Path(__file__).with_name("format1"), "old")
    rows = rv.load_sweep("old/sweep").trials.to_pylist()
    assert len(rows) == 24
    assert rvsd("plot", "old/sweep")[0] == 0
    assert Path("old/sweep/noise.png").stat().st_size > 10_000
    row = next(x for x in rows if (x["method"], x["noise"]) == ("published", 1e-6))
    # Without the metrics' columns there is less to compile.
    plain = {x: row[x] for x in row if x not in ("bound", "cramer_rao", "estimate")}
    assert float(rv.rebuild_trial(plain).values["error"]) == pytest.approx(row["error"], rel=1e-4)


def test_single_precision_and_strict_promotion(tmp_path):
    def typed(key, scale=1.0, n=1, dtype="float64"):
        return {"y": scale * jax.random.normal(key, (n,), dtype).sum()}

    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        row = sweep(tmp_path, model=typed).trials.to_pylist()[-1]
        assert row["dtype"] == "float32"
        assert float(rv.rebuild_trial(row, model=typed).values["y"]) == pytest.approx(row["y"])


def test_shapes_beyond_those_kept_are_traced_again(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_KEPT_TRACES", 1)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests would compile again.
    assert sweep(tmp_path).trials.equals(finished.trials)
