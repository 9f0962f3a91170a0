"""A tensor decomposition is ok when the data identify its terms, and only then."""

import pickle

import jax
import numpy as np
import pytest
import scipy.signal

import rvsd_jax as rv
from tests.truth import noisy, normal, relative

SHAPE, RANK = (9, 8, 7), 3


def planted(kind, seed, noise):
    """Unit factors of this kind, and their noisy tensor."""
    rng = np.random.default_rng(seed)
    factors = [normal(rng, side, RANK) for side in SHAPE]
    first, second = factors[seed % 3], factors[(seed + 1) % 3]
    if kind == "one parallel pair":
        first[:, 1] = first[:, 0]
    elif kind == "one parallel factor":
        first[:] = first[:, :1]
    elif kind == "two dependent factors":
        first[:, 2], second[:, 2] = first[:, 0] + first[:, 1], second[:, 0] - 2 * second[:, 1]
    elif kind == "one dependent factor":
        factors[2][:, 2] = factors[2][:, 0] + factors[2][:, 1]
    elif kind == "collinear":
        factors = [x + 3 * normal(rng, len(x), 1) for x in factors]
    factors = [x / np.linalg.norm(x, axis=0) for x in factors]
    weights = {"a spare term": [1, 1, 0], "a weak term": [1, 1, 0.05]}.get(kind, [1, 1, 1])
    return factors, noisy(rng, np.einsum("r,ir,jr,kr->ijk", weights, *factors), noise)


def with_gaps(tensor):
    return np.where(np.random.default_rng(0).random(SHAPE) < 0.2, np.nan, tensor)


def congruence(found, factors):
    cosines = [true.T @ np.asarray(x) for true, x in zip(factors, found.factors, strict=True)]
    return np.abs(np.prod(cosines, axis=0)).max(axis=1).min()


@pytest.mark.parametrize("observe", [np.asarray, with_gaps])
@pytest.mark.parametrize(
    "kind", ["one parallel pair", "one parallel factor", "two dependent factors", "a spare term"]
)
def test_cp_refuses_terms_that_are_not_unique_at_any_noise(kind, observe):
    for seed, noise in enumerate([0, 0, 0, 1e-8, 1e-5, 1e-3, 1e-2]):
        assert not rv.cp(observe(planted(kind, seed, noise)[1]), RANK, check=False).ok


@pytest.mark.parametrize("observe", [np.asarray, with_gaps])
@pytest.mark.parametrize(
    ("kind", "most"),
    [("generic", 0.2), ("one dependent factor", 0.1), ("collinear", 3e-3), ("a weak term", 1e-2)],
)
def test_cp_accepts_terms_that_stand_above_the_noise(kind, most, observe):
    for seed, noise in enumerate([0, 1e-8, most / 10, most]):
        factors, tensor = planted(kind, seed, noise)
        assert congruence(rv.cp(observe(tensor), RANK), factors) > 0.95


def test_cp_refuses_parallel_terms_under_noise_that_grows_with_the_signal():
    for seed in range(6):
        tensor = planted("one parallel pair", seed, 0)[1]
        tensor *= 1 + 0.01 * normal(np.random.default_rng(seed), *SHAPE)
        assert not rv.cp(tensor, RANK, check=False).ok


def uneven_noise(kind, seed, level, tensor):
    rng = np.random.default_rng(seed)
    noise = normal(rng, *SHAPE)
    if kind == "heavy tails":
        noise = rng.standard_t(2, SHAPE)
    elif kind == "outliers":
        noise.flat[rng.choice(noise.size, 5, replace=False)] += [20, -30, 40, -50, 90]
    elif kind == "uneven slices":
        noise *= np.exp(normal(rng, SHAPE[2]))
    else:
        for mode in range(3 if kind == "smooth in every mode" else 1):
            noise = scipy.signal.lfilter([1], [1, -0.7], noise, axis=mode)
    return tensor + level * np.linalg.norm(tensor) / np.linalg.norm(noise) * noise


@pytest.mark.parametrize(
    "kind", ["heavy tails", "outliers", "uneven slices", "smooth", "smooth in every mode"]
)
def test_cp_tells_a_spare_term_from_a_real_one_under_uneven_noise(kind):
    for seed in range(10):
        spare = uneven_noise(kind, seed, 0.1, planted("a spare term", seed, 0)[1])
        assert not rv.cp(spare, RANK, check=False).ok
        factors, tensor = planted("a weak term", seed, 0)
        assert congruence(rv.cp(uneven_noise(kind, seed, 0.01, tensor), RANK), factors) > 0.95


def test_cp_accepts_a_term_of_one_entry_that_no_noise_comes_near():
    for noise in (0, 1e-3):
        tensor = planted("a spare term", 0, noise)[1]
        tensor[1, 2, 3] += 0.5
        np.testing.assert_allclose(rv.cp(tensor, RANK).weights, [1, 1, 0.5], atol=1e-2)


def test_cp_refuses_dependent_columns_under_heavy_noise():
    for seed in range(15):
        assert not rv.cp(planted("two dependent factors", seed, 0.4)[1], RANK, check=False).ok
    for seed in range(10):
        factors, tensor = planted("generic", seed, 0.4)
        assert congruence(rv.cp(tensor, RANK), factors) > 0.9


def test_cp_leaves_or_refuses_the_local_minima_of_a_tensor_with_many_gaps():
    refused = 0
    for seed in range(30):
        tensor = planted("generic", seed, 1e-3)[1]
        known = np.random.default_rng(seed).random(SHAPE) < 0.3
        found = rv.cp(np.where(known, tensor, np.nan), RANK, check=False)
        assert bool(found.ok) == (found.residual < 2e-3)
        refused += not found.ok
    assert refused <= 1


def test_cp_passes_no_local_minimum_with_under_two_entries_for_each_parameter():
    for seed in range(5):
        tensor = planted("generic", seed, 1e-3)[1]
        known = np.random.default_rng(seed).random(SHAPE) < 0.23
        found = rv.cp(np.where(known, tensor, np.nan), RANK, check=False)
        assert not found.ok or found.residual < 2e-3


def test_a_slice_needs_as_many_known_entries_as_the_rank_or_none():
    factors, tensor = planted("generic", 0, 1e-6)
    tensor[4][~np.eye(8, 7, dtype=bool)] = np.nan
    assert congruence(rv.cp(tensor, RANK), factors) > 0.9999
    tensor[4, RANK - 1 :] = np.nan
    with pytest.raises(rv.DecompositionError, match="fewer known entries"):
        rv.cp(tensor, RANK)
    tensor[4] = np.nan
    found = rv.cp(tensor, RANK)
    assert not found.factors[0][4].any()
    assert found.residual < 2e-6


def test_tensorly_starts_from_the_result():
    tensorly = pytest.importorskip("tensorly")
    tensor = planted("collinear", 0, 0)[1]
    found = rv.cp(tensor, RANK)
    for start in (found, pickle.loads(pickle.dumps(found)), jax.device_get(found)):
        fit = tensorly.decomposition.parafac(tensor, RANK, n_iter_max=1, init=start)
        assert relative(tensorly.cp_to_tensor(fit), tensor) < 1e-9
