"""The operators of tensors and mixtures: their truth, their inverse map, and their use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import rvsd_jax as rv
from tests.truth import normal, relative, slope, worst


def lines(factor):
    return np.asarray(factor).T[:, :, None]


def off_diagonal(instance):
    """The share of the clean operators that the true bases leave off the diagonal."""
    blocks = np.linalg.pinv(instance.v_basis) @ np.asarray(instance.clean) @ instance.u_basis
    return relative(np.asarray(blocks) * np.eye(instance.num_blocks), blocks)


def test_the_true_blocks_of_a_complex_tensor_of_order_four_map_back_to_its_terms():
    truth = rv.planted_tensor(0, (2, 3, 2, 4), 3, smoothing=0.5, dtype=complex)
    assert off_diagonal(truth.instance()) < 1e-12
    made = rv.tensor_operators(truth.tensor, 3)
    assert worst([made.domain], [scipy.linalg.orth(truth.instance().u_basis)]) < 1e-12
    factors = made.recover(truth.instance())
    assert relative(np.einsum("ir,jr,kr,lr->ijkl", *factors), truth.clean) < 1e-12
    with pytest.raises(ValueError, match="bases fit"):
        made.recover(rv.Blocks.from_subspaces(lines(np.eye(3)), lines(np.eye(3))))


def test_smoothing_and_noise_have_the_sizes_asked_for():
    for smoothing in (1e-3, 1e-1):
        truth = rv.planted_tensor(0, (400, 3, 3), 2, smoothing=smoothing, noise=0.01)
        angle = scipy.linalg.subspace_angles(*lines(truth.factors[0]))[0]
        assert angle == pytest.approx(2**0.5 * smoothing, rel=0.2)
        assert relative(truth.tensor, truth.clean) == pytest.approx(0.01)
    with pytest.raises(ValueError, match="cosine"):
        rv.planted_tensor(0, (3, 3, 3), 2, cosine=1.5)


def test_cp_runs_an_own_method_on_the_operators_and_keeps_its_decomposition():
    def jennrich(operators, count, key):
        first, second = np.asarray(operators[:2])
        u = scipy.linalg.eig(first, second)[1].real
        return lines(u), lines(first @ u)

    truth = rv.planted_tensor(0, (4, 3, 3), 2, noise=1e-8)
    found = rv.cp(truth.tensor, 2, method=jennrich, polish=False)
    assert found.start == "decomposition"
    assert 0 < rv.match_blocks(found.decomposition, truth.instance()).distances.max() < 1e-5
    assert worst(lines(found.factors[0]), lines(found.decomposition.v_basis)) < 1e-12
    assert worst(lines(found.factors[2]), lines(truth.factors[2])) < 1e-5


@pytest.mark.parametrize("model", ["spherical", "zero_mean"])
def test_a_mixtures_clean_operators_are_those_of_its_exact_moments(model):
    truth = rv.planted_mixture(1, 2, 4, 512, model=model, smoothing=2.0)
    # Four Gauss–Hermite nodes on each axis reproduce every moment up to order 7.
    nodes, masses = (
        np.stack(np.meshgrid(*[x] * 4), -1).reshape(-1, 4)
        for x in np.polynomial.hermite_e.hermegauss(4)
    )
    roots = np.linalg.cholesky(truth.covariances)
    x = np.vstack(np.asarray(truth.means)[:, None] + nodes @ roots.mT)
    made = rv.mixture_operators(x, 2, model=model, weights=np.kron(truth.weights, masses.prod(1)))
    components = rv.Components(truth.weights, truth.means, truth.covariances)
    exact = made.instance(components)
    assert relative(exact.operators, exact.clean) < 1e-7
    assert off_diagonal(exact) < 1e-12
    for found, true in zip(made.recover(exact), components, strict=True):
        np.testing.assert_allclose(found, true, atol=1e-7)
    assert 1e-3 < relative(truth.instance().operators, exact.clean) < 0.5


def test_the_operators_have_derivatives_in_the_data():
    def loss(tensor, samples):
        made, mixed = rv.tensor_operators(tensor, 2), rv.mixture_operators(samples, 2)
        return jnp.sum(jnp.sin(made.domain @ made.domain.T)) + jnp.sum(jnp.sin(mixed.operators))

    both = jax.jit(jax.value_and_grad(lambda x: loss(x[:9].reshape(4, 3, 3), x[9:])))
    x, direction = normal(np.random.default_rng(0), 2, 60, 4)
    x[30:] += 6
    found = jnp.vdot(both(x)[1], direction)
    assert relative(found, slope(lambda y: both(y)[0], x, direction)) < 1e-6
