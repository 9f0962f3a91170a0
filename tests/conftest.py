import os
import tempfile
from pathlib import Path

import jax
import psutil
import pytest
from hypothesis import settings

from rvsd_jax.backend.code_cache import map_usage

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Compiling is most of the suite's time. Set XLA_FLAGS to "" to test fully optimised code.
QUICK_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
    " --xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    " --xla_cpu_experimental_ynn_fusion_type= --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Commands under test keep their compilation cache out of the user's home."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        yield


@pytest.fixture(scope="module", autouse=True)
def release_compiled_code():
    """Files share traces and compiled code, until these hold too many maps or too much memory."""
    yield
    if map_usage() > 1 / 2 or psutil.Process().memory_info().rss > 3 * 2**30:
        jax.clear_caches()


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture
def rvsd(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder: (exit status, output, errors)."""
    from rvsd_jax.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "configure_jax", lambda args: None)

    def run(*args):
        try:
            status = main.main([str(x) for x in args])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
