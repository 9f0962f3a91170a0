"""Every container gives the same numbers, whether x64 is on or off."""

from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

import rvsd_jax as rv
from rvsd_jax import estimators
from rvsd_jax.linalg.inputs import as_inexact, double_precision

TABLE = np.array([[5, 0], [0, 2], [0, 0]]) * 10**9


def frame(*dtypes):
    return lambda a: pytest.importorskip("pandas").DataFrame(a).astype(dict(enumerate(dtypes)))


CONTAINERS = {
    "int64": np.array,
    "uint64": lambda a: a.astype(np.uint64),
    "big-endian integers": lambda a: a.astype(">i8"),
    "big-endian floats": lambda a: a.astype(">f8"),
    "long double": lambda a: a.astype(np.longdouble),
    "list": np.ndarray.tolist,
    "tuple of rows": tuple,
    "decimals": lambda a: [[Decimal(x), Fraction(y)] for x, y in a.tolist()],
    "nothing masked": np.ma.masked_invalid,
    "SciPy array": scipy.sparse.csr_array,
    "SciPy matrix": scipy.sparse.lil_matrix,
    "BCOO": lambda a: sparse.BCOO.fromdense(a.astype(float), nse=4),
    "batched BCOO": lambda a: sparse.BCOO.fromdense(a.astype(float), n_batch=1),
    "BCSR": lambda a: sparse.BCSR.fromdense(a.astype(float)),
    "DataFrame": frame(int, float),
    "nullable DataFrame": frame("Int64", "Float64"),
    "Arrow DataFrame": frame("int64[pyarrow]", "category"),
}


@pytest.fixture(autouse=True)
def x64_off():
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(container):
    a = CONTAINERS[container](TABLE)
    np.testing.assert_allclose(double_precision(a), TABLE, rtol=1e-7)
    np.testing.assert_allclose(rv.svd(a, 2).s, [5e9, 2e9], rtol=1e-6)
    assert rv.subspace_distance(a, np.eye(3, 2)) < 1e-6


def test_a_table_keeps_the_digits_of_long_integers_or_is_refused():
    small = np.array([[1, 0], [-1, 0], [0, 0]])
    for dtype in ("int64", "Int64"):
        found = rv.pca(frame(dtype, dtype)(small + [10**18, 0]), 1)
        np.testing.assert_allclose(found.explained_variance, [1], rtol=1e-6)
    with pytest.raises(ValueError, match="column 0 varies by 2 near 1.0e"):
        rv.pca(frame(int, float)(small + [10**18, 0]), 1)
    gaps = frame("Int64", "Int64")(small).mask(small < 0)
    np.testing.assert_array_equal(double_precision(gaps), np.where(small < 0, np.nan, small))


def test_lists_may_mix_containers_and_tracers():
    mixed = [scipy.sparse.csr_array(TABLE), TABLE.tolist(), np.ma.array(TABLE)]
    np.testing.assert_array_equal(double_precision(mixed), [TABLE] * 3)
    traced = jax.jit(lambda t: as_inexact([[t, 2**70], [1j, 0]], "a"))(2.0)
    np.testing.assert_array_equal(traced, [[2, 2.0**70], [1j, 0]])
    assert as_inexact(np.ones(2, jnp.bfloat16), "a").dtype == np.float32


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("offset", range(8))
def test_a_large_array_is_copied_however_it_lies_in_memory(order, offset):
    x = np.arange(offset + 600 * 300.0)[offset:].reshape(600, 300, order=order)
    found, before = as_inexact(x, "x"), x.copy()
    x[:] = 0
    np.testing.assert_array_equal(found, before)


def test_a_mask_is_never_dropped():
    masked = np.ma.masked_equal(TABLE, 5 * 10**9)
    calls = [
        lambda a: rv.svd(a, 1),
        lambda a: rv.pca(a, 1),
        lambda a: rv.cur(a, 1),
        lambda a: rv.decompose([a, a], 1),
        lambda a: rv.block_diagonalize([a[:2]]),
        lambda a: rv.principal_angles(a, TABLE),
        lambda a: rv.cluster_subspaces(a, 1),
        lambda a: rv.gaussian_mixture(a, 1),
        *(getattr(estimators, name)().fit for name in estimators.__all__),
    ]
    for call in calls:
        for a in (masked, list(masked)):
            with pytest.raises(ValueError, match="masked"):
                call(a)
    expected = [[np.nan, 0], [0, 2e9], [0, 0]]
    for a in (masked, list(masked), [list(row) for row in masked]):
        np.testing.assert_array_equal(as_inexact(a, "a", missing=True), expected)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([[1, 2], [3]], "differ in shape"),
        ([["1", "2"]], "numbers, not of"),
        (np.array([[1, "2"]], object), "holds '2'"),
        (np.ones((2, 2), "m8[s]"), "timedelta"),
        ({"a": 1}, "holds {"),
        ([[1, None]], "NaN"),
        ([[1e40, 1]], "float32 cannot hold"),
        ([[1e-50, 0]], "float32 cannot hold"),
    ],
)
def test_bad_input_is_named(bad, cause):
    with pytest.raises(ValueError, match=cause):
        rv.svd(bad, 1)
