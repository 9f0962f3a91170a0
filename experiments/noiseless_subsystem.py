"""A noiseless subsystem from Kraus operators: ``python -m experiments.noiseless_subsystem``.

Collective noise turns all qubits alike. The Kraus operators act equally on the copies of a
block, so a state that is stored in the choice of copy survives. Three qubits protect one, and
five protect a five-level system.
"""

import jax
import numpy as np
import scipy.linalg

import rvsd_jax as rv
from experiments.lattices import spin, total


def collective_rotations(qubits: int, rng: np.random.Generator) -> np.ndarray:
    """The Kraus operators of three random rotations that are equally likely."""
    z, up = (total(x, qubits).toarray() for x in spin(1 / 2))
    axes = np.array([(up + up.T) / 2, (up - up.T) / 2j, z])
    return scipy.linalg.expm(1j * np.tensordot(rng.normal(size=(3, 3)), axes, 1)) / 3**0.5


def main(qubits: int = 5) -> tuple[int, float]:
    """The dimension of the largest noiseless subsystem, and a state's fidelity after ten steps."""
    rng = np.random.default_rng(0)
    kraus = collective_rotations(qubits, rng)
    found = rv.block_diagonalize(kraus)
    algebra = found.algebra(kraus)
    best = int(np.argmax(algebra.multiplicities))
    levels, gauge = algebra.multiplicities[best], algebra.dimensions[best]
    code = np.asarray(found.basis)[:, np.asarray(found.classes)[found.labels] == best]

    stored = rng.normal(size=(levels, 2)) @ [1, 1j]
    stored /= np.linalg.norm(stored)
    encoded = code @ np.kron(stored, np.eye(gauge)[0])
    state = np.outer(encoded, encoded.conj())
    for _ in range(10):
        state = np.sum(kraus @ state @ kraus.conj().mT, axis=0)
    decoded = np.einsum("aibi", (code.conj().T @ state @ code).reshape(2 * (levels, gauge)))
    fidelity = float(np.vdot(stored, decoded @ stored).real)
    print(f"{qubits} qubits protect {levels} levels, with fidelity {fidelity:.12f}")
    print(f"The whole state keeps a fidelity of {np.vdot(encoded, state @ encoded).real:.2f}")
    return levels, fidelity


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
