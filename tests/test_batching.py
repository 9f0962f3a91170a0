"""The ways of running a batch, beside a loop over its items in NumPy or beside ``vmap``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.backend.lanes import in_lanes
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import inner
from rvsd_jax.linalg.batching import (
    anywhere,
    chunked,
    if_needed,
    quick_first,
    small_problems,
    use_lanes,
)
from tests.truth import normal, relative


@standard_promotion
@pytest.mark.parametrize("dtype", [float, complex])
def test_lanes_give_what_vmap_gives(dtype):
    def function(a, shared, count):
        products = (
            jnp.einsum("ibk,kbj->jbi", a, shared),  # A batched sum of 6 terms.
            jnp.einsum("ibk,ibk->", a, a.conj()),  # 90 terms, in two stages.
            a.ravel()[:19] @ a.ravel()[-19:],  # A prime length, which goes through vmap.
            inner(a, a[::-1]),
        )
        square = a[:3, 0, :3] + 4 * jnp.eye(3)
        solved = jnp.linalg.solve(square, jnp.where(count > 2, a[0, :, 0], 1))
        power = lax.while_loop(
            lambda x: x[0] < count,
            lambda x: (x[0] + 1, x[1] @ square),
            (0, jnp.eye(3, dtype=dtype)),
        )
        sums = lax.scan(lambda x, y: (x + y * count, x.sum()), a[0], a, reverse=True)
        either = lax.cond(count % 2 == 0, lambda: a[0, ::2].T, lambda: jnp.stack([a[1, 0]] * 2, 1))
        return products, solved, power, sums, either, shared

    rng = np.random.default_rng(0)
    args = (
        normal(rng, 16, 5, 3, 6, dtype=dtype),
        normal(rng, 6, 3, 2, dtype=dtype),
        np.arange(16) % 5,
    )
    found, wanted = (jax.jit(over(function, (0, None, 0)))(*args) for over in (in_lanes, jax.vmap))
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=1e-10)


def test_no_loop_waits_for_a_lane_that_has_finished():
    def function(rounds, steps):
        def one_round(state):
            taken = lax.while_loop(lambda k: anywhere(k < steps), lambda k: k + 1, 0 * steps)
            return state[0] + 1, state[1] + taken

        return lax.while_loop(lambda x: x[0] < rounds, one_round, (0 * steps, 0 * steps))[1]

    rounds, steps = jnp.array([1] + [3] * 15), jnp.array([100] + [2] * 15)
    assert in_lanes(function, (0, 0))(rounds, steps).tolist() == [100] + [104] * 15


@pytest.mark.parametrize("shape", [(2, 3), (3, 7), (9, 19)], ids=["alone", "one chunk", "padded"])
def test_each_item_of_nested_batches_takes_its_own_route(shape):
    routes = (
        quick_first(lambda x, y: (x * y, x < y), lambda x, y: x + y),
        lambda x, y: if_needed(jnp.add)(x >= y, x * y, x, y),
        small_problems(lambda x, y: jnp.where(x < y, x * y, x + y)),
        chunked(lambda x, y: jnp.where(x < y, x * y, x + y), lambda *_: 4),
    )
    x, y = (np.random.default_rng(k).normal(size=k) for k in shape)

    @jax.jit
    def run(x, y):
        return [jax.vmap(jax.vmap(route, (None, 0)), (0, None))(x, y) for route in routes]

    found, x = run(x, y), x[:, None]
    wanted = np.where(x < y, x * y, x + y)
    # A batch too small for lanes gains nothing by a shortcut.
    np.testing.assert_allclose(found[0], x + y if wanted.size < 16 else wanted)
    np.testing.assert_allclose(found[1:], [wanted] * 3)


def test_lanes_can_be_turned_off_for_a_function_that_was_traced_with_them():
    route = jax.jit(jax.vmap(quick_first(lambda x: (x, x > 0), jnp.negative)))
    x = np.arange(1.0, 21)
    assert route(x).tolist() == x.tolist()
    with use_lanes(False):
        assert route(x).tolist() == (-x).tolist()


@pytest.mark.parametrize(("n", "dtype"), [(1, float), (5, float), (16, complex)])
def test_a_batch_of_small_cholesky_factors_agrees_with_numpy(n, dtype):
    x = normal(np.random.default_rng(0), 20, n, n + 3, dtype=dtype)
    gram = x @ x.mT.conj() * np.logspace(-200, 200, 20)[:, None, None]
    expected = np.linalg.inv(np.linalg.cholesky(gram, upper=True))
    gram[3, -1, -1] *= -1
    found = np.asarray(jax.vmap(lapack.inverse_cholesky)(np.tril(gram)))
    assert np.isnan(found[3]).all()
    assert max(relative(found[k], expected[k]) for k in range(20) if k != 3) < 1e-12
