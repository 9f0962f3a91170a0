"""Meshes, accelerators and the limits of a process. conftest.py makes promotion strict."""

import gc
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from rvsd_jax.backend import code_cache
from rvsd_jax.backend.memory import memory_limit
from rvsd_jax.cli.cache import remembered
from rvsd_jax.linalg import lapack
from tests.calls import CALLS
from tests.truth import normal, relative, slope

ON_TPU = "distances", "models", "null_space_bound", "svd", "latent_factors", "pca", "cur"


def sharded(array):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",))
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P("rows")))


@pytest.fixture(scope="class")
def on_a_gpu():
    """Take the branches for an accelerator. No trace may pass between them and the CPU's."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("on_a_gpu")
class TestAccelerators:
    @pytest.mark.parametrize("name", CALLS)
    def test_every_function_lowers_inside_shard_map(self, name):
        function, array, _ = CALLS[name]
        batch = sharded(np.stack([array, array]))

        def one(shard):
            return jax.tree.map(lambda x: x[None], function(shard[0]))

        each = jax.shard_map(one, mesh=batch.sharding.mesh, out_specs=jax.P("rows"))
        traced = jax.jit(each).trace(batch)
        for platform in ("cuda", "tpu") if name in ON_TPU else ("cuda",):
            assert "lapack_" not in traced.lower(lowering_platforms=(platform,)).as_text()

    def test_the_commands_cache_lets_eig_run(self, monkeypatch, tmp_path):
        monkeypatch.setattr(jax.export, "export", partial(jax.export.export, platforms=["cuda"]))
        monkeypatch.setitem(jax.config.values, "jax_compilation_cache_dir", str(tmp_path))
        values, _ = remembered(lapack.eig, {}, np.array([[2.0, 1.0], [0.0, 3.0]]))
        np.testing.assert_allclose(np.sort(np.real(values)), [2, 3])


@pytest.mark.parametrize("in_context", [False, True])
def test_arrays_on_explicit_axes_give_results_on_them(in_context):
    a = normal(np.random.default_rng(0), 8, 3)
    rows = sharded(a)
    with jax.set_mesh(rows.sharding.mesh) if in_context else ExitStack():
        for found in (rv.svd(rows, 3), jax.jit(partial(rv.svd, rank=3))(rows)):
            np.testing.assert_allclose(found.s, np.linalg.svd(a, compute_uv=False))
            np.testing.assert_allclose(rows - found.approximation, 0, atol=1e-12)
        assert rv.pca(rows, 1).data is rows


def test_the_gradient_of_a_batch_of_svds():
    a, direction = normal(np.random.default_rng(0), 2, 2, 4, 3)
    both = jax.jit(jax.value_and_grad(lambda a: jax.vmap(partial(rv.svd, rank=2))(a).vt.sum()))
    assert (
        relative(jnp.vdot(both(a)[1], direction), slope(lambda x: both(x)[0], a, direction)) < 1e-7
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
@pytest.mark.parametrize("under_own_jit", [False, True])
def test_any_number_of_shapes_fits_the_limit_on_memory_maps(under_own_jit, monkeypatch):
    own = jax.jit(lambda a, b: rv.squared_distance(a, b))
    distance = own if under_own_jit else rv.squared_distance
    traces, real = [], code_cache.map_usage
    bystander = jax.jit(lambda x: traces.append(1) or x)

    def usage_after(n):
        assert abs(distance(np.eye(n)[0], np.ones(n)) - (1 - 1 / n)) < 1e-12
        bystander(0)
        return code_cache.map_usage()

    # Shrink the limit to what five shapes take.
    jax.clear_caches()
    gc.collect()  # Else the code of earlier tests may be freed between the two measurements.
    first, second = usage_after(3), usage_after(4)
    monkeypatch.setattr(code_cache, "map_usage", lambda: (real() - first) / (5 * (second - first)))
    monkeypatch.setattr(code_cache, "_after_release", 0.0)
    traces.clear()
    assert max(map(usage_after, range(5, 12))) < 1.2
    assert bool(traces) == under_own_jit


@pytest.mark.parametrize(
    ("groups", "mount", "limits"),
    [
        (
            "0::/slurm/job_7/step_0/task_0",
            "/ {} rw shared:4 - cgroup2 cgroup2 rw",
            {"slurm/job_7/memory.max": 4096, "slurm/job_7/step_0/task_0/memory.max": "max"},
        ),
        (
            "5:cpu:/other\n4:hugetlb,memory:/slurm/job_7/step_0\n0::/",
            "/ {} rw - cgroup cgroup rw,hugetlb,memory",
            {
                "slurm/memory.limit_in_bytes": 2**63 - 4096,
                "slurm/job_7/step_0/memory.limit_in_bytes": 4096,
                "other/memory.limit_in_bytes": 1,
            },
        ),
        (
            "4:memory:/docker/abc/job",
            "/docker/abc {} ro - cgroup cgroup rw,memory",
            {"memory.limit_in_bytes": 8192, "job/memory.limit_in_bytes": 4096},
        ),
        ("0::/", "/ {} rw - cgroup2 cgroup2 rw", {"memory.max": 4096}),
    ],
)
def test_the_tightest_enclosing_control_group_limits_memory(groups, mount, limits, tmp_path):
    point = tmp_path / "control groups"
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text("1 0 0:1 " + mount.format(str(point).replace(" ", r"\040")))
    for name, limit in limits.items():
        (point / name).parent.mkdir(parents=True, exist_ok=True)
        (point / name).write_text(f"{limit}\n")
    assert memory_limit(tmp_path) == 4096


def test_the_import_needs_no_private_module_and_no_mock():
    code = """
import sys, jax, jaxlib, jaxtyping  # What these import is their own affair.
del jaxlib._jax
sys.modules["jaxlib._jax"] = sys.modules["unittest.mock"] = None
from rvsd_jax import *
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
