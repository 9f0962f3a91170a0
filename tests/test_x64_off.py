"""Every public function under JAX's default, x64 off, against the right values.

Where a function takes data, these include float64 and integers beyond 2³¹, as NumPy makes them.
"""

import inspect
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
import sklearn.decomposition

import rvsd_jax as rv
from rvsd_jax import estimators
from tests import truth
from tests.test_certificate import transcription
from tests.truth import kronecker_form, misclassified, noisy, normal, relative, worst

DIMS = (1, 2)
PLANTED = truth.plant(0, DIMS, kappa=3)
NOISY = noisy(np.random.default_rng(0), PLANTED.operators, 1e-3)


@pytest.fixture(scope="module", autouse=True)
def x64_off():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def large(a):
    """As integers, most of which do not fit in 32 bits."""
    return np.round(np.asarray(a) * 1e12).astype(np.int64)


def test_every_public_function_is_called_here():
    source = Path(__file__).read_text(encoding="utf-8")
    public = {f"rv.{x}" for x in rv.__all__ if not inspect.isclass(getattr(rv, x))}
    public |= {f"estimators.{x}" for x in estimators.__all__}
    assert public - set(re.findall(r"\b((?:rv|estimators)\.\w+)\(", source)) == set()


@pytest.mark.parametrize("count", [2, None])
def test_decompose(count):
    found = rv.decompose(large(PLANTED.operators), count)
    assert found.u_basis.dtype == np.float32
    assert truth.error(found, PLANTED) < 1e-5


def test_error_bars():
    found = rv.decompose(large(NOISY), 2)
    matching = rv.match_blocks(found, [large(u) for u in PLANTED.u])
    error = worst(found.u_subspaces(), PLANTED.u)
    assert matching.distances.max() == pytest.approx(error, rel=1e-2)
    assert error / 4 < rv.error_estimate(large(NOISY), found).max() < 4 * error


def test_stages():
    adjoint = rv.adjoint_operator(large(PLANTED.operators))
    assert relative(adjoint.dense(), 1e12 * kronecker_form(PLANTED.operators)) < 1e-6
    split = rv.eigen_split(rv.null_space(adjoint, 2), dims=DIMS)
    assert worst(np.split(split.u_basis, [1], axis=1), PLANTED.u) < 1e-4
    assert truth.error(rv.refine(large(PLANTED.operators), split), PLANTED) < 1e-5


def test_distances(rng):
    a, b = large(normal(rng, 2, 5, 2))
    angles = scipy.linalg.subspace_angles(a, b)[::-1]
    assert relative(rv.principal_angles(a, b), angles) < 1e-5
    assert relative(rv.subspace_distance(a, b), np.sin(angles[-1])) < 1e-5
    assert relative(rv.squared_distance(a, b), np.sum(np.sin(angles) ** 2)) < 1e-5


def test_models():
    made = rv.planted(jax.random.key(0), DIMS, kappa=3, noise=1e-3)
    assert relative(made.operators, made.clean) == pytest.approx(1e-3, rel=1e-2)
    error = worst(rv.decompose(made.operators, 2).u_subspaces(), made.u_subspaces())
    assert error / 4 < rv.cramer_rao_error(made).max() < 4 * error
    for model in (made, rv.smoothed(jax.random.key(0), (2, 2), smoothing=0.1)):
        for u, v in zip(model.u_subspaces(), model.v_subspaces(), strict=True):
            image = np.asarray(model.clean) @ np.asarray(u)
            assert relative(np.asarray(v) @ np.asarray(v).T @ image, image) < 1e-5


def test_bounds():
    found = rv.error_bound(large(PLANTED.operators), large(NOISY), 2)
    clean, perturbed = kronecker_form(PLANTED.operators), kronecker_form(NOISY)
    assert relative(found.sigma, 1e12 * np.linalg.svd(clean, compute_uv=False)[-3]) < 1e-3
    assert relative(found.operator.measured, 1e12 * np.linalg.norm(clean - perturbed, 2)) < 1e-3
    error = worst(found.result.u_subspaces(), PLANTED.u)
    assert relative(found.subspaces.measured, error) < 1e-2 and error < found.bound
    gap = np.linalg.svd(perturbed, compute_uv=False)[-3] * 3**0.5 / np.linalg.norm(NOISY)
    assert relative(rv.spectral_gap(large(NOISY), 2, method="published"), gap) < 1e-3
    found = rv.eigenvector_bound(large(np.diag([1, 2, 4])), large(0.01 * np.eye(3)))
    assert found.applies and found.gap == pytest.approx(1e12, rel=1e-5)
    assert found.values.measured == pytest.approx(1e10, rel=1e-3)
    found = rv.null_space_bound(large([[1, 0], [0, 0]]), large([[1, 0.01], [0, 0]]), 1)
    assert found.applies and found.distance.measured == pytest.approx(0.01, rel=1e-3)


def test_certificates():
    bases = PLANTED.u, PLANTED.v
    found = rv.certify(large(NOISY), bases, 1e-3)
    ahead = rv.a_priori_bound(large(PLANTED.operators), bases, 1e-3)
    assert found.bound.dtype == np.float32 and found.applies and ahead.applies
    expected = transcription(NOISY, *bases, 1e-3 / 0.999 * np.linalg.norm(NOISY))[1]
    assert np.all((expected < found.bound) & (found.bound < 1.1 * expected))


def test_sensitivity():
    def projectors(b):
        """For orthogonal blocks, those of the published method to first order."""
        d = np.linalg.svd(kronecker_form(b))[2][-2:, :9].reshape(2, 3, 3)
        element = max((x - np.trace(x) / 3 * np.eye(3) for x in d), key=np.linalg.norm)
        values, vectors = np.linalg.eig(element)
        alone = np.argmax(np.abs(values))
        line, normal_to_plane = vectors[:, alone].real, np.linalg.inv(vectors)[alone].real
        pairs = (np.outer(x, x) / (x @ x) for x in (line, normal_to_plane))
        return np.ravel(list(pairs)) / 2**0.5

    b, options = truth.plant(0, DIMS, kappa=1).operators, {"method": "published"}
    steps = 1e-6 * np.eye(b.size).reshape(-1, *b.shape)
    jacobian = np.array([projectors(b + x) - projectors(b - x) for x in steps]).T / 2e-6
    norm = np.linalg.norm(jacobian, 2)
    assert relative(rv.sensitivity(large(b), 2, **options).condition_number, norm / 1e12) < 1e-3
    entries = rv.sensitivity_map(large(b), 2, **options).entries.ravel()
    assert relative(entries, np.linalg.norm(jacobian, axis=0) / 1e12) < 1e-3
    found = rv.worst_perturbation(large(b), 2, noise=1e-3, steps=3, **options)
    assert relative(found.distance, 1e-3 * np.linalg.norm(b) * norm) < 0.05


def test_block_diagonalize(rng):
    turn = np.linalg.qr(normal(rng, 5, 5))[0]
    blocks = [scipy.linalg.block_diag(normal(rng, 2, 2), normal(rng, 3, 3)) for _ in range(4)]
    matrices = large(turn @ np.array(blocks) @ turn.T)
    for given_as in (matrices, [scipy.sparse.csr_array(x) for x in matrices]):
        found = rv.block_diagonalize(given_as)
        assert found.sizes == (2, 3)
        assert worst(np.split(found.basis, [2], axis=1), np.split(turn, [2], axis=1)) < 1e-5
        assert abs(found.transform(given_as)[:, :2, 2:]).max() < 1e-5 * abs(matrices).max()


def test_clustering():
    x, labels, bases = truth.subspaces(0, (1, 2), 5)
    found = rv.cluster_subspaces(large(x), 2)
    assert worst(found.bases, bases) < 1e-5
    assert misclassified(found.predict(large(x)), labels) == 0
    assert misclassified(estimators.SubspaceClustering(2).fit_predict(large(x)), labels) == 0


def test_the_operators_of_a_clustering():
    model = rv.planted_subspaces(0, dims=(1, 2), n=4)
    made = rv.clustering_operators(large(model.points), (1, 2))
    out = rv.decompose(made.operators, dims=made.dims, domain=made.domain, codomain=made.codomain)
    assert worst(made.recover(out), model.bases) < 1e-3


def test_source_separation(rng):
    mixing = normal(rng, 2, 2)
    x = large(rng.laplace(size=(5000, 2)) @ mixing.T)
    found = rv.separate_sources(x, (1, 1))
    assert worst(np.asarray(found.mixing).T[:, :, None], mixing.T[:, :, None]) < 0.1
    assert relative(estimators.SourceSeparation((1, 1)).fit_transform(x), found.sources) < 1e-3


def test_tensors(rng):
    factors = normal(rng, 3, 4, 2)
    tensor = large(np.einsum("ia,ja,ka->ijk", *factors))
    hidden = rng.random(tensor.shape) < 0.1
    found = rv.cp(np.ma.array(np.where(hidden, 0, tensor), mask=hidden), 2)
    assert relative(found.approximation, tensor) < 1e-4
    assert worst(found.factors[0].T[:, :, None], factors[0].T[:, :, None]) < 1e-4
    term = 1e12 * np.einsum("i,j,k->ijk", *factors[:, :, 0])
    assert min(relative(x, term) for x in rv.block_terms(tensor, (1, 1)).terms) < 1e-4


def test_mixtures(rng):
    labels = (np.arange(300) < 100).astype(int)
    x = normal(rng, 300, 2) + 1000 * np.eye(2)[labels] + 1e8
    found = rv.gaussian_mixture(x, 2)
    assert misclassified(found.predict(x), labels) == 0
    np.testing.assert_allclose(found.weights, [2 / 3, 1 / 3], rtol=1e-4)
    assert relative(found.covariances[0], np.cov(x[100:].T)) < 0.2
    assert misclassified(estimators.GaussianMixture(2).fit_predict(x), labels) == 0


def test_the_operators_of_tensors_and_mixtures():
    terms, mixed = rv.planted_tensor(0, (4, 4, 4), 2), rv.planted_mixture(0, 2, 2, 300)
    made = rv.tensor_operators(large(terms.tensor), 2)
    assert worst([made.codomain], [np.linalg.qr(terms.factors[0])[0]]) < 1e-5
    near, far = (rv.mixture_operators(np.asarray(mixed.samples, float) + x, 2) for x in (0, 1e8))
    assert relative(far.operators, near.operators) < 1e-4


def test_low_rank(rng):
    a = large(normal(rng, 12, 2) @ normal(rng, 2, 4))
    values = np.linalg.svd(a, compute_uv=False)
    for given_as in (a, scipy.sparse.csr_array(a)):
        assert relative(rv.svd(given_as, 2).s, values[:2]) < 1e-5
        assert relative(rv.cur(given_as, 2).approximation, a) < 1e-5
    rows, columns = rv.latent_factors(a, 2)
    assert relative(rows @ columns.T, a) < 1e-5
    assert rv.effective_rank(a) == 2
    assert np.linalg.matrix_rank(estimators.CUR(2).fit_transform(a)) == 2


def test_pca(rng):
    x = np.round(normal(rng, 50, 3) * [3e4, 10, 3]).astype(np.int64)
    peer = sklearn.decomposition.PCA(3, svd_solver="full").fit(x)
    found = rv.pca(x + 10**12, 3)
    np.testing.assert_allclose(found.explained_variance, peer.explained_variance_, rtol=1e-4)
    for scores in (found.scores, estimators.PCA(3).fit_transform(x + 10**12)):
        assert max(map(relative, scores.T, peer.transform(x).T, strict=True)) < 1e-3


def shifted(key, shift=0.0):
    return {"value": shift + jax.random.uniform(key)}


def test_sweeps(tmp_path):
    config = {"trials": 50, "grid": {"shift": [0, 10]}}
    rv.run_sweep(config, tmp_path / "out", model=shifted, progress=False)
    rows = rv.load_sweep(tmp_path / "out").trials.to_pylist()
    assert len(rows) == 100
    assert scipy.stats.kstest([x["value"] - x["shift"] for x in rows], "uniform").pvalue > 1e-3
    rebuilt = rv.rebuild_trial(rows[-1], model=shifted).values["value"]
    assert float(rebuilt) == pytest.approx(rows[-1]["value"])


def test_connect():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    program = (
        f"import jax, rvsd_jax as rv; rv.connect({address!r}, 1, 0); "
        "assert jax.distributed.is_initialized() and jax.numpy.ones(1).dtype == 'float32'"
    )
    environment = os.environ | {"JAX_ENABLE_X64": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)
