"""``rvsd cp`` with gaps and nonnegative factors."""

import json

import numpy as np
import pytest

from tests.truth import normal


def test_the_command_fits_nonnegative_factors_and_saves_the_diagnostics(rvsd):
    factors = np.abs(normal(np.random.default_rng(0), 3, 4, 2))
    tensor = np.einsum("ir,jr,kr->ijk", *factors)
    tensor[0, 0] = np.nan
    np.save("t.npy", tensor)
    status, output, _ = rvsd("cp", "t.npy", "-k", 2, "--nonnegative", "--json", "--out", "o.npz")
    assert status == 0 and json.loads(output)["core_consistency"] == pytest.approx(100)
    saved = np.load("o.npz")
    assert saved["factor_1"].min() >= 0 and saved["residual"] < 1e-10
    assert saved["leverage_0"].sum() == pytest.approx(2)
