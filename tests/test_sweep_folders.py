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
from rvsd_jax.sweep import folder as folders
from rvsd_jax.sweep import manifest, schedule, store
from rvsd_jax.sweep.figures import files
from rvsd_jax.sweep.fingerprint import fingerprint

CONFIG = {"trials": 6, "grid": {"scale": [1, 2], "n": [1, 2]}}
SETTINGS = {"shift": 0.0}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch, request):
    if "rvsd" not in request.fixturenames:
        monkeypatch.setattr(files, "draw", lambda *args: [])


def model(key, scale=1.0, n=1):
    # Only the last point of the grid feels the setting.
    return {"y": scale * jax.random.normal(key) + (n - 1) * (scale - 1) * SETTINGS["shift"]}


def through_callback(key, scale=1.0, n=1):
    like = jax.ShapeDtypeStruct((), jnp.float64)
    moved = lambda x: np.asarray(x) + SETTINGS["shift"]  # noqa: E731
    return {"y": jax.pure_callback(moved, like, scale, vmap_method="expand_dims")}


def sweep(folder, config=CONFIG, **options):
    return rv.run_sweep(config, folder, **{"model": model, "progress": False} | options)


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


@pytest.fixture
def made(monkeypatch):
    """The number of rows in each step that has run."""
    counts, rows = [], schedule.Shape.rows

    def counted(shape, numbers, levels, output):
        counts.append(len(numbers) * len(levels))
        return rows(shape, numbers, levels, output)

    monkeypatch.setattr(schedule.Shape, "rows", counted)
    return counts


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
    older = json.loads((folder / "manifest.json").read_text())
    del older["device_count"]  # As 0.2.0 wrote it.
    older["functions"] = {"model": "0123456789abcdef"}
    (folder / "manifest.json").write_text(json.dumps(older))
    runs = {folder: model, tmp_path / "callback": through_callback}
    for place, function in runs.items():
        rows = sweep(place, model=function).trials
        assert sweep(place, model=function).trials.equals(rows)
    monkeypatch.setitem(SETTINGS, "shift", 1e-4)
    for place, function in runs.items():
        with pytest.raises(ValueError, match="different own functions"):
            sweep(place, model=function)


def test_a_callback_s_folder_grows_although_rounding_depends_on_the_batch(tmp_path, made):
    def residue(key, scale=1.0):
        like = jax.ShapeDtypeStruct((), jnp.float64)
        rounding = lambda x: 1e-17 * np.size(x) * (x / x + SETTINGS["shift"])  # noqa: E731
        x = scale + jax.random.uniform(key)
        return {"y": jax.pure_callback(rounding, like, x, vmap_method="expand_dims")}

    sweep(tmp_path, {"trials": 6, "grid": {"scale": 1}}, model=residue)
    larger = {"trials": 7, "grid": {"scale": [1, 2]}}
    assert len(sweep(tmp_path, larger, model=residue).trials) == sum(made) == 14
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="own functions"):
        patch.setitem(SETTINGS, "shift", 0.3)
        sweep(tmp_path, larger, model=residue)


def test_only_the_rows_of_a_cut_off_part_are_redone(folder, finished, made):
    (folder / "parts").mkdir()
    for start, stop in ((0, 7), (7, 16), (16, 24)):
        path = folder / "parts" / f"{start:010}-{stop:010}.parquet"
        pq.write_table(finished.trials[start:stop], path)
    cut(folder / "parts" / "0000000007-0000000016.parquet")
    (folder / "trials.parquet").unlink()
    assert sweep(folder).trials.equals(finished.trials)
    assert sum(made) == 9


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
    values = rv.rebuild_trial(plain).values
    assert float(values["error"]) == pytest.approx(row["error"], rel=1e-4)
    assert values["gap"] == values["unwhitened_gap"]
    (line,) = rv.load_sweep("old/sweep").plot(x="noise", y="bound/error").axes[0].lines
    assert line.get_ydata()[0] > 1


def levelled(key, scale=1.0, n=1, noise=0.0):
    values = {"y": jax.random.randint(key, (), 0, 2**20) * scale + noise}
    return values | ({"z": noise > 1} if n == 3 else {})


SMALL = {"trials": 3, "grid": {"scale": [1, 4], "n": [2], "noise": [0.5, 2]}}
LARGE = {"trials": 5, "grid": {"scale": [4, 2, 1], "n": [3, 2], "noise": [0.5, 1, 2]}}


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """The small and the large sweep, each run afresh."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "draw", lambda *args: [])
        return [sweep(tmp_path_factory.mktemp("grown"), x, model=levelled) for x in (SMALL, LARGE)]


@pytest.fixture
def small(grown, tmp_path):
    return Path(shutil.copytree(grown[0].folder, tmp_path / "small"))


def test_a_grown_sweep_computes_only_what_is_new(small, grown, made, monkeypatch):
    monkeypatch.setattr(store, "_WINDOW", 7)
    found = sweep(small, LARGE, model=levelled)
    assert sum(made) == 90 - 12 and not (small / "parts").exists()
    assert found.trials.equals(grown[1].trials) and found.summary.equals(grown[1].summary)
    assert found.manifest == grown[1].manifest
    before = contents(small)
    with pytest.raises(ValueError, match="would drop: trials = 5; scale = 2.0; n = 3; noise = 1.0"):
        sweep(small, SMALL, model=levelled)
    with pytest.raises(ValueError, match="different seed"):
        sweep(small, LARGE | {"seed": 1}, model=levelled)
    assert contents(small) == before


def stored_rows(folder):
    paths = [*folder.glob("trials.parquet"), *folder.glob("parts/*.parquet")]
    rows = (row for path in paths for row in pq.read_table(path).to_pylist())
    return {tuple(row[x] for x in ("scale", "n", "noise", "trial", "y")) for row in rows}


def test_no_row_is_lost_wherever_a_growing_sweep_is_killed(small, grown, made, tmp_path):
    states = []

    def after_copying(change):
        def call(path, *args, **kwargs):
            if path.exists() and small in path.parents:
                states.append(Path(shutil.copytree(small, tmp_path / str(len(states)))))
            return change(path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folders, "_PART_ROWS", 30)
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, after_copying(getattr(Path, name)))
        sweep(small, LARGE, model=levelled)
    held = stored_rows(grown[0].folder)
    assert len(states) >= 10
    for state in states:
        assert held <= (held := stored_rows(state))
        if (state / "summary.parquet").exists():
            assert rv.load_sweep(state).trials.equals(grown[0].trials)
        made.clear()
        found = sweep(state, LARGE, model=levelled)
        assert found.trials.equals(grown[1].trials) and found.summary.equals(grown[1].summary)
        assert sum(made) == 90 - len(held) and not list(state.glob("**/*.partial"))


def test_rows_beyond_a_config_wait_for_one_that_needs_them(small, grown, made):
    (small / "parts").mkdir()
    pq.write_table(grown[1].trials[30:], small / "parts" / "killed.parquet")
    assert len(sweep(small, SMALL | {"trials": 4}, model=levelled).trials) == 16
    assert made == [] and len(stored_rows(small)) == 60


def test_rows_of_another_version_are_checked_and_recorded(folder, monkeypatch):
    monkeypatch.setattr(manifest, "__version__", "9.0")
    before = contents(folder)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"\(now 9.0\)"):
        patch.setitem(SETTINGS, "shift", 1e-4)
        sweep(folder, CONFIG | {"trials": 7})
    with pytest.warns(UserWarning, match=r"were made with rvsd-jax \S+ \(now 9.0\)$"):
        sweep(folder)
    assert contents(folder) == before
    with pytest.warns(UserWarning, match=r"rvsd-jax \S+ \(now 9.0\); 24 of them were run again"):
        found = sweep(folder, CONFIG | {"trials": 7})
    assert [x["versions"]["rvsd-jax"] for x in found.manifest["extended_by"]] == ["9.0"]
    assert found.manifest["versions"]["rvsd-jax"] == rv.__version__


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
