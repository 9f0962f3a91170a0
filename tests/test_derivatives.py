"""The bounds and error bars have true derivatives, and what has none says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag, fractional_matrix_power, svdvals

import rvsd_jax as rv
from tests.truth import conditioned, kronecker_form, normal, plant, slope

DIMS = ((1, 2), (2, 2))
rng = np.random.default_rng(0)
INSIDE = block_diag(*(np.ones(d[::-1]) for d in DIMS))
START = INSIDE * normal(rng, 4, 4, 3), conditioned(rng, 3, 4), conditioned(rng, 4, 4)
TURN = INSIDE * normal(rng, 4, 4, 3), normal(rng, 3, 3), normal(rng, 4, 4)
NOISE = 1e-6 * normal(rng, 2, 4, 4, 3)


def curve(t):
    """Clean operators that keep their blocks, noisy ones, and the true bases."""
    blocks, u, v = (x + t * y for x, y in zip(START, TURN, strict=True))
    clean = jnp.einsum("ab,ibc,cd->iad", v, blocks, jnp.linalg.inv(u))
    return clean, clean + NOISE[0] + t * NOISE[1], (jnp.split(u, [1], 1), jnp.split(v, [2], 1))


def test_gradients_match_finite_differences():
    def quantities(t):
        clean, perturbed, bases = curve(t)
        chain = rv.error_bound(clean, perturbed, 2)
        truth = rv.Instance.of(clean, *bases)
        truth = rv.Instance(**(vars(truth) | {"operators": perturbed}))
        vectors = rv.eigenvector_bound(clean[0, :3], perturbed[0, :3] - clean[0, :3])
        found = {
            "chain": jnp.stack([chain.bound, chain.sigma, chain.eigenvalue_gap, chain.kappa]),
            "estimate": rv.error_estimate(perturbed, chain.result),
            "cramer_rao": rv.cramer_rao_error(truth),
            "gap": rv.spectral_gap(perturbed, 2),
            "lemma": jnp.stack([vectors.kappa, vectors.gap, vectors.vectors.bound]),
        }
        return found, found

    run = jax.jit(jax.jacrev(quantities, has_aux=True))
    for name, found in run(0.0)[0].items():
        expected = slope(lambda t, name=name: run(t)[1][name], 0.0, 1.0, step=1e-3)
        assert np.all(expected != 0)
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "quantity",
    [
        lambda b: rv.decompose(b, 2, method="published").gap,
        lambda b: rv.eigen_split(rv.null_space(rv.adjoint_operator(b), 2)).floor,
        lambda b: rv.sensitivity_map(b, 2, method="published").operators[0],
        lambda b: jax.grad(lambda x: rv.spectral_gap(x, 2))(b).sum(),
    ],
    ids=["gap", "floor of a split", "sensitivity_map", "second derivative"],
)
def test_what_has_no_derivative_raises(quantity):
    with pytest.raises(TypeError, match="has no derivative"):
        jax.eval_shape(jax.grad(quantity), curve(0.0)[1])


def test_a_margin_that_the_loss_does_not_depend_on_is_no_obstacle():
    def loss(b):
        out = rv.decompose(b, 2, method="published")
        error = rv.match_blocks(out, curve(0.0)[2][0]).squared.sum()
        return jnp.where(out.uncertainty < 0.1, error, 0) / jax.lax.stop_gradient(out.gap), out

    jax.eval_shape(jax.grad(loss, has_aux=True), curve(0.0)[1])


def test_the_spectral_gap_is_the_singular_value():
    given = b = plant(0, DIMS, m=4, noise=1e-2, dtype=complex).operators
    expected = svdvals(kronecker_form(b * 3**0.5 / np.linalg.norm(b)))[-3]
    assert rv.spectral_gap(b, 2, method="published") == pytest.approx(expected)
    b = b @ fractional_matrix_power(np.sum(b.conj().mT @ b, axis=0), -0.5)
    b = fractional_matrix_power(np.sum(b @ b.conj().mT, axis=0), -0.5) @ b
    on_d, on_e = (np.linalg.qr(x)[0] for x in np.split(kronecker_form(b), [9], axis=1))
    sines = svdvals(on_d - on_e @ on_e.conj().T @ on_d)
    assert rv.spectral_gap(given, 2) == pytest.approx(sines[-3])
