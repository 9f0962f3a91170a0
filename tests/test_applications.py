from itertools import permutations, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

import rvsd_jax as rv
from tests.truth import misclassified, noisy, normal, relative, slope, subspaces, worst


@pytest.mark.parametrize(("dims", "n", "count"), [((2,) * 7, 6, 7), ((1, 2, 3), 8, None)])
def test_clustering_is_exact_without_noise(dims, n, count):
    x, labels, bases = subspaces(0, dims, n)
    found = rv.cluster_subspaces(x, count)
    assert misclassified(found.labels, labels) == 0
    assert worst(found.bases, bases) < 1e-10
    assert not found.offsets.any()
    np.testing.assert_array_equal(found.predict(2 * x), found.labels)


@given(st.integers(0, 10**6))
def test_clustering_of_noisy_affine_subspaces(seed):
    x, labels, bases = subspaces(seed, (1, 2, 2), 9, offset=1)
    found = rv.cluster_subspaces(noisy(np.random.default_rng(seed), x, 1e-3), 3)
    assert misclassified(found.labels, labels) == 0
    assert worst(found.bases, bases) < 1e-2


def test_clustering_refuses_a_blob():
    with pytest.raises(rv.DecompositionError, match="no clear split"):
        rv.cluster_subspaces(normal(np.random.default_rng(0), 300, 6), 3)


def test_algebraic_clustering_of_dependent_planes_under_grad():
    x, labels, bases = subspaces(1, (2, 2, 2), 4, each=15)

    def loss(x):
        found = rv.cluster_subspaces(x, dims=(2, 2, 2), polish=False)
        return sum(jnp.sum(jnp.sin(b @ b.T)) for b in found.bases), found

    both, direction = (
        jax.jit(jax.value_and_grad(loss, has_aux=True)),
        np.sin(np.arange(x.size)).reshape(x.shape),
    )
    (_, found), gradient = both(x)
    assert misclassified(found.labels, labels) == 0
    assert worst(found.bases, bases) < 1e-9
    assert (
        relative(jnp.vdot(gradient, direction), slope(lambda y: both(y)[0][0], x, direction, 1e-7))
        < 1e-5
    )
    assert not both(subspaces(1, (2, 2, 2), 3, each=15)[0] @ np.eye(3, 4))[0][1].ok


def test_motion_sequences(data):
    archive = np.load(data / "motion" / "hopkins_half.npz")
    errors = []
    for name in [x.removesuffix(".points") for x in archive if x.endswith(".points")][::8]:
        labels = np.unique(archive[f"{name}.labels"], return_inverse=True)[1]
        found = rv.cluster_subspaces(archive[f"{name}.points"], labels.max() + 1)
        errors.append(misclassified(found.labels, labels))
    assert np.mean(errors) <= 0.005


def test_cp_of_order_five_beyond_a_side_with_gaps():
    tensorly = pytest.importorskip("tensorly")
    rng = np.random.default_rng(0)
    factors = [normal(rng, 3, 4, dtype=complex) for _ in range(5)]
    tensor = tensorly.cp_to_tensor((None, factors))
    found = rv.cp(np.where(rng.random(tensor.shape) < 0.05, np.nan, tensor), 4)
    assert relative(tensorly.cp_to_tensor(jax.device_get(found)), tensor) < 1e-10
    assert worst(found.factors[4].T[:, :, None], factors[4].T[:, :, None]) < 1e-8
    with pytest.raises(ValueError, match="no flattening"):
        rv.cp(tensor, 10)


def test_symmetric_cp_with_its_gradient_and_failures():
    a, direction = np.split(normal(np.random.default_rng(1), 4, 18), [2], axis=1)

    def loss(tensor):
        found = rv.cp(tensor, 2, symmetric=True)
        return jnp.sum(jnp.sin(found.factors[0])) + jnp.sum(found.weights**2), found

    both = jax.jit(jax.value_and_grad(loss, has_aux=True))
    tensor = np.einsum("r,ir,jr,kr->ijk", [1, -2], a, a, a)
    assert relative(both(tensor)[0][1].approximation, tensor) < 1e-13
    direction = sum(direction.reshape(4, 4, 4).transpose(p) for p in permutations(range(3)))
    x = tensor + 1e-3 * direction[::-1, ::-1, ::-1]
    assert (
        relative(jnp.vdot(both(x)[1], direction), slope(lambda y: both(y)[0][0], x, direction))
        < 1e-6
    )
    assert both(np.ones((4, 4, 4)))[0][1].status == rv.Status.RANK_DEFICIENT
    assert both(0 * tensor)[0][1].status == rv.Status.ZERO
    assert both(np.einsum("ir,jr,kr->ijk", a, a[::-1], a))[0][1].status == rv.Status.TOO_NOISY


@pytest.mark.parametrize("ranks", [(2, 3), ((2, 3), (3, 2))])
def test_block_terms_recover_each_term(ranks):
    rng, terms = np.random.default_rng(2), []
    for rank in ranks:
        core = (
            normal(rng, *rank, 4)
            if np.iterable(rank)
            else np.eye(rank)[:, :, None] * normal(rng, 4)
        )
        terms.append(
            np.einsum(
                "ia,jb,abk->ijk", normal(rng, 7, len(core)), normal(rng, 6, core.shape[1]), core
            )
        )
    found = rv.block_terms(noisy(rng, sum(terms), 1e-6), ranks)
    assert found.residual < 1e-6
    assert max(map(relative, found.terms, terms, strict=True)) < 1e-4


def test_amino_acids(data, rvsd):
    path = data / "tensors" / "claus.mat"
    assert rvsd("cp", path, "--out", "out.npz", "--plot", "factors.png")[0] == 0
    found = np.load("out.npz")
    assert found["residual"] <= 0.02505
    correlations = np.corrcoef(found["factor_0"].T, scipy.io.loadmat(path)["y"].T)[:3, 3:]
    assert np.abs(correlations).max(axis=0).min() >= 0.998


@pytest.mark.parametrize("model", ["spherical", "zero_mean"])
def test_mixtures_are_exact_on_exact_moments(model):
    rng, weights = np.random.default_rng(3), np.array([0.5, 0.3, 0.2])
    means, roots = normal(rng, 3, 5), np.array([1, 0.5, 2])[:, None, None] * np.eye(5)
    if model == "zero_mean":
        means, roots = 0 * means, normal(rng, 3, 5, 5)
    # Four Gauss–Hermite nodes on each axis reproduce every moment up to order 7.
    nodes, masses = (
        np.array(list(product(x, repeat=5))) for x in np.polynomial.hermite_e.hermegauss(4)
    )
    x = np.vstack([mean + nodes @ root.T for mean, root in zip(means, roots, strict=True)])
    found = rv.gaussian_mixture(
        x, 3, model=model, weights=np.kron(weights, masses.prod(axis=1)), polish=False
    )
    np.testing.assert_allclose(found.weights, weights, atol=1e-9)
    np.testing.assert_allclose(found.means, means, atol=1e-9)
    np.testing.assert_allclose(found.covariances, roots @ roots.mT, atol=1e-8)


@pytest.mark.parametrize("spread", [0, 2])
def test_mixtures_reach_the_likelihood_of_restarted_em(spread):
    rng = np.random.default_rng(4)
    x = np.vstack(
        [normal(rng, 1500, 6) @ normal(rng, 6, 6) + spread * normal(rng, 6) for _ in range(3)]
    )
    found, peer = rv.gaussian_mixture(x, 3), GaussianMixture(3, n_init=5, random_state=0).fit(x)
    assert found.log_likelihood >= peer.score(x) - 1e-4
    densities = [
        scipy.stats.multivariate_normal(m, c).pdf(x)
        for m, c in zip(found.means, found.covariances, strict=True)
    ]
    assert float(found.log_likelihood) == pytest.approx(
        np.log(np.asarray(found.weights) @ densities).mean()
    )
    with pytest.raises(rv.DecompositionError, match="NaN"):
        rv.gaussian_mixture(x * np.nan, 3)
