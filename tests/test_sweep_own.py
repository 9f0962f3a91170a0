"""A user's functions named in a config, and the search for the breaking point."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from rvsd_jax.sweep.breaking import breaking_noise
from rvsd_jax.sweep.figures import files

STUDY = """
import jax, jax.numpy as jnp, numpy as np, rvsd_jax as rv

def axes(key, size=1.0):
    operators = size * jnp.eye(2) * jax.random.uniform(key, (3, 1, 2), minval=1, maxval=2)
    return rv.Instance.of(operators, *[jnp.split(jnp.eye(2), 2, axis=1)] * 2)

def corner(key, instance):
    return jnp.zeros_like(instance.operators).at[0, 1, 0].set(7)

def columns(operators, count, key):
    return [jnp.split(operators[0], count, axis=1)] * 2

def rows(operators, count, key):
    return [jnp.split(operators[0].T, count, axis=1)] * 2

def first(instance, result):
    return instance.clean[0, 0, 0] / jnp.linalg.norm(instance.clean.ravel())

def plain_numpy(key):
    return {"y": np.linalg.norm(jax.random.normal(key, (2,)))}
"""
CONFIG = """
model = "own_study:axes"
trials = 3
metrics = ["own_study:first", "breaking_point"]
[grid]
noise = 0.01
noise_kind = "own_study:corner"
tolerance = 0.6
method = ["own_study:columns"]
"""


@pytest.fixture
def study(rvsd, monkeypatch):
    monkeypatch.setattr(files, "draw", lambda *args: [])
    Path("study").mkdir()
    Path("study/own_study.py").write_text(STUDY)
    yield Path("study/c.toml")
    sys.modules.pop("own_study", None)


def test_a_config_names_a_model_a_method_a_noise_and_a_metric(rvsd, study):
    study.write_text(CONFIG)
    assert rvsd("sweep", study, "--out", "out", "--quiet")[0] == 0
    study.write_text(CONFIG.replace('columns"]', 'columns", "own_study:rows"]'))
    assert rvsd("sweep", study, "--out", "out", "--quiet")[0] == 0
    found = rv.load_sweep("out").trials
    assert found["method"].to_pylist() == ["own_study:columns"] * 3 + ["own_study:rows"] * 3
    assert found["first"][:3].equals(found["first"][3:])
    # The noise turns the first column by the angle whose tangent is noise / first.
    first, error, breaks = (found[x].to_numpy()[:3] for x in ("first", "error", "breaking_noise"))
    np.testing.assert_allclose(error, np.sin(np.arctan(0.01 / first)))
    assert np.all((0.75 * first <= breaks) & (breaks <= 1.01 * 0.75 * first))
    assert str(study.parent.resolve()) not in sys.path


def test_a_function_that_cannot_be_used_is_named(rvsd, study):
    study.write_text("model = 'own_study:plain_numpy'")
    assert "jax.pure_callback" in rvsd("sweep", study, "--out", "out")[2]
    Path("study/json.py").write_text(STUDY)
    study.write_text("model = 'json:axes'")
    assert "json.py has the name of another module" in rvsd("sweep", study, "--out", "out")[2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_breaking_point_is_the_first_failure(dtype):
    def search(rate, floor, window):
        # Beyond the window the method succeeds again, as if by luck.
        error = lambda x: jnp.where(x * rate < window, floor + x * rate, 0)  # noqa: E731
        return breaking_noise(error, 0.1, dtype)

    cases = [(3, 0, 9), (1e3, 0, 0.16), (1, 0.09, 9), (1, 0.2, 9), (0, 0, 9)]
    found = np.asarray(jax.jit(jax.vmap(search))(*np.array(cases, dtype).T))
    ratios = found[:3] / [0.1 / 3, 1e-4, 0.01]
    assert np.all((ratios > 1 - 1e-5) & (ratios < 1.01)) and found[3:].tolist() == [0, np.inf]
