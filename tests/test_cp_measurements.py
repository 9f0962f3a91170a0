"""CP of measured data: gaps, nonnegative factors, the rank, and the diagnostics."""

import numpy as np
import pytest
import scipy.optimize

import rvsd_jax as rv
from tests.test_tensor_verdicts import RANK, SHAPE, congruence, planted, with_gaps
from tests.truth import noisy, normal


def terms(found):
    return [np.asarray(found.factors[0]) * np.asarray(found.weights), *found.factors[1:]]


def test_nonnegative_factors_are_optimal_row_by_row_over_the_known_entries():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        factors = [np.maximum(normal(rng, side, RANK) + 0.5, 0) for side in SHAPE]
        tensor = with_gaps(noisy(rng, np.einsum("ir,jr,kr->ijk", *factors), 0.03))
        found = rv.cp(tensor, RANK, nonnegative=True)
        assert congruence(found, [x / np.linalg.norm(x, axis=0) for x in factors]) > 0.95
        fitted = terms(found)
        assert min(x.min() for x in fitted) == 0
        for mode in range(3):
            design = np.einsum("ir,jr->ijr", *fitted[:mode], *fitted[mode + 1 :])
            for row, part in zip(fitted[mode], np.moveaxis(tensor, mode, 0), strict=True):
                best = scipy.optimize.nnls(design[~np.isnan(part)], part[~np.isnan(part)])[0]
                np.testing.assert_allclose(row, best, atol=1e-6)
    with pytest.raises(ValueError, match="real"):
        rv.cp(1j * tensor, RANK, nonnegative=True)
    with pytest.raises(ValueError, match="polish"):
        rv.cp(tensor, RANK, nonnegative=True, polish=False)


@pytest.mark.parametrize("kind", ["generic", "collinear", "a weak term"])
def test_the_rank_is_chosen_over_the_known_entries(kind):
    for seed, noise in enumerate([0, 1e-5, 3e-3]):
        assert len(rv.cp(with_gaps(planted(kind, seed, noise)[1])).weights) == RANK


def test_diagnostics_follow_their_definitions():
    tensor = with_gaps(planted("a weak term", 0, 0.01)[1])
    tensor[2] += 0.01 * normal(np.random.default_rng(1), *SHAPE[1:])
    found, known = rv.cp(tensor, RANK, check=False), ~np.isnan(tensor)
    misfit = np.asarray(found.approximation) - tensor
    np.testing.assert_allclose(found.slice_residuals[0], np.nanmean(misfit**2, (1, 2)) ** 0.5)
    assert np.argmax(found.slice_residuals[0]) == 2
    for leverages, x in zip(found.leverages, found.factors, strict=True):
        np.testing.assert_allclose(leverages, np.diag(x @ np.linalg.pinv(x)))
    even = [np.asarray(x) * np.cbrt(found.weights) for x in found.factors]
    design = np.einsum("ia,jb,kc->ijkabc", *even)[known].reshape(-1, RANK**3)
    core = (
        np.linalg.lstsq(design, tensor[known])[0]
        - np.einsum("ab,bc->abc", *[np.eye(3)] * 2).ravel()
    )
    assert 100 - found.core_consistency == pytest.approx(100 * core @ core / RANK, rel=1e-3)


@pytest.mark.parametrize("kind", ["collinear", "a weak term"])
def test_uncertainty_is_the_error_over_draws_of_the_noise(kind):
    factors, clean = planted(kind, 0, 0)
    errors, estimates = [], []
    for seed in range(12):
        found = rv.cp(with_gaps(noisy(np.random.default_rng(seed), clean, 1e-3)), RANK)
        cosines = np.array([a.T @ b for a, b in zip(factors, found.factors, strict=True)])
        match = np.abs(cosines.prod(axis=0)).argmax(axis=1)
        errors.append(np.sum(1 - cosines[:, np.arange(RANK), match] ** 2, axis=0))
        estimates.append(np.asarray(found.uncertainty)[match] ** 2)
    ratios = np.sqrt(np.mean(estimates, axis=0) / np.mean(errors, axis=0))
    assert ratios.min() > 0.7 and ratios.max() < 1.5


def test_too_few_terms_are_still_the_best_fit_of_their_rank():
    accepted = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        factors = [normal(rng, side, 6) for side in SHAPE]
        tensor = np.einsum("r,ir,jr,kr->ijk", 0.8 ** np.arange(6), *factors)
        accepted += bool(rv.cp(with_gaps(tensor), RANK, check=False).ok)
    assert accepted >= 17
