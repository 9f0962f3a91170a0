from typing import get_args

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import rvsd_jax as rv
from rvsd_jax.core.options import Method
from tests.truth import Truth, conditioned, error, noisy, normal, plant, relative, worst

METHODS = get_args(Method)
RECTANGULAR = ((3, 4), (1, 1), (3, 2))


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 10**6), kappa=st.floats(1, 30), exponent=st.floats(-13, -6))
def test_error_follows_the_noise(method, seed, kappa, exponent):
    truth = plant(seed, RECTANGULAR, kappa=kappa, noise=10**exponent)
    out = rv.decompose(truth.operators, 3, method=method)
    assert out.sizes.tolist() == [[1, 1], [3, 2], [3, 4]]
    assert error(out, truth) < 30 * kappa**2 * 10**exponent


@pytest.mark.parametrize("method", METHODS)
def test_result_is_consistent_and_scale_free(method):
    operators = plant(0, RECTANGULAR, noise=1e-4).operators
    out = rv.decompose(operators, 3, method=method)
    rebuilt = out.v_basis @ out.blocks @ np.linalg.inv(out.u_basis)
    assert relative(rebuilt, operators) == pytest.approx(float(out.residual))
    np.testing.assert_allclose(out.u_projectors.sum(axis=0), np.eye(7), atol=1e-12)
    for basis in out.u_subspaces() + out.v_subspaces():
        np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-13)
    for scale in (1e100, 1e-100):
        scaled = rv.decompose(operators * scale, 3, method=method)
        np.testing.assert_allclose(scaled.u_basis, out.u_basis, atol=1e-9)
        assert relative(scaled.blocks / scale, out.blocks) < 1e-9


@pytest.mark.parametrize("method", ["published", "spectral"])
def test_solvers_agree(method):
    operators = plant(1, RECTANGULAR, noise=1e-4).operators
    dense = rv.decompose(operators, 3, method=method)
    iterative = rv.decompose(operators, 3, method=method, solver="iterative")
    assert worst(dense.u_subspaces(), iterative.u_subspaces()) < 1e-9


@pytest.mark.parametrize(
    ("dtype", "method"), [(np.float32, METHODS[-1]), (np.complex128, "published")]
)
def test_dtype_follows_the_input_and_dims_set_the_order(dtype, method):
    truth = plant(2, RECTANGULAR, dtype=dtype)
    out = rv.decompose(truth.operators, dims=RECTANGULAR, method=method)
    assert out.u_basis.dtype == out.blocks.dtype == dtype
    assert out.sizes.tolist() == [list(pair) for pair in RECTANGULAR]
    assert error(out, truth) < 1e4 * np.finfo(dtype).eps


def test_noisy_subspaces_of_larger_spaces():
    rng, inner = np.random.default_rng(3), plant(3, (2, 3), dtype=complex)
    into_u, into_v = (scipy.linalg.orth(normal(rng, n, 5, dtype=complex)) for n in (8, 11))
    operators = noisy(rng, into_v @ inner.operators @ into_u.conj().T, 1e-6)
    truth = Truth(operators, [into_u @ u for u in inner.u], [into_v @ v for v in inner.v])
    # U is given with noise, and V is left to be found.
    out = rv.decompose(operators, dims=(2, 3), domain=noisy(rng, into_u, 1e-6))
    assert error(out, truth) < 5e-5


def test_large_problems_with_unequal_or_many_blocks():
    truth = plant(4, (3, 9, 20, 31), m=6, noise=1e-4)
    out = rv.decompose(truth.operators, 4)
    assert out.sizes[:, 0].tolist() == [3, 9, 20, 31]
    assert error(out, truth) < 6e-4
    adjoint = rv.adjoint_operator(truth.operators, whiten=True)
    by_hand = rv.refine(
        truth.operators, rv.eigen_split(rv.null_space(adjoint, 4, solver="element"))
    )
    for name in ("u_basis", "v_basis", "blocks", "floor", "gap", "uncertainty"):
        assert relative(getattr(by_hand, name), getattr(out, name)) < 1e-7
    truth = plant(5, (1,) * 120, m=6, kappa=3)
    out = rv.decompose(truth.operators, 120, method="spectral")
    true = np.hstack(truth.u) / np.linalg.norm(np.hstack(truth.u), axis=0)
    np.testing.assert_allclose(np.abs(true.T @ out.u_basis).max(axis=1), 1, atol=1e-12)


def test_a_large_problem_bears_heavy_noise():
    """One element of the algebra gives an error of 1 here, so a restart must find all of it."""
    truth = plant(0, (3, 9, 20, 31), m=6, noise=0.05)
    assert error(rv.decompose(truth.operators, 4), truth) < 0.3


@pytest.mark.parametrize("coupling", [1, 1e-2, 0], ids=["wide", "narrow", "degenerate"])
def test_null_space_of_middling_size_whatever_the_gap(coupling):
    """At this size a matrix-free attempt comes first, and must know when to give way."""
    truth, rng = plant(8, (4, 5, 7), kappa=3, noise=1e-9), np.random.default_rng(8)
    u, v = np.hstack(truth.u), np.hstack(truth.v)
    blocks = np.linalg.inv(v) @ truth.operators @ u
    blocks[:, 9:12, 12:] *= coupling
    blocks[:, 12:, 9:12] *= coupling
    operators = noisy(rng, v @ blocks @ np.linalg.inv(u), 1e-9)
    if coupling:
        assert error(rv.decompose(operators, 3, method="spectral"), truth) < 1e-7
    else:
        assert failure(operators, 3, method="spectral") == rv.Status.DEGENERATE


def failure(operators, *args, **options):
    with pytest.raises(rv.DecompositionError) as caught:
        rv.decompose(operators, *args, **options)
    assert not caught.value.result.ok
    assert len(str(caught.value)) > 40
    return caught.value.status


@pytest.mark.parametrize("method", METHODS)
def test_failures_name_their_cause(method):
    def status(operators):
        return failure(operators, 3, method=method)

    good = plant(6, RECTANGULAR).operators
    for bad in (np.nan, np.inf):
        assert status(np.where(good == good.max(), bad, good)) == rv.Status.NOT_FINITE
    assert status(0 * good) == rv.Status.ZERO
    assert status(good * (np.arange(7) > 0)) == rv.Status.RANK_DEFICIENT
    for seed in range(4, 10):
        assert status(plant(seed, (1, 2, 2, 2)).operators) == rv.Status.DEGENERATE
    assert status(plant(6, (3, 4)).operators) == rv.Status.TOO_NOISY
    assert status(plant(6, RECTANGULAR, noise=2).operators) == rv.Status.TOO_NOISY
    rng = np.random.default_rng(6)
    twins = [
        scipy.linalg.block_diag(a, a, b)
        for a, b in zip(normal(rng, 5, 2, 2), normal(rng, 5, 3, 3), strict=True)
    ]
    assert status(np.array(twins)) == rv.Status.DEGENERATE


@pytest.mark.parametrize("method", ["published", "spectral"])
def test_multiples_of_one_matrix_have_no_blocks_of_their_own(method):
    rng = np.random.default_rng(0)
    for kappa in (1, 1, 3, 10):
        operators = normal(rng, 4, 1, 1) * conditioned(rng, 3, kappa)
        assert failure(operators, dims=(1, 2), method=method) == rv.Status.DEGENERATE


def test_blocks_along_the_axes_of_a_given_domain():
    operators = np.array([np.diag([2.0, 0]), np.diag([0, 3.0])])
    for axes in (np.eye(2), np.eye(2)[::-1]):
        out = rv.decompose(operators, 2, domain=axes, codomain=axes, method="spectral")
        assert out.residual < 1e-14


def test_large_problems_from_a_poor_start_and_their_failures():
    for seed in range(5, 12):
        truth = plant(seed, (5, 15, 20), m=3, kappa=1e4)
        assert error(rv.decompose(truth.operators, 3, method="spectral"), truth) < 1e-6
        rng = np.random.default_rng(seed)
        twins = [scipy.linalg.block_diag(a, a, normal(rng, 20, 20)) for a in normal(rng, 3, 10, 10)]
        twins = conditioned(rng, 40, 10) @ twins @ conditioned(rng, 40, 10)
        assert failure(twins, 3, method="spectral") == rv.Status.DEGENERATE
    drowned = plant(0, (5, 15, 20), m=3, noise=0.3).operators
    assert failure(drowned, 3, method="spectral") == rv.Status.TOO_NOISY


def test_wrong_sizes_are_reported():
    operators = plant(7, (1, 2, 4), dtype=np.float32).operators
    assert failure(operators, dims=RECTANGULAR) == rv.Status.WRONG_SIZES


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {"num_blocks": 2}, "shape"),
        ((3, 4, 4), {"num_blocks": 5}, "do not fit"),
        ((3, 4, 4), {"num_blocks": 2.0}, "plain integer"),
        ((3, 4, 4), {"num_blocks": (2, 2)}, "as dims="),
        ((3, 4, 4), {"dims": (3, 3)}, "add up"),
        ((3, 4, 4), {"dims": (2, 2), "num_blocks": 3}, "dims lists 2"),
        ((3, 4, 4), {"num_blocks": 2, "method": "best"}, "method must be"),
        ((3, 4, 4), {"num_blocks": 2, "domain": np.ones((3, 2))}, "domain must"),
        ((2, 900, 900), {"num_blocks": 2, "solver": "dense"}, "GiB"),
    ],
)
def test_bad_arguments_raise_before_any_work(shape, options, message):
    with pytest.raises(ValueError, match=message):
        rv.decompose(np.ones(shape), **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rv.decompose(x, 2),
        rv.decompose,
        rv.block_diagonalize,
        lambda x: rv.cp(x, 2),
        lambda x: rv.svd(x[0], 2),
        lambda x: rv.pca(x[0], 2),
        lambda x: rv.cur(x[0], 2),
        lambda x: rv.cluster_subspaces(x[0], 2),
        lambda x: rv.gaussian_mixture(x[0], 2),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_its_size(call):
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GiB"):
        call(np.broadcast_to(1.0, (3, 10**6, 10**6)))
