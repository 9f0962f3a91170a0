"""Certificates and condition numbers on the operators of subspace clustering."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rvsd_jax as rv
from tests.truth import distance, misclassified, normal, relative, slope, subspaces, worst


def test_the_certificate_and_the_condition_number_cover_the_error():
    made = rv.planted_subspaces(0, (1, 2), 4, 12, smoothing=0.5, noise=1e-7).instance()
    given = {"dims": made.dims, "domain": made.domain, "codomain": made.codomain}
    out = rv.decompose(made.operators, method="published", **given)
    error = worst(out.u_subspaces(), made.u_subspaces())
    moved = distance(made.domain, made.u_basis), distance(made.codomain, made.v_basis)
    proof = rv.certify(made.operators, out, 0.0, domain_error=moved[0], codomain_error=moved[1])
    assert error < proof.bound.max() < 1e-3
    found = rv.sensitivity(
        made.operators, method="published", noisy=("domain", "codomain"), **given
    )
    assert 0.01 < error / (found.relative * np.hypot(*moved)) < 1


@pytest.mark.parametrize("method", ["published", "refined"])
def test_each_method_has_a_gradient_in_affine_points(method):
    x, labels, bases = subspaces(0, (1, 1), 5, each=10, offset=1)

    def loss(x):
        found = rv.cluster_subspaces(x, dims=(1, 1), affine=True, polish=False, method=method)
        return sum(jnp.sum(jnp.sin(b @ b.T)) for b in found.bases) + found.offsets.sum(), found

    both = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (_, found), gradient = both(x)
    assert misclassified(found.labels, labels) == 0
    assert worst(found.bases, bases) < 1e-9
    direction = normal(np.random.default_rng(1), *x.shape)
    expected = slope(lambda y: both(y)[0][0], x, direction, 1e-6)
    assert relative(jnp.vdot(gradient, direction), expected) < 1e-5
