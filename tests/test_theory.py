import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rvsd_jax as rv
from tests.truth import conditioned, distance, kronecker_form, normal, plant

DIMS = ((2, 3), (3, 2))


@given(st.integers(0, 10**6), st.floats(-12, 0))
def test_lemmas_hold_and_measure_what_they_say(seed, exponent):
    rng, size = np.random.default_rng(seed), 10**exponent
    x, e = conditioned(rng, 5, 10), size * normal(rng, 5, 5)
    found = rv.eigenvector_bound(x * np.arange(5) @ np.linalg.inv(x), e)
    assert found.gap == pytest.approx(1)
    assert found.applies or size > 1e-3
    assert not found.applies or all(a <= b for a, b in (found.values, found.vectors))
    a = normal(rng, 5, 3) @ normal(rng, 3, 5)
    found = rv.null_space_bound(a, a + e, 2)
    measured = distance(*(np.linalg.svd(b)[2][3:].T for b in (a, a + e)))
    assert found.applies and measured <= found.distance.bound
    assert found.distance.measured == pytest.approx(measured, abs=1e-12)


def test_sensitivity_agrees_with_a_finite_difference_jacobian():
    b = plant(2, DIMS, m=3).operators

    def projectors(x):
        bases = rv.decompose(x, 2, method="published").u_subspaces()
        return np.ravel([np.asarray(u) @ np.asarray(u).T for u in bases]) / 2**0.5

    steps = 1e-6 * np.eye(b.size).reshape(-1, *b.shape)
    jacobian = np.array([projectors(b + x) - projectors(b - x) for x in steps]).T / 2e-6
    found = rv.sensitivity(b, 2, method="published")
    assert found.condition_number == pytest.approx(np.linalg.norm(jacobian, 2), rel=1e-4)
    moved = np.linalg.norm(jacobian @ np.ravel(found.worst_direction))
    assert moved == pytest.approx(float(found.condition_number), rel=1e-4)
    entries = rv.sensitivity_map(b, 2, method="published").entries
    np.testing.assert_allclose(entries.ravel(), np.linalg.norm(jacobian, axis=0), rtol=1e-4)


def test_sensitivity_to_noise_in_the_spaces():
    rng, options = np.random.default_rng(0), {"num_blocks": 2, "method": "published"}
    into, out_of = normal(rng, 3, 2), normal(rng, 3, 2)
    given = out_of @ plant(0, (1, 1), m=2).operators @ np.linalg.pinv(into), into, out_of
    names, norms = ("operators", "domain", "codomain"), [np.linalg.norm(x) for x in given]

    def projectors(change):
        parts = zip(names, given, np.split(change, [18, 24]), strict=True)
        out = rv.decompose(**{name: x + y.reshape(x.shape) for name, x, y in parts}, **options)
        return np.ravel([np.outer(u, u) for u in np.asarray(out.u_basis).T]) / 2**0.5

    jacobian = np.array([projectors(x) - projectors(-x) for x in 1e-6 * np.eye(30)]).T / 2e-6
    scales, inputs = np.repeat(norms, [18, 6, 6]), dict(zip(names, given, strict=True)) | options
    rates = rv.sensitivity_map(**inputs)
    found = np.concatenate([x.ravel() for x in (rates.entries, rates.domain, rates.codomain)])
    np.testing.assert_allclose(found, np.linalg.norm(jacobian, axis=0), rtol=1e-4, atol=1e-7)
    found = rv.sensitivity(**inputs)
    worst = found.worst_direction, found.worst_domain, found.worst_codomain
    assert found.relative == pytest.approx(np.linalg.norm(jacobian * scales, 2), rel=1e-4)
    moved = np.linalg.norm(jacobian @ np.concatenate([x.ravel() for x in worst]))
    assert moved == pytest.approx(float(found.condition_number), rel=1e-4)
    found = rv.worst_perturbation(**inputs, noisy=["domain"], noise=1e-6, steps=1)
    assert not found.perturbation.any() and not found.codomain.any()
    assert np.linalg.norm(found.domain) == pytest.approx(1e-6 * norms[1])
    expected = 1e-6 * norms[1] * np.linalg.norm(jacobian[:, 18:24], 2)
    assert found.distance == pytest.approx(expected, rel=1e-3)


def test_worst_perturbation_beats_the_first_order_direction():
    b, noise = plant(2, DIMS, m=3).operators, 3e-3
    size, before = noise * np.linalg.norm(b), rv.decompose(b, 2, method="published")

    def moved(change):
        after = rv.decompose(b + change, 2, method="published", check=False)
        return float(jnp.sqrt(rv.match_blocks(after, before).squared.sum()))

    found = rv.worst_perturbation(b, 2, noise=noise, method="published", steps=20)
    assert np.linalg.norm(found.perturbation) == pytest.approx(size)
    assert moved(found.perturbation) == pytest.approx(float(found.distance))
    assert found.distance > moved(size * rv.sensitivity(b, 2, method="published").worst_direction)


def test_refined_reaches_the_cramer_rao_error_and_knows_it():
    def trial(key, kappa):
        truth = rv.planted(key, (3, 3, 3), kappa=kappa, noise=1e-6)
        out = rv.decompose(truth.operators, 3)
        matching = rv.match_blocks(out, truth)
        estimate = rv.error_estimate(truth.operators, out)[matching.order]
        return matching.distances.max(), rv.cramer_rao_error(truth).max(), estimate.max()

    keys = jax.random.split(jax.random.key(0), 90)
    found = jax.jit(jax.vmap(trial))(keys, np.repeat([1.0, 10, 100], 30))
    error, limit, estimate = np.reshape(found, (3, 3, 30))
    assert np.all(np.median(error, axis=1) <= 1.1 * np.median(limit, axis=1))
    np.testing.assert_allclose(np.median(limit, axis=1) / 1e-6, [0.8, 2.4, 18], rtol=0.4)
    assert np.mean((estimate < 2 * error) & (error < 2 * estimate)) >= 0.9


@pytest.mark.parametrize("hardness", ["isomorphic", "parallel"])
def test_smoothing_keeps_the_blocks_and_opens_the_gap(hardness):
    gaps = []
    for smoothing in (1e-3, 1e-2):
        made = rv.smoothed(jax.random.key(0), (2, 2), smoothing=smoothing, hardness=hardness)
        for u, v in zip(made.u_subspaces(), made.v_subspaces(), strict=True):
            np.testing.assert_allclose(v @ v.T @ made.clean @ u, made.clean @ u, atol=1e-9)
        values = np.linalg.svd(kronecker_form(np.asarray(made.clean)), compute_uv=False)
        gaps.append(values[-3] / values[0])
    assert gaps[1] / gaps[0] == pytest.approx(10, rel=0.2)
