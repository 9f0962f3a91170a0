"""The command and the examples for symmetry sectors."""

import json
from math import comb

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from experiments import fragmentation, lattices, noiseless_subsystem


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_the_command_reads_and_writes_sparse_matrices(rvsd, tmp_path, suffix):
    bonds, sz = lattices.heisenberg_bonds(9), lattices.total(lattices.spin(1 / 2)[0], 9)
    files = [f"bond{i}.npz" for i in range(len(bonds))]
    for name, matrix in zip([*files, "sz.npz"], [*bonds, sz], strict=True):
        scipy.sparse.save_npz(name, matrix)
    options = ["--json"] if suffix == ".npz" else ["--plot", "sizes.svg"]
    options += ["--quantum-number", "Sz=sz.npz", "--types", "--sparse", "--out", f"o{suffix}"]
    status, out, _ = rvsd("blockdiag", *files, *options)
    assert status == 0
    if suffix == ".npz":
        saved, basis = np.load("o.npz"), scipy.sparse.load_npz("o.npz")
        assert json.loads(out)["types"] == ["real"] * 5
        np.testing.assert_allclose(json.loads(out)["block_values"]["Sz"][:2], [4.5, 3.5])
    else:
        saved = scipy.io.loadmat("o.mat", spmatrix=False)
        basis = saved["basis"]
        assert "   48       4        1  real" in out and "    1      1           3.5" in out
        picture = (tmp_path / "sizes.svg").read_text()
        assert "sector sizes" in picture and "mathdefault" not in picture
    values = scipy.sparse.diags_array(saved["quantum_numbers"][0])
    assert abs(sz @ basis - basis @ values).max() < 1e-10 and saved["labels"].max() == 29


def test_fragmentation_follows_the_spin_patterns():
    assert fragmentation.main(6) == {(k, comb(6, k)): 2**k for k in range(7)}


@pytest.mark.parametrize(("qubits", "levels"), [(3, 2), (5, 5)])
def test_a_noiseless_subsystem_keeps_its_state(qubits, levels):
    assert noiseless_subsystem.main(qubits) == (levels, pytest.approx(1, abs=1e-10))


def test_a_reduced_program_has_the_same_optimum():
    pytest.importorskip("cvxpy")
    from experiments import symmetric_sdp

    sizes, before, after = symmetric_sdp.main(5)
    assert sorted(sizes) == [2, 4, 6] and after == pytest.approx(before, abs=1e-5)
    assert before > 4 - 1e-5  # A code of five bits and distance 3 has up to four words.
