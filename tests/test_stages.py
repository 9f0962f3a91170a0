import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import rvsd_jax as rv
from tests.truth import distance, kronecker_form, normal, plant, relative, slope, worst

DIMS = ((2, 3), (3, 2), (1, 1))


def test_adjoint_operator_is_the_kronecker_matrix():
    rng = np.random.default_rng(0)
    b, d, e, r = (normal(rng, *s, dtype=complex) for s in [(3, 4, 2), (2, 2), (4, 4), (3, 4, 2)])
    adjoint, matrix = rv.adjoint_operator(b), kronecker_form(b)
    assert adjoint.shape == matrix.shape
    np.testing.assert_allclose(adjoint.dense(), matrix)
    np.testing.assert_allclose(adjoint(d, e), b @ d - e @ b)
    np.testing.assert_allclose(np.append(*adjoint.transpose(r)), matrix.conj().T @ r.ravel())


@pytest.mark.parametrize("solver", ["dense", "iterative"])
def test_null_space_matches_a_full_svd(solver):
    for noise in (0, 1e-3):
        operators = plant(1, DIMS, noise=noise).operators
        space = rv.null_space(rv.adjoint_operator(operators), 3, solver=solver)
        basis = np.hstack([space.d.reshape(3, -1), space.e.reshape(3, -1)]).T
        assert distance(basis, np.linalg.svd(kronecker_form(operators))[2][-3:].T) < 1e-9
        np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-13)


def test_stages_compose_to_the_planted_blocks():
    truth = plant(2, DIMS)
    space = rv.null_space(rv.adjoint_operator(truth.operators), 3, solver="dense")
    split = rv.eigen_split(space, dims=DIMS)
    assert worst(np.split(split.u_basis, [2, 5], 1), truth.u) < 1e-11
    assert worst(np.split(split.v_basis, [3, 5], 1), truth.v) < 1e-11
    with pytest.raises(ValueError, match="the space has"):
        rv.eigen_split(space, dims=(3, 3))


@given(st.integers(0, 10**6), st.floats(-12, 0))
def test_distances_agree_with_scipy(seed, exponent):
    rng = np.random.default_rng(seed)
    a = normal(rng, 7, 3)
    b = (a + 10**exponent * normal(rng, 7, 3)) @ np.linalg.qr(normal(rng, 3, 3))[0]
    angles = scipy.linalg.subspace_angles(a, b)[::-1]
    np.testing.assert_allclose(rv.principal_angles(a, b), angles, rtol=1e-6, atol=1e-13)
    np.testing.assert_allclose(rv.subspace_distance(a, b), np.sin(angles[-1]), atol=1e-13)
    np.testing.assert_allclose(rv.squared_distance(a, b), np.sum(np.sin(angles) ** 2), atol=1e-13)


def test_distances_in_edge_cases():
    eye = np.eye(4)
    assert rv.subspace_distance(eye[:, :2], eye[:, :3]) == 1
    assert np.isnan(rv.subspace_distance(eye[:, [0, 0]], eye[:, :3]))
    np.testing.assert_allclose(jax.grad(rv.squared_distance)(eye[:, :2], eye[:, :2]), 0)
    with pytest.raises(ValueError, match="different spaces"):
        rv.subspace_distance(eye[:3, :1], eye[:, :1])


def test_distance_derivative_matches_finite_differences():
    a, b, direction = normal(np.random.default_rng(3), 3, 7, 3)
    expected = slope(lambda x: rv.subspace_distance(x, b), a, direction)
    found = jnp.vdot(jax.jit(jax.grad(rv.subspace_distance))(a, b), direction)
    assert relative(found, expected) < 1e-7


@given(st.permutations(range(3)), st.integers(0, 10**6))
def test_match_blocks_undoes_a_shuffle(order, seed):
    rng = np.random.default_rng(seed)
    true = list(normal(rng, 3, 8, 2))
    found = [true[j] + 1e-3 * normal(rng, 8, 2) for j in order]
    matching = rv.match_blocks(found, true)
    assert matching.order.tolist() == np.argsort(order).tolist()
    expected = [distance(found[k], true[j]) for j, k in enumerate(matching.order)]
    np.testing.assert_allclose(matching.distances, expected, rtol=1e-8)


@pytest.mark.parametrize("dims", [(1, 2, 3, 3), (1, 1, 1, 1, 1, 6), (2, 1, 2, 2, 2, 1, 2)], ids=str)
@given(seed=st.integers(0, 10**6))
def test_match_blocks_finds_the_best_pairing_of_poor_blocks_of_any_sizes(dims, seed):
    rng = np.random.default_rng(seed)
    true = [normal(rng, 14, d) for d in dims]
    found = [true[j] + normal(rng, *true[j].shape) for j in rng.permutation(len(dims))]
    apart = [[x @ np.linalg.pinv(x) - y @ np.linalg.pinv(y) for y in found] for x in true]
    cost = np.sum(np.square(apart), axis=(2, 3)) / 2
    best = scipy.optimize.linear_sum_assignment(cost)
    matching = rv.match_blocks(found, true)
    assert matching.order.tolist() == best[1].tolist()
    np.testing.assert_allclose(matching.squared, cost[best])
    np.testing.assert_allclose(matching.distances, np.linalg.norm(apart, 2, (2, 3))[best])


def test_planted_has_the_stated_noise_and_blocks():
    truth = rv.planted(jax.random.key(0), DIMS, 4, kappa=30, noise=1e-3)
    assert relative(truth.operators, truth.clean) == pytest.approx(1e-3)
    for u, v in zip(truth.u_subspaces(), truth.v_subspaces(), strict=True):
        assert relative(v @ v.T @ truth.clean @ u, truth.clean @ u) < 1e-12
    with pytest.raises(ValueError, match="kappa"):
        rv.planted(jax.random.key(0), DIMS, kappa=0.5)


def test_an_integer_seeds_a_key_and_a_stack_lists_bases():
    seeded, keyed = (rv.planted(key, (2, 2)) for key in (3, jax.random.key(3)))
    np.testing.assert_array_equal(seeded.operators, keyed.operators)
    found = rv.decompose(seeded.operators, 2, method="published", key=3)
    assert rv.match_blocks(found, np.stack(keyed.u_subspaces())).distances.max() < 1e-12
    with pytest.raises(ValueError, match="list or stack"):
        rv.match_blocks(found, keyed.u_basis)
