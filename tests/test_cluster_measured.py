"""Clustering of points that are only roughly on subspaces, and what it says about each part."""

import math

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from scipy.stats import multivariate_t
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.preprocessing import scale

import rvsd_jax as rv
from rvsd_jax.applications.clustering import constants, flats
from rvsd_jax.applications.clustering.decomposed import decompositions
from rvsd_jax.applications.clustering.graphs import Sample
from rvsd_jax.solvers.graph_spectrum import leading_eigenpairs
from tests.truth import misclassified, noisy, normal, subspaces


def test_digits_are_within_five_points_of_the_elastic_net():
    x, labels = load_digits(n_class=3, return_X_y=True)
    found = rv.cluster_subspaces(x, 3)
    assert misclassified(found.labels, labels) < 0.052 + 0.05
    assert found.start == "spectral"
    np.testing.assert_array_equal(found.predict(x), found.labels)


@pytest.mark.parametrize("columns", [np.eye(4), np.eye(4, 5), scipy.linalg.helmert(5)])
def test_iris_is_not_refused_even_with_a_constant_or_redundant_column(columns):
    x, labels = load_iris(return_X_y=True)
    found = rv.cluster_subspaces(x @ columns, 3)
    assert misclassified(found.labels, labels) < 0.033 + 0.05
    assert max(found.dims) < 4
    setosa = int(found.labels[0])
    assert found.overlap[setosa] < 0.01 < np.delete(found.overlap, setosa).min()


@pytest.mark.parametrize(("load", "classes"), [(load_wine, (0, 1, 2)), (load_digits, (3, 5, 8))])
def test_standardised_columns_neither_cross_at_the_origin_nor_set_rare_points_apart(load, classes):
    x, labels = load(return_X_y=True)
    kept = np.isin(labels, classes)
    assert misclassified(rv.cluster_subspaces(scale(x[kept]), 3).labels, labels[kept]) < 0.075


def test_forty_faces(data):
    faces = scipy.io.loadmat(data / "faces" / "ORL_32x32.mat")
    found = rv.cluster_subspaces(faces["fea"], 40)
    assert misclassified(found.labels, faces["gnd"].ravel() - 1) < 0.318 + 0.05


def test_noisy_subspaces_are_not_cut_where_they_cross():
    x, labels, _ = subspaces(3, (1, 1, 1), 4, each=60)
    found = rv.cluster_subspaces(noisy(np.random.default_rng(0), x, 0.15), 3)
    assert misclassified(found.labels, labels) < 0.15


def test_subspaces_wider_than_the_first_projection():
    x, labels, _ = subspaces(0, (15, 15), 60, each=70)
    found = rv.cluster_subspaces(noisy(np.random.default_rng(0), x, 0.2), 2)
    assert misclassified(found.labels, labels) == 0
    assert found.dims == (15, 15)


def test_points_beyond_the_sample(monkeypatch):
    monkeypatch.setattr(constants, "SAMPLE", 100)
    x, labels, _ = subspaces(0, (2, 3), 8, each=300)
    found = rv.cluster_subspaces(noisy(np.random.default_rng(0), x, 0.05), 2)
    assert misclassified(found.labels, labels) < 0.01


def test_each_uncertainty_is_the_size_of_its_error():
    ratios = []
    for seed in range(4):
        x, _, bases = subspaces(seed, (1, 3), 12, each=30)
        found = rv.cluster_subspaces(noisy(np.random.default_rng(seed), x, 0.05), dims=(1, 3))
        angles = map(scipy.linalg.subspace_angles, map(np.asarray, found.bases), bases, strict=True)
        ratios.append([np.linalg.norm(np.sin(x)) for x in angles] / np.asarray(found.uncertainty))
    assert 0.4 < np.min(ratios) <= np.max(ratios) < 2


@pytest.mark.parametrize("kind", ["cloud", "iris in a hyperplane"])
def test_with_no_count_no_gap_is_not_one_cluster(kind):
    x = normal(np.random.default_rng(0), 80, 5) if kind == "cloud" else load_iris().data[::2]
    with pytest.raises(rv.DecompositionError, match="was not given"):
        rv.cluster_subspaces(x @ np.eye(x.shape[1], 5))


def test_with_no_count_one_subspace_is_one_cluster():
    x = noisy(np.random.default_rng(0), subspaces(0, (2,), 5, each=60)[0], 0.01)
    assert rv.cluster_subspaces(x).dims == (2,)


@pytest.mark.parametrize(("rows", "n", "count"), [(2, 3, 2), (3, 1, 2), (5, 4, 5), (7, 2, None)])
def test_a_handful_of_repeated_points_gets_a_guess(rows, n, count):
    x = normal(np.random.default_rng(0), rows, n)
    for points in (x, np.repeat(x, 3, axis=0)):
        found = rv.cluster_subspaces(points, count, check=False)
        assert found.labels.shape == (len(points),)
        assert 0 <= np.min(found.uncertainty) <= np.max(found.uncertainty) <= 1


@pytest.mark.parametrize("size", [4, 12])
def test_each_point_is_judged_by_the_fit_to_the_others(size):
    y, labels = normal(np.random.default_rng(0), 2 * size, 5), np.arange(2 * size) // size
    found = flats.fit(y, labels)
    for j, others in enumerate([y[1:size], y[size:]]):
        apart = others - others.mean(axis=0)
        shape = apart.T @ apart / (size - 1) + found.floor * np.eye(5)
        density = multivariate_t(others.mean(axis=0), shape, constants.FREEDOM).logpdf(y[0])
        assert found.held_out[0, j] == pytest.approx(density + np.log(0.5))


def test_the_filter_finds_every_copy_of_a_repeated_eigenvalue():
    rng = np.random.default_rng(0)
    parts = [scipy.sparse.random_array((100, 100), density=0.06, rng=rng) for _ in range(4)]
    graph = scipy.sparse.block_diag([part + part.T for part in parts])
    scales = graph.sum(axis=1) ** -0.5
    walk = (graph * scales * scales[:, None]).tocsr()
    values, _ = leading_eigenpairs(walk, 5, rng)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(walk.toarray())[:-6:-1], atol=1e-4)


@pytest.mark.parametrize(("seed", "count"), [(0, 2), (1, 2), (2, None), (3, None)])
def test_the_decomposition_parts_a_noisy_cluster_from_a_clean_one(seed, count):
    x, labels, bases = subspaces(seed, (2, 3), 7, each=100)
    x[labels == 0] = noisy(np.random.default_rng(seed), x[labels == 0], 1e-3)
    found = rv.cluster_subspaces(x, count)
    assert found.start == "decomposition"
    assert found.decomposition.sizes.tolist() == [[3, 2], [6, 3]]
    assert misclassified(found.labels, labels) == 0
    assert scipy.linalg.subspace_angles(found.bases[1], bases[1]).max() < 1e-9


@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (1, 0), (2, 1), (3, 1)])
def test_the_count_does_not_depend_on_the_units_of_the_columns(seed, offset):
    x, labels, _ = subspaces(seed, (1, 2, 2), 8, each=60, offset=offset)
    x = noisy(np.random.default_rng(seed), x, 1e-3) * np.logspace(0, 4, 8)
    found = rv.cluster_subspaces(x)
    assert len(found.dims) == 3
    assert misclassified(found.labels, labels) < 0.02
    assert not rv.cluster_subspaces(x, 4, check=False).ok


@pytest.mark.parametrize("seed", range(4))
def test_a_spectrum_that_sinks_into_rounding_is_not_decomposed(seed):
    """An exact cluster keeps the powers of noisy ones from ever filling their space."""
    rng, dims, tried = np.random.default_rng(seed), (3, 1, 2), []
    x, labels, _ = subspaces(seed, dims, 8, each=90)
    x += normal(rng, *x.shape) * np.array([0, 5e-3, 1e-3])[labels, None]
    assert not list(decompositions(Sample.of(x), 3, None, lambda b, _: tried.append(b), rng))
    true_sizes = {sum(math.comb(d + k - 1, k) for d in dims) for k in range(2, 7)}
    assert {b.shape[2] for b in tried} <= true_sizes
    assert misclassified(rv.cluster_subspaces(x, 3).labels, labels) < 0.01
