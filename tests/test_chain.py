"""The chain against a plain transcription of its proofs, in NumPy and from the planted blocks."""

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag, svdvals

import rvsd_jax as rv
from tests.truth import conditioned, item, kronecker_form, noisy, normal, plant, worst

DIMS, BATCH = ((2, 3), (4, 2), (3, 4)), 120


def projectors(bases):
    dual = np.split(np.linalg.inv(np.hstack(bases)), np.cumsum([b.shape[1] for b in bases])[:-1])
    return [b @ d for b, d in zip(bases, dual, strict=True)]


def transcription(truth, perturbed, key):
    s, change, norm = len(truth.u), perturbed - truth.operators, np.linalg.norm
    sides = list(zip(projectors(truth.u), projectors(truth.v), strict=True))
    columns = np.array([np.concatenate([p.ravel(), q.ravel()]) for p, q in sides]).T
    sigma = svdvals(kronecker_form(truth.operators))[-s - 1]
    lowest = np.linalg.svd(kronecker_form(perturbed))[2][-s:]
    element = lowest.T @ lowest @ np.asarray(jax.random.normal(key, (len(columns),), "float32"))
    values = np.linalg.pinv(columns) @ element / norm(element)
    apart = np.abs(values[:, None] - values[None, :]) + np.diag([np.inf] * s)
    delta, c = apart.min(), norm(columns, axis=0)
    kappa = np.linalg.cond(columns / c)

    a = np.hypot(norm(np.vstack(change), 2), norm(np.hstack(change), 2))
    theta = a / (sigma - a)
    t = theta / np.sqrt(1 - theta**2)
    pairs, d = [block_diag(*pair) for pair in sides], norm(np.linalg.pinv(columns), axis=1)
    y = sum(value * pair for value, pair in zip(values, pairs, strict=True))
    rho = [
        theta * norm(pairs[j], 2) + (norm(y - values[j] * np.eye(len(y)), 2) + theta) * t * c[j]
        for j in range(s)
    ]
    xi = np.outer(d, rho) / (apart * (1 - 2 * (d @ rho) / delta))
    mu = xi.sum(axis=1)
    w = np.array([mu[j] * c[j] + xi[:, j] @ c for j in range(s)]) / (1 - mu.max())
    p = w + t * (c + w)
    weakest = np.array([svdvals(pair)[round(np.trace(pair)) - 1] for pair in pairs])
    links = {"operator": a, "null_space": theta, "projectors": p.max()}
    return links | {"subspaces": np.max(p / (weakest - p))}, (sigma, delta, kappa)


@jax.jit
@jax.vmap
def chains(clean, perturbed):
    return rv.error_bound(clean, perturbed, 3)


def test_each_link_is_the_documented_formula():
    rng, truths = np.random.default_rng(0), [plant(seed, DIMS, kappa=4) for seed in range(BATCH)]
    noises = np.geomspace(1e-7, 1e-4, BATCH)
    perturbed = np.array([noisy(rng, x.operators, y) for x, y in zip(truths, noises, strict=True)])
    batch = chains(np.array([truth.operators for truth in truths]), perturbed)
    chosen = np.flatnonzero(batch.applies)[::8]
    assert len(chosen) > 5
    for k in chosen:
        found = item(batch, k)
        links, expected = transcription(truths[k], perturbed[k], jax.random.key(0))
        assert found.bound == found.subspaces.bound
        for name, bound in links.items():
            assert found.links[name].bound == pytest.approx(bound, rel=1e-4), name
        assert (found.sigma, found.eigenvalue_gap, found.kappa) == pytest.approx(expected, rel=1e-6)


def test_the_bound_in_one_line_and_the_chance_of_a_small_gap():
    rng, truths = np.random.default_rng(0), [plant(seed, DIMS, kappa=2) for seed in range(BATCH)]
    clean = np.array([truth.operators for truth in truths])
    perturbed = np.array([noisy(rng, b, 1e-10) for b in clean])
    found, s, n = chains(clean, perturbed), 3, 18
    size = np.linalg.norm((perturbed - clean).reshape(BATCH, -1), axis=1)
    x = s * n**0.5 * 2**2 * size / (found.eigenvalue_gap * found.sigma)
    assert np.all((x <= 1 / (100 * s * n**0.5)) & (found.bound <= 10 * x / 2))
    assert np.mean(found.eigenvalue_gap <= 0.01) <= s**1.5 * (s - 1) * 2 * n**0.5 / 4 * 0.01


def test_sigma_is_true_far_below_the_rounding_of_its_square():
    rng, shifts = np.random.default_rng(0), np.geomspace(1e-11, 1e-2, BATCH)
    first, second, other = normal(rng, 3, 5, 3, 3)
    blocks = [
        [block_diag(a, a + x * b, c) for a, b, c in zip(first, second, other, strict=True)]
        for x in shifts
    ]
    clean = conditioned(rng, 9, 3) @ np.array(blocks) @ conditioned(rng, 9, 3)
    found = chains(clean, clean)
    expected = [svdvals(kronecker_form(b))[-4] for b in clean[::10]]
    np.testing.assert_allclose(found.sigma[::10], expected, rtol=1e-3)
    assert not found.applies[:10].any()


def test_chain_bounds_the_true_error():
    rng = np.random.default_rng(0)
    truths = [plant(seed, (3, 3, 3)) for seed in range(BATCH)]
    noises = np.concatenate([np.full(60, 1e-9), [0], np.geomspace(1e-16, 1, 59)])
    clean = np.array([truth.operators for truth in truths])
    perturbed = np.array([noisy(rng, b, noise) for b, noise in zip(clean, noises, strict=True)])
    clean[-1] = perturbed[-1]  # These have no blocks.
    found = chains(clean, perturbed)
    assert np.mean(found.bound[:60] < 1) >= 0.9
    assert not found.applies[-5:].any() and np.isinf(found.bound[-1])
    for link in found.links.values():
        assert np.all((link.measured <= link.bound)[found.applies])
    for k in range(0, 60, 10):
        error = worst(np.split(found.result.u_basis[k], 3, axis=1), truths[k].u)
        assert found.subspaces.measured[k] == pytest.approx(error, rel=1e-3)
        a, b = kronecker_form(clean[k]), kronecker_form(perturbed[k])
        assert found.sigma[k] == pytest.approx(np.linalg.svd(a, compute_uv=False)[-4])
        assert found.operator.measured[k] == pytest.approx(np.linalg.norm(a - b, 2), rel=1e-5)


def test_chain_covers_noise_in_the_spaces():
    rng, truth = np.random.default_rng(1), plant(1, ((2, 3), (3, 2)), kappa=3, dtype=complex)
    into = np.linalg.qr(normal(rng, 8, 5, dtype=complex))[0]
    b = truth.operators @ into.conj().T
    found = rv.error_bound(
        b, noisy(rng, b, 1e-10), 2, domain=into, perturbed_domain=noisy(rng, into, 1e-8)
    )
    error = worst(found.result.u_subspaces(), [into @ u for u in truth.u])
    assert 1e-9 < error <= found.bound < 1e-2
    assert found.subspaces.measured == pytest.approx(error, rel=1e-3)
