"""Hilbert-space fragmentation of the t-Jz chain: ``python -m experiments.fragmentation``.

Particles hop but never pass each other, so their pattern of spins is conserved. With k particles
on L sites there are 2^k sectors of size C(L, k): far more than charge and spin account for.
"""

from collections import Counter
from math import comb

import numpy as np

import rvsd_jax as rv
from experiments.lattices import t_jz_terms, total


def main(sites: int = 8) -> Counter:
    """The number of sectors for each particle number and size."""
    charge = total(np.diag([1, 0, 1]), sites)
    found = rv.block_diagonalize(t_jz_terms(sites), quantum_numbers={"N": charge})
    particles = np.rint(found.block_values["N"]).astype(int).tolist()
    sectors = Counter(zip(particles, found.sizes, strict=True))
    for (k, size), count in sorted(sectors.items()):
        print(f"{k} particles: {count} sectors of size {size}; theory {2**k} of {comb(sites, k)}")
    return sectors


if __name__ == "__main__":
    main()
