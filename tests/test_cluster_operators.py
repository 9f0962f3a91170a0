"""The reduction of subspace clustering to a decomposition, and the theory on it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import rvsd_jax as rv
from tests.truth import distance, misclassified, normal, relative, slope, worst

DIMS = (1, 2)


def planted(noise):
    return rv.planted_subspaces(jax.random.key(0), DIMS, 3, 12, smoothing=0.5, noise=noise)


def test_planted_subspaces_have_the_noise_and_the_smoothing_asked_for():
    truth = planted(1e-3)
    assert relative(truth.points, np.asarray(truth.clean)) == pytest.approx(1e-3)
    for j, basis in enumerate(truth.bases):
        assert distance(np.asarray(truth.clean)[np.asarray(truth.labels) == j].T, basis) < 1e-12
    near = [rv.planted_subspaces(0, DIMS, 3, 12, smoothing=x).bases for x in (1e-3, 1e-5)]
    first, second = (scipy.linalg.subspace_angles(*map(np.asarray, x))[0] for x in near)
    assert first / second == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("degree", [2, 3])
def test_the_operators_differentiate_the_powers_of_each_point(degree):
    truth = planted(0.0)
    made = truth.instance(degree)
    operators, identity = np.asarray(made.operators), np.eye(made.operators.shape[2])
    np.testing.assert_allclose((operators.mT @ operators).sum(axis=0), identity, atol=1e-14)
    assert distance(made.domain, made.u_basis) < 1e-12 > distance(made.codomain, made.v_basis)
    for u, v in zip(made.u_subspaces(), made.v_subspaces(), strict=True):
        assert distance(np.hstack(operators @ np.asarray(u)), v) < 1e-12
    # The line's block is the power of its direction a, whose derivatives are a_i times the next.
    sizes = np.linalg.norm(operators @ np.asarray(made.u_basis)[:, 0], axis=1)
    np.testing.assert_allclose(sizes, np.abs(truth.bases[0])[:, 0])


def test_the_bounds_hold_for_the_published_method_on_points():
    truth = planted(1e-9)
    made, ops = truth.instance(), rv.clustering_operators(truth.points, DIMS)
    spaces = {"domain": made.u_basis, "codomain": made.v_basis}
    noisy = {"perturbed_domain": ops.domain, "perturbed_codomain": ops.codomain}
    chain = rv.error_bound(made.clean, ops.operators, 2, **spaces, **noisy)
    error = worst(chain.result.u_subspaces(), made.u_subspaces())
    assert 1e-12 < error < chain.bound < 1e-3
    assert worst(ops.recover(chain.result), truth.bases) < 10 * error
    with pytest.raises(ValueError, match="sizes"):
        ops.recover(
            rv.Blocks.from_subspaces(
                *(np.split(x, [k], 1) for x, k in zip(spaces.values(), (2, 1), strict=True))
            )
        )


def test_the_gradient_of_the_traced_default_is_that_of_the_plain_one():
    truth, weights = planted(1e-8), normal(np.random.default_rng(0), 3, 3)

    def loss(x):
        found = rv.cluster_subspaces(x, dims=DIMS, affine=False)
        return sum(jnp.sum(jnp.sin(b @ b.T * weights)) for b in found.bases), found

    x, direction = np.asarray(truth.points), normal(np.random.default_rng(1), 24, 3)
    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(x)
    assert (
        relative(jnp.vdot(gradient, direction), slope(lambda y: loss(y)[0], x, direction, 1e-8))
        < 1e-6
    )
    for each in (found, loss(x)[1]):
        assert misclassified(each.labels, truth.labels) == 0
        assert each.start == "decomposition"
        assert each.decomposition.ok & (each.decomposition.num_blocks == 2)
    assert found.decomposition.sizes.tolist() == [[1, 1], [3, 2]]


def test_the_method_is_the_one_that_decomposes():
    truth, seen = planted(1e-8), []

    def method(operators, count, key):
        seen.append((operators.shape, count))
        return rv.decompose(operators, count, method="spectral")

    found = rv.cluster_subspaces(truth.points, 2, method=method)
    assert seen == [((3, 3, 4), 2)]
    assert misclassified(found.labels, truth.labels) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (partial(rv.clustering_operators, np.ones((9, 3)), (2, 2)), "room to be independent"),
        (partial(rv.clustering_operators, np.ones((3, 3)), DIMS), "at least 4 points"),
        (partial(rv.clustering_operators, np.ones((9, 3)), DIMS, 1), "at least 2"),
        (partial(rv.clustering_operators, np.ones((9, 3)), 2), "must list"),
        (partial(rv.clustering_operators, np.full((9, 3), np.nan), DIMS), "NaN"),
        (partial(rv.clustering_operators, np.ones((9, 9000)), DIMS), "GiB"),
        (partial(rv.planted_subspaces, 0, (3,), 3), "below 3"),
        (partial(rv.planted_subspaces, 0, DIMS, 3, noise=-1), "noise"),
        (partial(rv.cluster_subspaces, np.eye(3), 2, method="best"), "method"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
