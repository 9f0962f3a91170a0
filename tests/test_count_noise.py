"""The search for a count under noise, on operators that are few, many, small or unequal."""

import numpy as np
import pytest
import scipy.linalg

import rvsd_jax as rv
from tests.test_count_rules import KINDS, gaussian, hidden, search, sizes
from tests.truth import conditioned, noisy, normal


def covariances(rng, m, dims):
    factors = [normal(rng, m, d, 3 * d) for d in dims]
    return [x @ x.mT / x.shape[2] for x in factors]


@pytest.mark.parametrize(("kind", "noise"), [("orthogonal", 0.05), ("similarity", 0.01)])
def test_one_common_eigenvector_is_found_under_noise(kind, noise):
    rng = np.random.default_rng(0)
    for size in (3, 5, 7):
        assert sizes(hidden(rng, kind, gaussian(rng, (1, size)), noise)[0], kind) == (1, size)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_two_channels_are_separated_under_noise(kind):
    rng = np.random.default_rng(0)
    for _ in range(4):
        assert sizes(hidden(rng, kind, gaussian(rng, (1, 1), m=6), 1e-3)[0], kind) == (1, 1)


def test_more_covariances_than_entries():
    rng = np.random.default_rng(0)
    for _ in range(3):
        b = hidden(rng, "congruence", covariances(rng, 50, (1, 2, 3)), 0.01)[0]
        assert sizes((b + b.mT) / 2, "congruence") == (1, 2, 3)


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_noise_that_came_before_a_large_change_of_units(kind):
    rng = np.random.default_rng(0)
    units = np.where(np.arange(9) == 4, 1e6, 1)
    left = units[:, None] ** (1 if kind == "congruence" else -1)
    for _ in range(3):
        assert sizes(left * hidden(rng, kind, gaussian(rng), 1e-4)[0] * units, kind) == (2, 3, 4)


def test_markov_chains_are_not_cut_along_their_stationary_vectors():
    rng = np.random.default_rng(0)
    for _ in range(4):
        chains = [rng.dirichlet(np.ones(d), (5, d)) for d in (3, 4)]
        assert sizes(hidden(rng, "similarity", chains, 1e-3)[0], "similarity") == (3, 4)


def test_blocks_that_only_two_strong_matrices_show_are_not_called_one_block():
    rng = np.random.default_rng(0)
    norms, outcomes = np.reshape([10, 5, 1, 0.2], (4, 1, 1)), []
    for _ in range(3):
        blocks = zip(*covariances(rng, 4, (5, 6)), strict=True)
        mixing = conditioned(rng, 11, 4)
        clean = norms * (mixing @ [scipy.linalg.block_diag(*x) for x in blocks] @ mixing.T)
        b = noisy(rng, clean, 0.014)
        out = rv.block_diagonalize((b + b.mT) / 2, "congruence", check=False)
        outcomes.append(out.sizes if out.ok else None)
    assert set(outcomes) <= {(5, 6), None}


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_noise_of_the_whole_stack_serves_as_tol(kind):
    rng = np.random.default_rng(0)
    clean = hidden(rng, kind, gaussian(rng))[0] * np.reshape([1, 1, 2, 4, 8], (5, 1, 1))
    b = noisy(rng, clean, 1e-4)
    assert sizes(b, kind, tol=1e-4) == (2, 3, 4)
    assert len(search(b, kind, tol=1e-6).sizes) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_is_not_cut_at_its_weakest_bond(kind):
    rng = np.random.default_rng(1)
    chain = np.triu(np.tril(normal(rng, 5, 11, 11), 1), -1)
    assert len(search(hidden(rng, kind, [chain])[0], kind).sizes) == 1


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("noise", [1e-6, 0.03])
def test_a_dead_channel_hides_no_noisy_block(kind, noise):
    rng = np.random.default_rng(0)
    b = hidden(rng, "orthogonal", gaussian(rng, (9, 12)), noise)[0]
    assert sizes(np.pad(b + b.mT, ((0, 0), (1, 0), (1, 0))), kind) == (1, 9, 12)
