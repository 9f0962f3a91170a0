"""Clustering with a wrong count, and with points that belong to no subspace."""

import numpy as np
import pytest

import rvsd_jax as rv
from tests.truth import misclassified, noisy, normal, subspaces, worst


@pytest.mark.parametrize(
    ("dims", "offset", "noise"),
    [((3,), 0, 0), ((3,), 0, 1e-6), ((2,), 1, 0.05), ((1, 2), 0, 1e-3), ((1, 1), 1, 1e-2)],
)
def test_two_clusters_on_one_subspace_are_refused(dims, offset, noise):
    x = noisy(np.random.default_rng(1), subspaces(0, dims, 7, offset=offset)[0], noise)
    assert rv.cluster_subspaces(x, len(dims), affine=bool(offset)).dims == dims
    with pytest.raises(rv.DecompositionError, match="number of clusters"):
        rv.cluster_subspaces(x, len(dims) + 1, affine=bool(offset))


def test_subspaces_that_differ_by_more_than_the_noise_are_two():
    rng = np.random.default_rng(0)
    plane = normal(rng, 2, 6)
    planes = plane, plane + 0.01 * normal(rng, 2, 6)
    x = noisy(rng, np.vstack([normal(rng, 40, 2) @ each for each in planes]), 1e-5)
    assert worst(rv.cluster_subspaces(x, 2).bases, [each.T for each in planes]) < 1e-4


@pytest.mark.parametrize(
    ("each", "strays", "size", "noise"),
    [(40, 1, 1, 0), (40, 1, 0.05, 1e-4), (40, 1, 1e4, 1e-3), (40, 4, 1, 1e-3), (12, 1, 1, 1e-3)],
)
def test_stray_points_leave_the_subspaces_as_they_are(each, strays, size, noise):
    rng = np.random.default_rng(1)
    x, labels, bases = subspaces(0, (2, 3), 20, each)
    found = rv.cluster_subspaces(
        np.vstack([noisy(rng, x, noise), size * normal(rng, strays, 20)]), 2
    )
    assert found.dims == (2, 3)
    assert worst(found.bases, bases) < 5 * noise + 1e-10
    assert misclassified(found.labels[:-strays], labels) == 0


def test_an_absurd_count_of_clusters_is_refused():
    with pytest.raises(ValueError, match="at most 200"):
        rv.cluster_subspaces(normal(np.random.default_rng(0), 5000, 3), 2000)
