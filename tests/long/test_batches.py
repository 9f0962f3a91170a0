"""A batch of easy and hard trials gives the answers and the gradients of its trials taken alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from tests.truth import normal, plant, relative


@pytest.mark.parametrize(("method", "dtype"), [("refined", float), ("spectral", complex)])
def test_easy_and_hard_trials_in_one_batch(method, dtype):
    dims, weights = ((1, 2), (3, 2)), normal(np.random.default_rng(0), 4, 4)
    cases = [(10, 0), (10, 1e-4), (3, 1e-2), (3, 0.05), (300, 1e-7)] * 4
    operators = np.array([plant(k, dims, 6, *x, dtype).operators for k, x in enumerate(cases)])

    def loss(b):
        out = rv.decompose(b, 2, method=method)
        return jnp.sum(out.u_projectors[0].real * weights), out.status

    both = jax.value_and_grad(loss, has_aux=True)
    (values, statuses), gradients = jax.jit(jax.vmap(both))(operators)
    assert not statuses.any()
    alone = jax.jit(both)
    for k, b in enumerate(operators):
        (value, _), gradient = alone(b)
        assert relative(values[k], value) < 1e-8
        assert relative(gradients[k], gradient) < 1e-6


def test_a_batch_too_large_for_lanes_hands_on_its_hard_trials():
    cases = [(10, 1e-4)] * 14 + [(3, 0.1), (1000, 1e-8)]
    truths = [plant(k, (3, 4), 48, *x) for k, x in enumerate(cases)]
    solve = jax.jit(jax.vmap(lambda b: rv.decompose(b, 2)))
    batch = solve(np.array([truth.operators for truth in truths]))
    assert batch.ok.all()
    for k, truth in enumerate(truths):
        alone = rv.decompose(truth.operators, 2)
        assert relative(batch.u_projectors[k], alone.u_projectors) < 1e-6
