import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.decomposition import PCA

import rvsd_jax as rv
from rvsd_jax.lowrank import moments
from tests.truth import distance, normal, relative, slope


def with_values(values, shape, seed=0, dtype=float):
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(normal(rng, n, len(values), dtype=dtype))[0] for n in shape)
    return u * values @ v.conj().T


@pytest.mark.parametrize("solver", ["exact", "krylov"])
@given(seed=st.integers(0, 999), decay=st.floats(0.01, 1), exponent=st.integers(-150, 150))
def test_svd_matches_the_planted_spectrum(solver, seed, decay, exponent):
    values = decay ** np.arange(60) * np.linspace(1, 0.9, 60)
    a = with_values(values, (60, 90), seed)
    u, s, vt = found = rv.svd(a * 10.0**exponent, 6, solver=solver)
    np.testing.assert_allclose(s / 10.0**exponent, values[:6], rtol=1e-5, atol=1e-13)
    error = np.linalg.norm(a - found.approximation / 10.0**exponent)
    assert error <= np.linalg.norm(values[6:]) * (1 + 1e-5) + 1e-13
    np.testing.assert_allclose([u.T @ u, vt @ vt.T], [np.eye(6)] * 2, atol=1e-12)


def test_krylov_handles_low_rank_and_says_when_it_fails():
    for rank in (0, 2):
        a = with_values(np.ones(rank), (60, 90))
        found = rv.svd(a, 6, solver="krylov")
        np.testing.assert_allclose(found.approximation, a, atol=1e-13)
        np.testing.assert_allclose(found.u.T @ found.u, np.eye(6), atol=1e-12)
    for solver in ("exact", "krylov"):
        with pytest.raises(ValueError, match="NaN"):
            rv.svd(a * np.nan, 6, solver=solver)
    flat = normal(np.random.default_rng(0), 300, 200)
    with pytest.raises(RuntimeError, match="flat"):
        rv.svd(flat, 2, max_steps=2)


def test_float32_resolves_a_flat_spectrum_far_below_the_top():
    a = normal(np.random.default_rng(0), 400, 100) + 100
    found = rv.svd(a.astype(np.float32), 5)
    np.testing.assert_allclose(found.s, np.linalg.svd(a)[1][:5], rtol=1e-4)


def test_sparse_and_matrix_free_input():
    a = scipy.sparse.random_array((70, 50), density=0.2, rng=0) * (1 + 0.5j)
    dense = a.toarray()
    free = rv.LinearMap(lambda x: jnp.asarray(dense) @ x, a.shape, complex)
    for given_as in (a, free, scipy.sparse.linalg.aslinearoperator(a)):
        np.testing.assert_allclose(rv.svd(given_as, 3).s, np.linalg.svd(dense)[1][:3], rtol=1e-6)


@pytest.mark.parametrize(("solver", "dtype"), [("exact", complex), ("krylov", float)])
def test_svd_derivatives_at_ties_and_low_rank(solver, dtype):
    weights, direction = normal(np.random.default_rng(1), 2, 50, 40, dtype=dtype)

    def loss(a):
        u, s, vt = rv.svd(a, 3, solver=solver, tol=1e-12)
        parts = u @ (u.conj().T @ weights.conj() ** 2) + weights**3 @ vt.conj().T @ vt
        parts += u @ jnp.diag(s).astype(dtype) @ vt
        return jnp.sum(parts * weights).real

    both = jax.jit(jax.value_and_grad(loss))
    for values in ([4, 3, 2, 1, 0.5], [2, 2, 2, 1, 1, 1], [3, 2, 2]):
        a = with_values(np.array(values), (50, 40), dtype=dtype)
        found = jnp.sum(both(a)[1] * direction).real
        assert relative(found, slope(lambda x: both(x)[0], a, direction)) < 1e-6


def test_latent_factors_and_effective_rank():
    a = with_values(np.array([9.0, 5, 4]), (60, 90))
    rows, columns = rv.latent_factors(a, 6, solver="exact")
    np.testing.assert_allclose(rows @ columns.T, a, atol=1e-13)
    np.testing.assert_allclose(np.sum(rows**2, axis=0)[:3], [9, 5, 4])
    a = a + 0.01 * normal(np.random.default_rng(0), 60, 90)
    assert [int(rv.effective_rank(a, rule)) for rule in ("energy", "gap", "noise")] == [3, 3, 3]
    assert rv.effective_rank(a, "energy", energy=0.8) == 2
    assert rv.effective_rank(a, "noise", noise=0.01) == 3


@pytest.mark.parametrize("mode", ["covariance", "svd"])
def test_pca_matches_scikit_learn_despite_a_huge_mean(mode):
    x = normal(np.random.default_rng(0), 200, 8) * np.arange(8, 0, -1) + 1e8
    peer, found = PCA(3, svd_solver="full").fit(x - 1e8), rv.pca(x, 3, mode=mode)
    np.testing.assert_allclose(found.components, peer.components_, atol=1e-9)
    np.testing.assert_allclose(found.explained_variance, peer.explained_variance_, rtol=1e-9)
    np.testing.assert_allclose(found.explained_variance_ratio, peer.explained_variance_ratio_)
    np.testing.assert_allclose(found.scores, peer.transform(x - 1e8), atol=1e-6)
    white = found.transform(x, whiten=True)
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=1e-8)
    rebuilt = found.inverse_transform(white, whiten=True) - 1e8
    np.testing.assert_allclose(rebuilt, peer.inverse_transform(found.scores), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_pca_of_many_rows_on_the_host_is_as_accurate_as_their_dtype(dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200_001, 12)).view(complex) * np.arange(6, 0, -1) + 50
    x = (x if dtype is np.complex128 else x.real).astype(dtype)
    true = np.linalg.eigvalsh(np.cov(x.T.astype(complex)))[:-4:-1]
    for rows in (x, np.asfortranarray(x), jnp.asarray(x)):
        found = rv.pca(rows, 3).explained_variance
        assert found.dtype == np.finfo(dtype).dtype
        np.testing.assert_allclose(found, true, rtol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [30, 150], ids=["at once", "in chunks"])
def test_pca_gradient(rows, monkeypatch):
    monkeypatch.setattr(moments, "CHUNK_ENTRIES", 64 * 5)
    monkeypatch.setattr(jax, "device_count", lambda: 1)  # Else traced rows might be sharded.
    x, direction = normal(np.random.default_rng(0), 2, rows, 5)

    def loss(x):
        found = rv.pca(x, 2)
        return jnp.sum(jnp.sin(found.scores)) + jnp.sum(found.loadings**3)

    both = jax.jit(jax.value_and_grad(loss))
    assert (
        relative(jnp.vdot(both(x)[1], direction), slope(lambda y: both(y)[0], x, direction)) < 1e-7
    )


def test_pca_of_sparse_and_streamed_data(tmp_path):
    sparse = scipy.sparse.random_array((900, 600), density=0.02, rng=0) * (1 / np.arange(1, 601))
    np.save(tmp_path / "x.npy", sparse.toarray())
    mapped, peer = np.load(tmp_path / "x.npy", mmap_mode="r"), PCA(2, svd_solver="full")
    scores = peer.fit_transform(sparse.toarray())
    for x, mode in ((sparse.tocsr(), "auto"), (mapped, "svd"), (mapped, "covariance")):
        found = rv.pca(x, 2, mode=mode, tol=1e-10)
        np.testing.assert_allclose(found.explained_variance_ratio, peer.explained_variance_ratio_)
        np.testing.assert_allclose(found.scores, scores, atol=1e-8)


@pytest.mark.parametrize("mode", ["covariance", "svd"])
def test_sharded_pca_never_gathers_the_rows(mode):
    x = with_values(0.7 ** np.arange(40), (1202, 40)) + 5
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",))
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    call = jax.jit(lambda x: rv.pca(x, 2, mode=mode, solver="krylov").components).lower(sharded)
    call = call.compile()
    assert distance(call(sharded).T, PCA(2).fit(x).components_.T) < 1e-4
    moves = re.findall(
        r"= (.*?) (all-\w+|all-to-all|collective-permute)(?:-start)?\(", call.as_text()
    )
    assert "all-reduce" in {kind for _, kind in moves}
    assert not [
        shape for shape, _ in moves if re.search(r"\[(601|1202),40\]|\[40,(601|1202)\]", shape)
    ]


@pytest.mark.parametrize("method", ["pivot", "leverage", "norm"])
def test_cur_takes_real_rows_and_columns_and_is_exact_at_low_rank(method):
    a = with_values(np.array([3.0, 2, 1]), (30, 20), dtype=complex)
    core = "intersection" if method == "norm" else "optimal"
    found = rv.cur(a, 3, num_rows=5, num_columns=4, method=method, core=core)
    np.testing.assert_array_equal(found.c, a[:, found.columns])
    np.testing.assert_array_equal(found.r, a[np.asarray(found.rows)])
    assert (len(set(found.rows.tolist())), len(set(found.columns.tolist()))) == (5, 4)
    assert relative(found.c @ found.u @ found.r, a) < 1e-12


def test_cur_keeps_sparse_input_sparse():
    a = scipy.sparse.random_array((40, 30), density=0.2, rng=0)
    found = rv.cur(a, 4)
    assert scipy.sparse.issparse(found.c) and scipy.sparse.issparse(found.r)
    c, r = a.toarray()[:, found.columns], a.toarray()[np.asarray(found.rows)]
    assert relative(found.approximation, c @ np.linalg.pinv(c) @ a @ np.linalg.pinv(r) @ r) < 1e-12


def test_faces(data):
    a = scipy.io.loadmat(data / "faces" / "ORL_32x32.mat")["fea"].astype(float)
    assert relative(rv.svd(a, 20).approximation, a) == pytest.approx(0.117348, abs=1e-6)
    assert relative(rv.cur(a, 20).approximation, a) <= 1.40 * 0.117348
