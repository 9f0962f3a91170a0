"""The stages as a user composes them, replaces them and transforms them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import rvsd_jax as rv
from tests.truth import (
    Truth,
    distance,
    error,
    item,
    kronecker_form,
    noisy,
    normal,
    plant,
    relative,
    slope,
    worst,
)

DIMS = ((1, 1), (2, 3), (3, 2))
TRUTH = plant(0, DIMS, noise=1e-3)


def spectral(operators, count, key=None):
    adjoint = rv.adjoint_operator(operators, whiten=True)
    algebra = rv.null_space(adjoint, count, reduced=True)
    return rv.eigen_split(algebra, spaced=True, key=key)


def by_scipy(operators, count, key):
    adjoint = rv.adjoint_operator(operators)
    vectors = scipy.linalg.svd(adjoint.dense())[2][-count:].T
    return rv.eigen_split(rv.NullSpace.of(vectors, adjoint), key=key)


def rough(truth, size=0.05):
    rng = np.random.default_rng(0)
    return tuple([noisy(rng, x, size) for x in side] for side in (truth.u, truth.v))


def least_squares(truth, weights=1.0):
    """SciPy's minimum of ‖w_i (B_i − N Λ_i Z)‖ from the true bases: the U_j and the residual."""
    operators = truth.operators * np.reshape(weights, (-1, 1, 1))
    inside = scipy.linalg.block_diag(*(np.ones((v, u)) for u, v in DIMS))
    n, z = np.hstack(truth.v), np.linalg.inv(np.hstack(truth.u))
    start = np.concatenate([[n, z], np.linalg.inv(n) @ operators @ np.linalg.inv(z)])

    def misfit(x):
        n, z, *blocks = x.reshape(start.shape)
        return (n @ (inside * blocks) @ z - operators).ravel() / np.linalg.norm(operators)

    found = scipy.optimize.least_squares(
        misfit, start.ravel(), "cs", ftol=1e-15, xtol=1e-15, gtol=1e-15
    )
    u = np.linalg.inv(found.x.reshape(start.shape)[1])
    return np.split(u, [1, 3], axis=1), np.linalg.norm(found.fun)


def assert_same(a, b):
    for name in ("u_basis", "v_basis", "blocks", "u_labels", "residual", "floor", "gap", "status"):
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), rtol=1e-7, atol=1e-9)


def test_each_method_is_its_composed_stages():
    b = TRUTH.operators
    split = spectral(b, 3)
    assert_same(rv.refine(b, split), rv.decompose(b, 3))
    found = rv.decompose(b, 3, method="spectral")
    np.testing.assert_allclose(split.u_basis, found.u_basis, atol=1e-11)
    assert_same(rv.decompose(b, 3, method=spectral), found)


def test_refine_takes_any_bases_to_the_least_squares_fit():
    u, residual = least_squares(TRUTH)
    out = rv.refine(TRUTH.operators, rough(TRUTH))
    assert max(map(distance, out.u_subspaces(), u, strict=True)) < 1e-8
    assert relative(out.residual, residual) < 1e-9
    assert out.ok and out.floor < out.gap / 10


def test_refine_judges_the_data_and_not_the_start():
    def status(operators, start):
        with pytest.raises(rv.DecompositionError) as caught:
            rv.refine(operators, start)
        return caught.value.status

    unstructured = normal(np.random.default_rng(0), *TRUTH.operators.shape)
    assert status(unstructured, rough(TRUTH)) == rv.Status.TOO_NOISY
    assert status(unstructured, spectral(TRUTH.operators, 3)) == rv.Status.TOO_NOISY
    finer = plant(0, (1, (2, 3), (2, 1), 1))
    joined = [[*side[:2], np.hstack(side[2:])] for side in (finer.u, finer.v)]
    assert status(finer.operators, joined) == rv.Status.DEGENERATE
    with pytest.raises(ValueError, match="the bases fit"):
        rv.refine(TRUTH.operators[:, 1:], rough(TRUTH))
    with pytest.raises(ValueError, match="the pair"):
        rv.refine(TRUTH.operators, TRUTH.u)


def test_a_fit_that_runs_out_of_steps_says_so():
    with pytest.raises(rv.DecompositionError, match="raise max_steps") as caught:
        rv.refine(TRUTH.operators, rough(TRUTH, 0.01), max_steps=2)
    assert caught.value.status == rv.Status.NOT_CONVERGED


def test_tol_is_the_share_of_the_residual_at_which_the_fit_stops():
    u, residual = least_squares(TRUTH)
    out = rv.refine(TRUTH.operators, rough(TRUTH), tol=0.1)
    assert 1e-8 < max(map(distance, out.u_subspaces(), u, strict=True)) < residual
    exact = plant(0, DIMS)
    assert error(rv.refine(exact.operators, rough(exact), tol=0.1), exact) < 1e-12


def test_another_solver_s_null_space_goes_through_the_remaining_stages():
    b = TRUTH.operators
    vectors = np.linalg.svd(kronecker_form(b))[2][-3:]
    d, e = (np.triu(np.ones((3, 3))) @ vectors).reshape(3, 2, 6, 6).swapaxes(0, 1)
    split = rv.eigen_split(rv.NullSpace(d, e))
    errors = np.array(list(map(distance, split.u_subspaces(), TRUTH.u, strict=True)))
    np.testing.assert_allclose(rv.match_blocks(split, TRUTH.u).distances, errors, rtol=1e-8)
    assert 1 / 3 < rv.error_estimate(b, split).max() / errors.max() < 3
    own = rv.decompose(b, 3, method=by_scipy)
    assert own.ok and worst(own.u_subspaces(), split.u_subspaces()) < 1e-9


def test_an_own_method_is_judged_and_checked():
    wrong = rough(TRUTH, 3.0)
    assert not rv.decompose(TRUTH.operators, 3, method=lambda *_: wrong, check=False).ok
    with pytest.raises(ValueError, match="method must return"):
        rv.decompose(TRUTH.operators, 2, method=lambda *_: wrong)
    fitted = rv.decompose(TRUTH.operators, 3, method=lambda b, s, _: rv.refine(b, spectral(b, s)))
    assert relative(fitted.residual, least_squares(TRUTH)[1]) < 1e-9


def test_weights_give_the_weighted_fit_and_honest_error_bars():
    units = np.array([1, 1, 30, 1, 1.0])
    ratios = []
    for seed in range(40):
        truth = plant(seed, DIMS, kappa=3, noise=1e-5)
        truth = truth._replace(operators=truth.operators * units[:, None, None])
        out = rv.decompose(truth.operators, 3, weights=1 / units)
        ratios.append(
            rv.error_estimate(truth.operators, out).max() / worst(out.u_subspaces(), truth.u)
        )
    assert np.mean(np.abs(np.log2(ratios)) < 1) >= 0.9
    assert worst(out.u_subspaces(), least_squares(truth, 1 / units)[0]) < 1e-9
    assert relative(out.v_basis @ out.blocks, truth.operators @ out.u_basis) < 1e-4
    for bad in (units[1:], -units, np.nan * units):
        with pytest.raises(ValueError, match="weights must"):
            rv.decompose(truth.operators, 3, weights=bad)


def test_a_noisy_codomain_keeps_out_what_lies_across_it():
    rng, inner = np.random.default_rng(3), plant(3, (1, 2))
    into_v, across = np.split(scipy.linalg.orth(normal(rng, 5, 5)), [3], axis=1)
    operators = into_v @ inner.operators + across @ normal(rng, 5, 2, 3)
    out = rv.decompose(operators, 2, codomain=noisy(rng, into_v, 1e-8), method="spectral")
    assert error(out, Truth(operators, inner.u, [into_v @ v for v in inner.v])) < 1e-6


def _adjoint(b):
    return rv.adjoint_operator(b, whiten=True).gram()


def _null_space(b):
    rows = rv.null_space(rv.adjoint_operator(b), 2).rows
    return rows.T @ rows


def _eigen_split(pairs):
    return rv.eigen_split(rv.NullSpace(pairs[:2], pairs[2:])).u_projectors


SMALL = plant(0, (1, 2), m=4, kappa=3, noise=1e-3)
PAIRS = np.linalg.svd(kronecker_form(SMALL.operators))[2][-2:].reshape(2, 2, 3, 3).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("stage", "x"),
    [
        (_adjoint, SMALL.operators),
        (_null_space, SMALL.operators),
        (_eigen_split, PAIRS.reshape(4, 3, 3)),
        (lambda b: rv.refine(b, (SMALL.u, SMALL.v)).u_projectors, SMALL.operators),
    ],
    ids=["adjoint_operator", "null_space", "eigen_split", "refine"],
)
def test_each_stage_alone_under_vmap_and_grad(stage, x):
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda x: jnp.sum(jnp.sin(stage(x) + 1)))))
    batch = x + 1e-3 * normal(np.random.default_rng(1), 2, *x.shape)
    direction = normal(np.random.default_rng(2), *batch.shape)
    found = np.sum(both(batch)[1] * direction, axis=(1, 2, 3))
    assert relative(found, slope(lambda y: both(y)[0], batch, direction)) < 1e-6


@pytest.mark.parametrize(("dtype", "method"), [(np.float32, "refined"), (complex, "spectral")])
def test_large_problems_under_vmap(dtype, method):
    truths = [plant(seed, (4, 12, 17), noise=1e-4, dtype=dtype) for seed in range(3)]
    operators = np.array([truth.operators for truth in truths])
    operators[1] = np.nan
    out = jax.jit(jax.vmap(partial(rv.decompose, num_blocks=3, method=method)))(operators)
    assert out.ok.tolist() == [True, False, True] and out.u_basis.dtype == dtype
    assert max(error(item(out, k), truths[k]) for k in (0, 2)) < 2e-3
