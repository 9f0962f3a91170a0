from dataclasses import replace
from functools import partial
from typing import get_args

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from rvsd_jax.core.options import Method
from tests.truth import Truth, error, item, normal, plant, relative, slope

METHODS = get_args(Method)


def loss_for(shape, dims, **options):
    weights = normal(np.random.default_rng(0), 2, max(shape), max(shape))

    def loss(operators):
        out = rv.decompose(operators, dims=dims, **options)
        u, v = out.u_projectors[0], out.v_projectors[1]
        return jnp.sum(jnp.sin(u.real + u.imag) * weights[0, : len(u), : len(u)]) + jnp.sum(
            v.real * weights[1, : len(v), : len(v)]
        )

    return loss


@pytest.mark.parametrize(
    ("method", "solver", "dims", "dtype"),
    [
        ("published", "iterative", ((2, 3), (3, 2)), complex),
        ("spectral", "auto", (15, 19), float),
    ],
)
def test_gradient_matches_finite_differences(method, solver, dims, dtype):
    shape = plant(0, dims).operators.shape
    both = jax.jit(jax.value_and_grad(loss_for(shape, dims, method=method, solver=solver)))
    direction = normal(np.random.default_rng(1), *shape, dtype=dtype)
    for noise in (0, 1e-3):
        x = plant(0, dims, kappa=5, noise=noise, dtype=dtype).operators
        found = jnp.sum(both(x)[1] * direction).real
        assert relative(found, slope(lambda y: both(y)[0], x, direction)) < 1e-6


@pytest.mark.parametrize("method", METHODS[1:])
def test_second_derivatives_match_finite_differences(method):
    dims = ((2, 3), (3, 2))
    direction = normal(np.random.default_rng(1), 5, 5, 5)
    both = jax.value_and_grad(loss_for((5, 5), dims, method=method))
    run = jax.jit(lambda x: jax.jvp(both, (x,), (direction,)))
    for noise in (0, 1e-3):
        x = plant(0, dims, kappa=5, noise=noise).operators
        (_, gradient), (forward, second) = run(x)
        assert relative(forward, slope(lambda y: run(y)[0][0], x, direction)) < 1e-6
        assert relative(jnp.vdot(gradient, direction), forward) < 1e-8
        assert relative(second, slope(lambda y: run(y)[0][1], x, direction)) < 1e-6


@pytest.mark.timeout(200)
def test_independent_batched_calls_finish_and_one_bad_trial_stays_alone():
    truths = [plant(seed, (3, 3, 3), noise=1e-6) for seed in range(512)]
    operators = np.array([truth.operators for truth in truths])
    operators[7] = np.nan

    def both(x):
        return [rv.decompose(x, 3, method=method) for method in ("published", METHODS[-1])]

    for out in jax.jit(jax.vmap(both))(operators):
        assert np.flatnonzero(~out.ok).tolist() == [7]
        assert np.isnan(out.u_basis[7]).all()
        assert max(error(item(out, k), truths[k]) for k in (0, 8, 511)) < 1e-4


@pytest.mark.parametrize(
    ("dtype", "method", "trials"), [(np.float32, "refined", 80), (np.float64, "spectral", 1000)]
)
def test_status_is_honest(dtype, method, trials):
    rng = np.random.default_rng(2)
    kappas, noises = 10 ** rng.uniform(0, 3, trials), 10 ** rng.uniform(-12, 0, trials)
    # Neighbours in a batch wait for each other, so the hard trials go together.
    order = np.argsort(kappas**2 * (noises + np.finfo(dtype).eps))
    truths = [plant(k, (2, 3, 4), 5, kappas[k], noises[k], dtype) for k in order]
    solve = jax.jit(jax.vmap(partial(rv.decompose, num_blocks=3, method=method, check=False)))
    out = jax.device_get(solve(np.array([truth.operators for truth in truths])))

    def distance(k: int, truth: Truth):
        one = item(out, k)
        return error(one, truth) if np.isfinite(one.u_basis + one.v_basis).all() else 1

    errors = np.array([distance(k, truth) for k, truth in enumerate(truths)])
    assert np.mean(errors[out.ok] > 0.5) < 0.01
    assert np.mean(out.ok[errors < 0.02]) >= 0.95


def test_a_plain_call_traces_once_for_each_shape(monkeypatch):
    from rvsd_jax.core import pipeline

    chex.clear_trace_counter()
    monkeypatch.setattr(pipeline, "prepare", chex.assert_max_traces(pipeline.prepare, n=1))
    for seed in range(3):
        assert rv.decompose(plant(seed, (1, 2), m=4).operators, 2, method="published").ok


def test_an_easy_call_compiles_no_restart_and_another_key_nothing(caplog):
    operators, keys = plant(0, (1, 2), m=3, noise=1e-6).operators, [None, jax.random.key(1)]
    logs = []
    for key in keys:
        caplog.clear()
        with jax.log_compiles():
            assert rv.decompose(operators, 2, key=key).status == 0
        logs.append(caplog.text)
    assert "_from_first_start" in logs[0]
    assert "_from_best_start" not in logs[0] and "_examined" not in logs[0]
    assert "Compiling" not in logs[1]


def test_repeated_plain_calls_compile_nothing(caplog):
    truth = plant(0, (1, 2))
    instance = partial(rv.Instance.of, truth.operators, truth.u, truth.v)

    def calls():
        rv.match_blocks(truth.u, truth.v)
        rv.adjoint_operator(truth.operators, whiten=True)
        return replace(instance(), u_basis=np.eye(4, 3)).u_projectors

    for first in (True, False):
        caplog.clear()
        with jax.log_compiles():
            calls()
        assert ("Compiling" in caplog.text) == first
