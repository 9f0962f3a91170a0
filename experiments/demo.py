"""Plant three noisy blocks, recover them, and print the error."""

import jax

import rvsd_jax as rv

if __name__ == "__main__":
    truth = rv.planted(jax.random.key(0), dims=(2, 3, 4), kappa=10, noise=1e-4)
    out = rv.decompose(truth.operators, 3)
    print("sizes", out.sizes.tolist(), "errors", rv.match_blocks(out, truth).distances)
