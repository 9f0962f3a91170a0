import numpy as np

import rvsd_jax as rv
from tests.truth import conditioned


def test_decompose_refuses_blocks_that_least_squares_has_collapsed(data):
    voices = np.load(data / "signals" / "speech6.npz")["sources"]
    voices, rng = voices / voices.std(axis=1, keepdims=True), np.random.default_rng(0)
    accepted = 0
    for _ in range(15):
        mixed = conditioned(rng, 6, 30) @ voices
        b = np.array([np.cov(part) for part in np.split(mixed, 20, axis=1)])
        b /= np.linalg.norm(b, axis=(1, 2), keepdims=True)
        out = rv.decompose(b, dims=(3, 2, 1), check=False)
        if out.ok:  # Unchecked, the twelfth has blocks that correlate at 0.99999.
            parts = np.split(mixed.T @ np.asarray(out.u_basis), [3, 5], axis=1)
            spans = np.hstack([np.linalg.qr(x)[0] for x in parts])
            assert np.linalg.svd(spans, compute_uv=False)[-1] > 0.03
            accepted += 1
    assert accepted >= 8
