import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.krylov import conjugate_gradients
from tests.truth import conditioned, normal, relative

qr, eigenvalue = jax.jit(lapack.qr), jax.jit(lapack.eigenvalue, static_argnums=1)


@pytest.mark.parametrize("dtype", [float, complex])
@given(seed=st.integers(0, 10**6), rank=st.integers(0, 31))
def test_qr_in_panels_is_orthonormal_at_any_rank(dtype, seed, rank):
    rng = np.random.default_rng(seed)
    a = normal(rng, 3001, rank, dtype=dtype) @ normal(rng, rank, 31, dtype=dtype)
    q, r = map(np.asarray, qr(a))
    np.testing.assert_allclose(q.conj().T @ q, np.eye(31), atol=1e-14)
    np.testing.assert_allclose(q @ np.triu(r), a, atol=1e-11)


@pytest.mark.parametrize("dtype", [float, complex])
@given(seed=st.integers(0, 10**6), exponent=st.integers(-30, 30))
def test_one_eigenvalue_agrees_with_numpy(dtype, seed, exponent):
    a = normal(np.random.default_rng(seed), 20, 17, dtype=dtype)
    a = a @ a.conj().T * 10.0**exponent
    true = np.linalg.eigvalsh(a)
    for index in (3, -1):
        assert abs(eigenvalue(a, index) - true[index]) < 1e-14 * true[-1]


def test_conjugate_gradients_stops_each_solve_of_a_batch_on_its_own():
    rng = np.random.default_rng(0)
    roots = np.stack([conditioned(rng, 12, kappa) for kappa in (1.5, 30, np.e)])
    matrices, b = roots @ roots.mT, normal(rng, 3, 12)
    b[2] = np.nan

    @standard_promotion
    def solve(a, b):
        return conjugate_gradients(lambda x: a @ x, b, rtol=1e-4, max_steps=99)

    x, remaining = map(np.asarray, jax.vmap(solve)(matrices, b))
    for k in range(2):
        assert 0 < remaining[k] < 1e-4
        assert relative(matrices[k] @ x[k], b[k]) == pytest.approx(remaining[k], rel=1e-3)
    assert relative(x[0], solve(matrices[0], b[0])[0]) < 1e-13
    assert np.isnan(remaining[2])
