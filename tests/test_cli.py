import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from tests.truth import plant, worst

TRUTH = plant(0, (2, 3), m=4, noise=1e-6)


def test_every_format_gives_the_same_blocks(rvsd):
    b = TRUTH.operators
    np.save("a.npy", b)
    np.savez_compressed("b.npz", B=b, note=np.arange(3))
    np.savez("c.npz", *b)
    scipy.io.savemat("d.MAT", {"X": np.moveaxis(b, 0, 2), "title": "text"}, appendmat=False)
    for number, source in enumerate((["a.npy"], ["b.npz"], ["c.npz"], ["d.MAT", "--axis", 2])):
        status, out, _ = rvsd("decompose", *source, "-s", 2, "--json", "--out", f"{number}.npz")
        assert status == 0
        assert json.loads(out)["u_sizes"] == [2, 3]
        assert worst(np.split(np.load(f"{number}.npz")["u_basis"], [2], 1), TRUTH.u) < 1e-4


def test_outputs_are_never_replaced_unasked(rvsd):
    np.save("a.npy", TRUTH.operators)
    Path("a.png").write_text("mine")
    status, _, err = rvsd("decompose", "a.npy", "-s", 2, "--plot", "a.png")
    assert (status, Path("a.png").read_text()) == (2, "mine")
    assert "--force" in err
    status, out, _ = rvsd("decompose", "a.npy", "-s", 2, "--plot", "a.png", "--force")
    assert status == 0
    assert "2 block(s)" in out
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.npy"], 2, "No such file"),
        (["cut.npy"], 2, "cannot read"),
        (["pickled.npy"], 2, "cannot read"),
        (["two.npz"], 2, "--variable"),
        (["two.npz", "--variable", "c"], 2, "no array 'c'"),
        (["last.npy"], 2, "--axis 2"),
        (["huge.npy"], 2, "GiB"),
        (["nan.npy"], 1, "NaN"),
        (["nan.npy", "--dims", "2;3"], 2, "expected sizes"),
    ],
)
def test_failures_are_one_line(rvsd, arguments, status, message):
    b = TRUTH.operators
    np.save("nan.npy", b * np.nan)
    np.save("last.npy", b.T)
    np.save("pickled.npy", b.astype(object))
    np.savez("two.npz", a=b, b=b)
    Path("cut.npy").write_bytes(Path("nan.npy").read_bytes()[:200])
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (9, 10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    found, _, err = rvsd("decompose", *arguments, "-s", 2)
    assert found == status
    assert message in err
    assert err.count("\n") == 1


def test_a_second_process_reuses_the_cache_and_survives_damage(tmp_path):
    np.save(tmp_path / "a.npy", TRUTH.operators)
    command = [sys.executable, "-m", "rvsd_jax", "decompose", tmp_path / "a.npy", "-s", "2"]
    environment, outputs = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, []
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    for damage in (False, True, False):
        outputs.append(subprocess.check_output([*command, "--method", "spectral"], env=environment))
        (program,) = tmp_path.glob("rvsd-jax/*.stablehlo")
        if damage:
            program.write_bytes(program.read_bytes()[:500])
    assert b"2 block(s)" in outputs[0]
    assert len(set(outputs)) == 1


def test_help_and_import_load_nothing_heavy():
    code = (
        "import sys, rvsd_jax.cli.main; assert 'jax' not in sys.modules;"
        "import rvsd_jax; rvsd_jax.decompose;"
        "assert not {'matplotlib', 'pyarrow', 'pandas', 'sklearn'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
