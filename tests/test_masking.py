"""Losses that mask failed trials by ``ok``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from tests.truth import normal, relative, slope

rng = np.random.default_rng(0)
turn = np.linalg.qr(normal(rng, 3, 3))[0]
blocks = normal(rng, 6, 4, 3, 3) * np.array([[1, 0, 0], [0, 1, 1], [0, 1, 1]])
trials = turn @ (blocks + blocks.mT) @ turn.T
trials[2, 0, 0, 0], trials[3], trials[4, :, 0], trials[4, :, :, 0] = np.nan, 0, 0, 0
trials[5] = normal(rng, 4, 1, 1) * np.eye(3)
change, weights = normal(rng, 4, 3, 3), normal(rng, 3, 3)


def with_check(b, t):
    out = rv.decompose(b, dims=(1, 2), method="published")
    distance = rv.squared_distance(out.u_subspaces()[0], weights[0] + t * weights[1])
    return out.ok, distance + jnp.sum(out.v_projectors[0] * weights)


def without_check(b, t):
    out = rv.block_diagonalize(b, sizes=(1, 2), check=False)
    return out.ok, jnp.sum(out.transform(b)[:, 0, 0] ** 2)


@pytest.mark.parametrize("trial", [with_check, without_check])
def test_masked_trials_leave_the_gradient_of_the_good_ones(trial):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("trials",))
    shards = jax.device_put(trials, jax.NamedSharding(mesh, jax.P("trials")))

    @jax.jit
    @jax.value_and_grad
    def loss(t, shards, masking):
        each = jax.vmap(lambda b, t: trial(b + t * change, t), (0, None))
        ok, losses = jax.shard_map(each, out_specs=jax.P("trials"))(shards, t)
        return jnp.sum(jnp.where(ok | ~masking, losses, 0))

    with jax.set_mesh(mesh):
        gradient = loss(0.0, shards, True)[1]
        # A step makes the failed trials valid by chance, so the reference leaves them out.
        good = jnp.where((np.arange(6) < 2)[:, None, None, None], shards, np.nan)
        assert relative(gradient, slope(lambda t: loss(t, good, True)[0], 0.0, 1.0)) < 1e-6
        assert np.isnan(loss(0.0, shards, False)[1]) == (trial is with_check)


def test_second_derivatives_pass_a_loss_that_is_linear_in_the_result():
    def distance(angle):
        return rv.squared_distance(jnp.stack([jnp.cos(angle), jnp.sin(angle)]), np.eye(2)[0])

    for second in (jax.hessian(distance), jax.grad(jax.grad(distance))):
        assert relative(jax.jit(second)(0.3), 2 * np.cos(0.6)) < 1e-12
