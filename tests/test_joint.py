"""Blocks of given sizes, and source separation. Tests of one kind share a compiled function."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qndiag
from sklearn.base import clone
from sklearn.datasets import load_iris

import rvsd_jax as rv
from experiments import signals
from rvsd_jax.applications.joint.grouping import group_by_sizes, propose_sizes
from rvsd_jax.applications.joint.statistics import cumulant_slices
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.estimators import SourceSeparation
from tests.truth import conditioned, item, noisy, normal, relative, slope, worst

LABELS = np.array([0, 1, 1, 2])
INSIDE = LABELS[:, None] == LABELS
FORMS = [("similarity", "general"), ("congruence", "general"), ("congruence", "definite")]
SOURCES = 3, 2, 1, 1, 1


def blocks(rng, form, noise=0.0):
    x = normal(rng, 12, 4, 4, dtype=complex) * INSIDE
    if form == "definite":
        x = noisy(rng, x + 3 * np.eye(4), noise)
        return x @ x.mT.conj()
    if form == "triangular":
        x = np.triu(x)
    if form == "absent":  # Two sources are in too few matrices for a canonical frame to exist.
        x[2:, [0, 3], [0, 3]] = 0
    return noisy(rng, x, noise)


def hidden(kind, matrices, basis):
    inverse = np.linalg.inv(basis)
    return (basis if kind == "similarity" else inverse.T.conj()) @ matrices @ inverse


def error(found, true):
    return worst(*(np.split(np.asarray(x), [1, 3], axis=1) for x in (found, true)))


@cache
def compiled(kind):
    """The result, a loss and its gradient, in a batch whose other problem fails."""

    def loss(parts):
        out = rv.block_diagonalize(jax.lax.complex(*parts), kind, sizes=(1, 2, 1), check=False)
        return jnp.sum(jnp.sin(out.basis.real + 2 * out.basis.imag)) + out.residual**2, out

    both = jax.jit(jax.vmap(jax.value_and_grad(loss, has_aux=True)))

    def call(b):
        (value, out), slopes = item(both(np.array([[b.real, b.imag], [b.real * np.nan] * 2])), 0)
        return out, value, slopes[0] + 1j * slopes[1]

    return call


@pytest.mark.parametrize(
    ("kind", "form"), [*FORMS, ("similarity", "triangular"), ("congruence", "absent")]
)
@pytest.mark.parametrize("kappa", [3, 300])
def test_exact_blocks_are_found_to_rounding(kind, form, kappa):
    rng = np.random.default_rng(0)
    for _ in range(5):
        basis = conditioned(rng, 4, kappa, complex)
        out = compiled(kind)(hidden(kind, blocks(rng, form), basis))[0]
        assert out.ok and error(out.basis, basis) < 1e-13 * kappa


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_the_answer_depends_on_neither_the_mixing_nor_the_scales(kind, form):
    rng = np.random.default_rng(1)
    for noise in (0.01, 0.3, 3):
        b, basis = blocks(rng, form, noise), conditioned(rng, 4, 1e3, complex)
        scales = 10 ** rng.uniform(-100, 100, (len(b), 1, 1))
        plain, mixed = (compiled(kind)(x)[0] for x in (b, hidden(kind, b, basis) * scales))
        assert plain.ok and mixed.ok
        assert error(np.linalg.solve(basis, mixed.basis), plain.basis) < 1e-6


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_gradients_match_finite_differences(kind, form):
    rng, call = np.random.default_rng(2), compiled(kind)
    for noise in (0, 0.1):
        b = hidden(kind, blocks(rng, form, noise), conditioned(rng, 4, 3, complex))
        change = normal(rng, *b.shape, dtype=complex) * abs(b).mean()
        expected = slope(lambda x: call(x)[1], b, change, step=1e-4)
        assert relative(np.vdot(call(b)[2], change).real, expected) < 1e-5


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_uncertainty_is_about_the_error(kind, form):
    rng, ratios = np.random.default_rng(3), []
    for _ in range(20):
        out = compiled(kind)(blocks(rng, form, 0.02))[0]
        ratios.append(out.uncertainty.max() / error(out.basis, np.eye(4)))
    assert 0.5 < np.median(ratios) < 2


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_equivalent_blocks_are_refused_or_uncertain(kind, form):
    rng = np.random.default_rng(4)
    b, basis = blocks(rng, form), conditioned(rng, 4, 3, complex)
    b[:, 3, 3] = b[:, 0, 0]
    assert compiled(kind)(hidden(kind, b, basis))[0].status == rv.Status.DEGENERATE
    out = compiled(kind)(hidden(kind, noisy(rng, b, 1e-4), basis))[0]
    assert out.uncertainty[1] < 1e-3 and out.uncertainty[[0, 2]].min() > 0.1


def test_collapse_is_refused():
    rng = np.random.default_rng(5)
    b, basis = blocks(rng, "general"), conditioned(rng, 4, 3, complex)
    one_way = b + np.triu(normal(rng, *b.shape)) * ~INSIDE
    for kind, bad in (("similarity", one_way), ("congruence", b * [1, 1, 1, 0])):
        assert compiled(kind)(hidden(kind, bad, basis))[0].status == rv.Status.RANK_DEFICIENT


def test_measured_covariances_fit_as_well_as_by_qndiag(data):
    eeg = np.load(data / "signals" / "eeg_cov.npz")["covariances"]
    iris = load_iris()
    classes = np.array([np.cov(iris.data[iris.target == k].T) for k in range(3)])
    for c in (eeg, classes):
        n = c.shape[1]
        mixing = conditioned(np.random.default_rng(0), n, 100)
        plain, mixed = (
            rv.block_diagonalize(x, "congruence", sizes=(1,) * n)
            for x in (c, mixing @ c @ mixing.T)
        )
        basis = np.asarray(plain.basis)
        theirs = signals.pham_criterion(c, qndiag.qndiag(c, max_iter=300)[0].T)
        assert signals.pham_criterion(c, basis) < 1.001 * theirs
        gains = np.linalg.solve(basis, mixing.T @ np.asarray(mixed.basis))
        np.testing.assert_allclose(abs(gains), np.eye(n), atol=1e-6)
        np.testing.assert_allclose(np.diag(basis.T @ c.mean(axis=0) @ basis), 1)


def test_six_voices_in_seven_channels(data):
    voices = np.load(data / "signals" / "speech6.npz")["sources"].T
    voices, mixing = voices / voices.std(axis=0), normal(np.random.default_rng(0), 7, 6)
    x = voices @ mixing.T + 5
    out = rv.separate_sources(x, 6, statistic="segments")
    assert signals.amari_index(np.asarray(out.unmixing) @ mixing) < 0.006
    np.testing.assert_allclose(np.asarray(out.sources @ out.mixing.T) + x.mean(axis=0), x)
    np.testing.assert_allclose(out.transform(x[:5]), out.sources[:5])


@pytest.mark.parametrize(
    ("statistic", "draw"), [("cumulants", signals.heavy_tailed), ("lags", signals.filtered)]
)
def test_multidimensional_sources_beat_the_best_grouping_of_jade_and_sobi(statistic, draw):
    rng = np.random.default_rng(6)
    for _ in range(3):
        true, mixing = draw(rng, SOURCES, 10_000), normal(rng, 8, 8)
        x = true @ mixing.T
        out, unmixed = (rv.separate_sources(y, SOURCES, statistic=statistic) for y in (x, true))
        gains, peer = np.asarray(out.unmixing) @ mixing, signals.jade_or_sobi(x, statistic) @ mixing
        found = signals.interference(gains, true, SOURCES)
        assert found < signals.interference(peer, true, SOURCES, regroup=True)
        assert abs(found - signals.interference(np.asarray(unmixed.unmixing), true, SOURCES)) < 1e-7


def test_the_transformer_proposes_sizes_and_refuses_dependent_channels():
    rng = np.random.default_rng(7)
    x = signals.heavy_tailed(rng, SOURCES, 10_000) @ normal(rng, 8, 8)
    model = clone(SourceSeparation(random_state=0)).fit(x)
    assert model.sizes_ == SOURCES
    np.testing.assert_allclose(np.cov(model.transform(x).T, bias=True), np.eye(8), atol=1e-10)
    np.testing.assert_allclose(model.inverse_transform(model.transform(x)), x, atol=1e-10)
    for bad, message in (
        (x - x.mean(axis=1, keepdims=True), "fewer independent channels"),
        (x * [0, 1, 1, 1, 1, 1, 1, 1] + 0.1, "fewer independent channels"),
        (x * np.nan, "NaN"),
    ):
        with pytest.raises(rv.DecompositionError, match=message):
            rv.separate_sources(bad, SOURCES)
    for bad, options, message in (
        (x[:8], {}, "samples go in rows"),
        (x, {"sizes": 9}, "8 channel"),
        (x, {"statistic": "segments", "count": 2000}, "from 2 to 1250"),
        (x[0], {}, "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            rv.separate_sources(bad, **options)


def test_cumulants_of_complex_sources_are_diagonal():
    # A full factorial design is exactly independent. Neither factor is circular.
    a, b = np.meshgrid(*normal(np.random.default_rng(0), 2, 7, dtype=complex))
    slices = np.asarray(jax.jit(standard_promotion(cumulant_slices))(np.c_[a.ravel(), b.ravel()]))
    assert (abs(slices) > 1e-12).sum() == 2 and abs(slices[[0, 2], [0, 1], [0, 1]]).min() > 1e-3


def test_groups_follow_the_couplings():
    rng = np.random.default_rng(8)
    labels = rng.permutation([0, 0, 0, 1, 1, 2, 3])
    chance = rng.uniform(1, 2, (13, 7, 7))
    chance += chance.mT
    coupling = (chance[0] + 50 * (labels[:, None] == labels)) * (1 - np.eye(7))
    order = jax.jit(standard_promotion(group_by_sizes), static_argnums=1)(coupling, (1, 3, 1, 2))
    assert labels[np.asarray(order)][[1, 2, 3, 5, 6]].tolist() == [0, 0, 0, 1, 1]
    assert propose_sizes(chance[0], chance[1:]) == (1,) * 7
    for strength in (1, 100):  # All pairs of measured signals may be coupled beyond chance.
        assert propose_sizes(strength * coupling, chance[1:]) == (3, 2, 1, 1)
