"""SVD, PCA and CUR where rounding matters: ties, extreme scales, graded and offset data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import rvsd_jax as rv
from tests.test_lowrank import with_values
from tests.truth import normal, relative, slope

WEIGHTS, DIRECTION = normal(np.random.default_rng(1), 2, 5, 6)


@pytest.mark.parametrize(("dtype", "change"), [(np.float32, 0), (np.float64, 4e-9)])
def test_a_derivative_leaves_tied_values_alone(dtype, change):
    a = with_values(np.ones(64), (64, 64)).astype(dtype)
    traced = jax.jit(lambda a: jax.jvp(lambda a: rv.svd(a, 64).s, [a], [a])[0])(a)
    np.testing.assert_allclose(traced, rv.svd(a, 64).s, rtol=change)


def test_the_untruncated_approximation_has_the_gradient_of_the_identity():
    def losses(a):
        rows, columns = rv.latent_factors(a, 5)
        weights = WEIGHTS.astype(a.dtype)
        return jnp.vdot(rv.svd(a, 5).approximation, weights), jnp.vdot(rows @ columns.T, weights)

    gradients = jax.jit(jax.jacrev(losses))
    for values in ([0.0], [1.0], [1, 1e-3, 1e-6, 1e-9], [2.0, 2, 1, 1, 1]):
        whole, factored = gradients(with_values(np.array(values), (5, 6)).astype(np.float32))
        assert relative(whole, WEIGHTS) < 1e-6
    assert relative(factored, WEIGHTS) < 1e-5


def test_second_derivatives_of_a_truncated_svd_at_ties_and_at_any_scale():
    def loss(a):
        found = rv.svd(a, 2)
        return found.s.sum() + jnp.vdot(found.approximation, WEIGHTS.astype(a.dtype))

    both = jax.jit(lambda a: jax.jvp(jax.grad(loss), [a], [DIRECTION.astype(a.dtype)]))
    for values in ([3.0, 2, 1, 0.5], [2.0, 2, 1, 1]):
        a = with_values(np.array(values), (5, 6))
        expected = slope(lambda x: both(x)[0], a, DIRECTION, 1e-3)
        for scale in (1, 1e-20, 1e20):
            product = np.asarray(both((a * scale).astype(np.float32))[1], float)
            assert relative(product * scale, expected) < 1e-4


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda a: (found := rv.svd(a, 2, check=False), found.u * found.s[None] @ found.vt),
        lambda a: (found := rv.pca(a, 2, mode="covariance"), found.inverse_transform(found.scores)),
        lambda a: (found := rv.cur(a, 2), found.approximation),
    ],
    ids=["svd", "pca", "cur"],
)
def test_masked_trials_leave_the_gradient_of_the_good_one(rebuild):
    good = with_values(np.array([4.0, 2, 1]), (5, 6))
    trials = np.array([good, good * np.nan, good * 0, np.ones_like(good)])

    @jax.jit
    @jax.value_and_grad
    def loss(t):
        found, rebuilt = jax.vmap(rebuild)(trials + t * DIRECTION[None])
        wanted = found.ok & (np.arange(4) < 2)
        return jnp.sum(jnp.where(wanted, jnp.einsum("tij,ij->t", rebuilt, WEIGHTS), 0))

    assert relative(loss(0.0)[1], slope(lambda t: loss(t)[0], 0.0, 1.0)) < 1e-6


def variances(x):
    """Pivoted QR and QR iteration keep the relative accuracy of graded columns."""
    x = np.asarray(x, float) - np.asarray(x[0], float)
    triangle = scipy.linalg.qr(x - x.mean(axis=0), mode="economic", pivoting=True)[1]
    return scipy.linalg.svd(triangle, compute_uv=False, lapack_driver="gesvd") ** 2 / (len(x) - 1)


def table(seed, rows=200):
    rng = np.random.default_rng(seed)
    return normal(rng, rows, 5) @ (np.eye(5) + 0.2 * normal(rng, 5, 5))


traced_pca = jax.jit(lambda x: rv.pca(x, 5).explained_variance)


@given(seed=st.integers(0, 999), units=st.lists(st.integers(-3, 9), min_size=5, max_size=5))
def test_pca_resolves_columns_in_any_units_in_float32(seed, units):
    x = (table(seed) + 1e6) * 10.0 ** np.array(units)
    with jax.enable_x64(False):
        for rows in (x, x[:8]):
            found = rv.pca(rows.tolist(), 5)
            np.testing.assert_allclose(found.explained_variance, variances(rows), rtol=3e-3)
        scores = np.asarray(rv.pca(x, 5).transform(x, whiten=True))
        np.testing.assert_allclose(scores.T @ scores / 199, np.eye(5), atol=3e-3)
        single = (x - x[0]).astype(np.float32)
        np.testing.assert_allclose(traced_pca(single), variances(single), rtol=3e-3)


def test_pca_with_x64_off_keeps_small_differences_of_large_columns():
    x = table(0)
    x[:, 0] = 1.7e9 + 3e7 * x[:, 0]
    x[:, 1] += x[:, 0]
    counts = np.round(30 * table(1) + 1.7e9).astype(np.int32)
    with jax.enable_x64(False):
        for given_as, rows in ((x, x), (jnp.asarray(counts), counts)):
            found = rv.pca(given_as, 5).explained_variance
            np.testing.assert_allclose(found, variances(rows), rtol=1e-3)
        stamped = np.where(abs(table(2)) > 1, table(2), 0) + [1.7e9, 0, 0, 0, 0]
        found = rv.pca(scipy.sparse.csr_array(stamped), 5)
        np.testing.assert_allclose(np.var(found.scores, 0, ddof=1), variances(stamped), rtol=1e-4)
        assert abs(np.mean(found.scores, axis=0)).max() < 1e-4


def test_pca_turns_to_the_covariance_when_an_svd_loses_columns(monkeypatch):
    x = np.where(abs(table(2)) > 1, table(2), 0) * [1, 3, 1e9, 2, 1]
    with jax.enable_x64(False):
        found = rv.pca(scipy.sparse.csr_array(x), 5)
        np.testing.assert_allclose(found.explained_variance, variances(x), rtol=1e-4)
        monkeypatch.setattr("rvsd_jax.lowrank.pca._MOST_COLUMNS", 4)
        with pytest.raises(ValueError, match="differ too much in scale"):
            rv.pca(scipy.sparse.csr_array(x), 5)


def test_whitening_does_not_amplify_rounding():
    x = table(0)
    x[:, 3], x[:, 4] = x[:, 0] + x[:, 1], 0.1
    scores = rv.pca((x + 1000).astype(np.float32), 5).transform(x + 1000, whiten=True)
    np.testing.assert_allclose(np.cov(scores.T), np.diag([1, 1, 1, 0, 0]), atol=1e-3)


@pytest.mark.parametrize(("dtype", "floor"), [(np.float32, 1e-3), (np.float64, 1e-7)])
def test_more_rank_never_makes_cur_much_worse(dtype, floor):
    points = np.linspace(0, 1, 30)
    apart = points[:, None] - points[None, :]
    for a in (np.exp(-4 * apart**2), scipy.linalg.hilbert(30), 1 / (1 + apart**2)):
        a = a.astype(dtype)
        errors = [relative(rv.cur(a, rank).approximation, a) for rank in (6, 16)]
        assert errors[1] < min(2 * errors[0], floor)


def test_pca_of_times_in_nanoseconds():
    steps = np.random.default_rng(0).integers(-1000, 1000, (50, 3))
    found = rv.pca(steps + 17 * 10**17, 3)
    np.testing.assert_allclose(found.explained_variance, variances(steps), rtol=1e-12)
    assert relative(found.scores @ found.components, steps - steps.mean(axis=0)) < 1e-8


@pytest.mark.parametrize("given_as", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("offset", [1_700_000_000_123_456_789, -(2**62) - 12_345, 1e15 + 0.5])
def test_pca_scores_in_float32_keep_every_digit_of_the_mean(offset, given_as):
    steps = np.round(100 * table(0)).astype(np.int64)
    with jax.enable_x64(False):
        found = rv.pca(given_as(steps + offset), 5)
        assert relative(found.scores @ found.components, steps - steps.mean(axis=0)) < 1e-5


@pytest.mark.parametrize("scale", [1e-22, 1e20])
def test_pca_refuses_variances_that_the_dtype_cannot_hold(scale):
    x = np.random.default_rng(0).normal(size=(50, 3))
    with pytest.raises(ValueError, match="cannot hold the variance"):
        rv.pca(np.float32(x * scale), 3)
    loadings = np.asarray(rv.pca(np.float32(x * scale), 3, check=False).loadings, float) / scale
    assert relative(loadings @ loadings.T, np.cov(x.T)) < 1e-5
