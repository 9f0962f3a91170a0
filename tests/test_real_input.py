import json

import numpy as np
import pytest
import scipy.io

import rvsd_jax as rv
from tests.truth import conditioned


def test_amino_acid_emission_peaks(data, rvsd):
    path = data / "tensors" / "claus.mat"
    assert rvsd("decompose", path, "--axis", 0, "--dims", "1,1,1", "--out", "out.npz")[0] == 0
    peaks = scipy.io.loadmat(path)["EmAx"].ravel()[np.abs(np.load("out.npz")["v_basis"]).argmax(0)]
    np.testing.assert_allclose(np.sort(peaks), [286, 305, 358], atol=2)


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("mol_H2O_cc-pvdz", [], [2, 4, 7, 11]),
        ("grp_HS_100", ["--add-identity"], [1, 22, 77]),
        ("grp_J2_100", ["--add-identity"], [1, 36, 63]),
    ],
)
def test_known_block_sizes(data, rvsd, name, options, sizes):
    path = data / "blocks" / f"{name}.npz"
    status, out, _ = rvsd("decompose", path, "-s", len(sizes), "--json", *options)
    assert (status, json.loads(out)["u_sizes"]) == (0, sizes)


def test_scrambled_semidefinite_program(data):
    rng, b = np.random.default_rng(0), np.load(data / "blocks" / "sdplib_hinf1.npz")["B"]
    out = rv.decompose(conditioned(rng, 14, 10) @ b @ conditioned(rng, 14, 10), 3)
    assert out.sizes[:, 0].tolist() == [4, 4, 6]
