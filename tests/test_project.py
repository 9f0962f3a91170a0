import ast
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import rvsd_jax as rv
from rvsd_jax.backend.entry import standard_promotion
from tests.truth import plant

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "estimators",
    "sweep",
    "applications",
    "theory",
    "core",
    "solvers",
    "discovery",
    "lowrank",
    "linalg",
    "backend",
]


def test_imports_point_down_the_layers():
    for path in (ROOT / "rvsd_jax").rglob("*.py"):
        layer = path.relative_to(ROOT / "rvsd_jax").parts[0]
        above = LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS
        if path.name in ("_api.py", "__main__.py"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                forbidden = rf"\.?(experiments|tests|rvsd_jax\.({'|'.join(above) or '$'})\b)"
                assert not any(re.match(forbidden, name) for name in names), path


def test_a_pipeline_survives_export():
    operators = plant(0, (1, 2), noise=1e-6).operators
    solve = jax.jit(jax.vmap(lambda b: rv.decompose(b, 2).u_projectors))
    restored = jax.export.deserialize(jax.export.export(solve)(operators[None]).serialize())
    projectors = restored.call(operators[None])[0]
    np.testing.assert_allclose(projectors @ projectors, projectors, atol=1e-10)
    np.testing.assert_allclose(np.trace(projectors, axis1=1, axis2=2), [1, 2])


def test_examples(tmp_path):
    from experiments import pca_line, sources

    assert sources.main() < 0.05
    slopes = pca_line.main(str(tmp_path / "line.png"))
    assert abs(slopes["PCA"] - 1) < 0.05 < abs(slopes["least squares"] - 1)


def test_c60_has_the_icosahedral_representations():
    pytest.importorskip("ase")
    from experiments import c60

    expected = [(1, 1), (3, 1), (3, 1), (3, 2), (3, 2), (4, 2), (4, 2), (5, 2), (5, 3)]
    assert c60.main() == expected


@standard_promotion  # optax breaks the strict rules.
def test_tuning_lowers_the_condition_number():
    from experiments import conditioning

    tuned, searched = conditioning.tune(rv.planted(jax.random.key(0), (1, 2), kappa=10), 20)
    assert tuned < searched
