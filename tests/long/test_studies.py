"""The studies in experiments/, at a small size."""

import jax
import numpy as np

import rvsd_jax as rv
from experiments import certificates, conditioning
from rvsd_jax.backend.entry import standard_promotion
from tests.test_certificate import transcription


@standard_promotion  # optax breaks the strict rules.
def test_tuning_raises_the_largest_certified_noise():
    truth = rv.planted(jax.random.key(0), (1, 2), kappa=10)
    found = conditioning.tune_blocks(certificates.fragility, truth, 20)
    (before, _), (tuned, operators), (searched, _) = found
    assert tuned < min(before / 1.5, searched)
    b, bases = jax.device_get((operators, (truth.u_subspaces(), truth.v_subspaces())))
    load, bounds = transcription(b, *bases, 0.99 * np.linalg.norm(b) / tuned)
    assert max(load, *bounds) < 1
