"""The icosahedral symmetry of a relaxed C60 molecule, from its atoms' positions alone.

Matrices built from distances commute with every symmetry. So each class of equal blocks is an
irreducible representation: its copies count the dimension, and its size the multiplicity.
"""

from collections import Counter

import numpy as np
from ase.build import molecule

import rvsd_jax as rv


def main() -> list[tuple[int, int]]:
    distances = molecule("C60").get_all_distances()
    kernels = [np.exp(-((distances / width) ** 2)) for width in (1, 1.5, 2, 3, 4, 6)]
    found = rv.block_diagonalize(kernels)
    copies = Counter(zip(found.classes.tolist(), found.sizes, strict=True))
    representations = sorted((count, size) for (_, size), count in copies.items())
    names = {1: "A", 3: "T", 4: "G", 5: "H"}
    print(" + ".join(f"{size} {names.get(count, count)}" for count, size in representations))
    print(f"residual {found.residual:.1e}: the relaxed molecule is not exactly symmetric")
    return representations


if __name__ == "__main__":
    main()
