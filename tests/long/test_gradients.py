"""The gradients of the applications, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from experiments.signals import filtered
from tests.truth import noisy, normal, relative, slope

rng = np.random.default_rng(0)
a, b, c = normal(rng, 3, 5, 3)
TENSOR = noisy(rng, np.einsum("ir,jr,kr->ijk", a, b, c[:, [0, 1, 1]]), 1e-3)
SAMPLES = normal(rng, 400, 3) + 8 * np.eye(3)[np.arange(400) % 2]
RANK_TWO = np.einsum("ir,jr,kr->ijk", a[:, :2], b[:, :2], c[:, :2]) + 1e-3 * TENSOR
KNOWN = rng.random((5, 5, 5)) < 0.8
POSITIVE = noisy(rng, np.einsum("ir,jr,kr->ijk", *np.maximum(normal(rng, 3, 5, 2) + 0.7, 0)), 0.05)
SIGNALS = filtered(np.random.default_rng(0), (2, 1), 1000) @ normal(np.random.default_rng(1), 3, 3)


def polished_mixture(x):
    found = rv.gaussian_mixture(x, 2, weights=1 + jnp.arange(400.0) % 2)
    return found.means + found.covariances.sum(1) + found.log_likelihood + found.weights[0]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda t: rv.block_terms(t, (1, 2)).terms[1], TENSOR),
        (lambda a: rv.cur(a, 3).approximation, normal(rng, 9, 7)),
        (lambda x: rv.gaussian_mixture(x, 2, model="spherical", polish=False).means, SAMPLES),
        (polished_mixture, SAMPLES),
        (lambda t: rv.cp(t, 2, method="published", polish=False).factors[1], RANK_TWO),
        (lambda t: rv.cp(t, 2, mask=KNOWN, nonnegative=True).approximation, POSITIVE),
        (lambda x: rv.separate_sources(x, (2, 1)).mixing, SIGNALS),
        (lambda x: rv.separate_sources(x, (2, 1), statistic="lags", count=8).sources[:9], SIGNALS),
    ],
    ids=[
        "block_terms",
        "cur",
        "algebraic_mixture",
        "polished_mixture",
        "algebraic_cp",
        "nonnegative_cp",
        "sources_by_cumulants",
        "sources_by_lags",
    ],
)
def test_gradient_matches_finite_differences(function, x):
    both = jax.jit(jax.value_and_grad(lambda x: jnp.sum(jnp.sin(function(x)))))
    direction = normal(np.random.default_rng(1), *x.shape)
    assert (
        relative(jnp.vdot(both(x)[1], direction), slope(lambda y: both(y)[0], x, direction)) < 1e-6
    )
