import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import rvsd_jax as rv
from tests.truth import conditioned, error, noisy, normal, plant, relative, slope


def symmetric(rng, dims, m=5, noise=0.0):
    q = conditioned(rng, sum(dims), 1)
    b = np.array([scipy.linalg.block_diag(*(normal(rng, d, d) for d in dims)) for _ in range(m)])
    b = noisy(rng, q @ b @ q.T, noise)
    return b + b.mT


def repeated(rng, kind, noise):
    """Three copies of a real block, another, two of complex type, two quaternions, two zeros."""

    def blocks():
        (twin, x, y), (a, b, c, d) = normal(rng, 3, 2, 2), normal(rng, 4)
        pair = np.block([[x, -y], [y, x]])
        four = np.array([[a, -b, -c, -d], [b, a, -d, c], [c, d, a, -b], [d, -c, b, a]])
        return scipy.linalg.block_diag(
            twin, twin, twin, normal(rng, 3, 3), pair, pair, four, four, 0, 0
        )

    right = conditioned(rng, 27, 1 if kind == "orthogonal" else 10)
    left = {"congruence": right.T, "equivalence": conditioned(rng, 27, 10)}
    return noisy(
        rng, left.get(kind, np.linalg.inv(right)) @ [blocks() for _ in range(5)] @ right, noise
    )


@pytest.mark.parametrize("noise", [0, 1e-6])
@pytest.mark.parametrize("kind", ["orthogonal", "similarity", "congruence", "equivalence"])
def test_repeated_blocks_are_split_grouped_and_aligned(kind, noise):
    b = repeated(np.random.default_rng(0), kind, noise)
    if kind == "equivalence":
        out = rv.decompose(b)
        (u, v), labels = out.aligned_bases, np.asarray(out.u_labels)
        full = np.linalg.solve(v, b @ u)
    else:
        out = rv.block_diagonalize(b, kind)
        full, labels = np.asarray(out.transform(b)), np.asarray(out.labels)
    assert np.bincount(labels).tolist() == [1, 1, 2, 2, 2, 3, 4, 4, 4, 4]
    assert out.classes.tolist() == [0, 0, 1, 1, 1, 2, 3, 3, 4, 4]
    firsts = [out.classes.tolist().index(group) for group in out.classes]
    expected = [
        scipy.linalg.block_diag(*(x[labels == j][:, labels == j] for j in firsts)) for x in full
    ]
    assert relative(full, expected) < 1e-10 + 300 * noise


def test_complex_input_splits_further():
    b = repeated(np.random.default_rng(1), "orthogonal", 0)
    out = rv.block_diagonalize(b + 0j)
    assert Counter(out.sizes) == {1: 2, 2: 11, 3: 1}
    np.testing.assert_allclose(out.basis.conj().T @ out.basis, np.eye(27), atol=1e-12)


@given(st.integers(0, 10**6), st.floats(-16, -2))
def test_count_and_noise_come_from_the_data(seed, exponent):
    truth = plant(seed, (2, 3, 4), noise=10**exponent)
    out = rv.decompose(truth.operators, method="spectral")
    assert out.sizes[:, 0].tolist() == [2, 3, 4]
    assert error(out, truth) < 1e-13 + 30 * 10**exponent
    assert 0.7 * 10**exponent < out.noise < 1e-13 + 10 * 10**exponent


def test_heavy_noise_and_no_structure():
    rng = np.random.default_rng(2)
    found = [
        rv.block_diagonalize(symmetric(rng, (3, 6, 9, 12), noise=0.1)).sizes for _ in range(30)
    ]
    assert found.count((3, 6, 9, 12)) >= 27
    for n in range(1, 12):
        assert rv.decompose(normal(rng, 5, n, n)).num_blocks == 1
        assert rv.block_diagonalize(symmetric(rng, (n,))).sizes == (n,)


def test_jordan_blocks_stay_whole():
    m, shift = conditioned(np.random.default_rng(3), 6, 5), np.diag([1, 1, 1, 0, 1.0], 1)
    b = m @ (shift + np.diag([1, 1, 1, 1, 3, 3])) @ np.linalg.inv(m)
    assert rv.block_diagonalize([b], "similarity").sizes == (2, 4)


def test_scales_sparsity_and_tolerance():
    rng = np.random.default_rng(4)
    b = symmetric(rng, (2, 3), m=2) * np.array([1e-200, 1e200])[:, None, None]
    for matrices in (b, [scipy.sparse.csr_array(x) for x in b]):
        assert rv.block_diagonalize(matrices).sizes == (2, 3)
    b = symmetric(rng, (2, 3), noise=1e-3)
    assert [rv.block_diagonalize(b, tol=x).sizes for x in (1e-2, 1e-6)] == [(2, 3), (5,)]
    assert rv.block_diagonalize(b, sizes=(3, 2)).labels.tolist() == [0, 0, 0, 1, 1]
    for bad, message in (
        (b * np.nan, "NaN"),
        (b[:, :3], "square"),
        ([b[0], b[0, :2, :2]], "one size"),
    ):
        with pytest.raises(ValueError, match=message):
            rv.block_diagonalize(bad)
    with pytest.raises(ValueError, match="give num_blocks"):
        jax.jit(rv.decompose)(b)


def test_known_sizes_under_jit_and_grad():
    rng = np.random.default_rng(5)
    b, direction = symmetric(rng, (2, 3), noise=1e-4), normal(rng, 5, 5, 5)

    def loss(x):
        out = rv.block_diagonalize(x, sizes=(2, 3))
        return jnp.sum(jnp.sin(out.basis[:, :2] @ out.basis[:, :2].T)), out

    both = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (_, out), gradient = both(b)
    assert out.residual < 2e-4
    np.testing.assert_allclose(out.basis.T @ out.basis, np.eye(5), atol=1e-13)
    assert (
        relative(jnp.vdot(gradient, direction), slope(lambda x: both(x)[0][0], b, direction)) < 1e-6
    )


def test_public_sets(data):
    rng = np.random.default_rng(6)
    for name, expected in json.loads((data / "blocks" / "expected.json").read_text()).items():
        if "uspower" not in name:
            b = np.load(data / "blocks" / f"{name}.npz")["B"]
            q = conditioned(rng, b.shape[1], 1)
            for matrices in (b, q.T @ b @ q):
                out = rv.block_diagonalize(matrices, expected["kind"])
                assert Counter(map(str, out.sizes)) == expected["real_sizes"], name


def test_command_reads_matrix_market_and_text(rvsd):
    b = symmetric(np.random.default_rng(7), (2, 3), m=3)
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(b[0]))
    np.savetxt("b.CSV", b[1], delimiter=";", header="My matrix", comments="")
    np.save("c.npy", b[2])
    status, out, _ = rvsd(
        "blockdiag", "a.mtx", "b.CSV", "c.npy", "--json", "--plot", "p.svg", "--out", "o.npz"
    )
    assert (status, json.loads(out)["sizes"]) == (0, [2, 3])
    basis = np.load("o.npz")["basis"]
    assert np.abs(basis[:, :2].T @ b @ basis[:, 2:]).max() < 1e-10
