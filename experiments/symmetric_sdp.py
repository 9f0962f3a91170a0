"""A semidefinite program reduced by its symmetry: ``python -m experiments.symmetric_sdp``.

Lovász's ϑ bounds the size of a binary code of distance 3: maximise the sum of the entries of
X ⪰ 0, with trace 1 and zeros between words that are too close. Permuting the bits changes nothing,
so some optimal X commutes with the permutations. It is then ⊕ Y ⊗ I, with one Y for each class of
their blocks: of sizes n + 1, n − 1, and so on, for n bits. This needs CVXPY.
"""

import time

import cvxpy as cp
import jax
import numpy as np

import rvsd_jax as rv


def solved(total: cp.Expression, constraints: list, name: str) -> float:
    start = time.perf_counter()
    value = cp.Problem(cp.Maximize(total), constraints).solve(cp.CLARABEL)
    print(f"{name}: {value:.6f} in {time.perf_counter() - start:.2f} s")
    return float(value)


def main(bits: int = 6) -> tuple[list[int], float, float]:
    """The sizes of the reduced variables, and the optimum before and after the reduction."""
    words, n = np.indices((2,) * bits).reshape(bits, -1).T, 2**bits
    first, second = np.nonzero(np.triu((words[:, None] != words).sum(axis=2) < 3, 1))
    x = cp.Variable((n, n), PSD=True)
    before = solved(cp.sum(x), [cp.trace(x) == 1, x[first, second] == 0], f"one {n} × {n} matrix")

    swap, cycle = [1, 0, *range(2, bits)], np.roll(range(bits), 1)
    found = rv.block_diagonalize(
        [np.eye(n)[words[:, p] @ 2 ** np.arange(bits)[::-1]] for p in (swap, cycle)]
    )
    classes, copies = np.asarray(found.classes)[found.labels], np.bincount(found.classes).tolist()
    # All the pairs of words in one orbit give the same constraint.
    weights = words.sum(axis=1)
    orbits = weights[first], weights[second], (words[first] & words[second]).sum(axis=1)
    kept = np.unique(orbits, axis=1, return_index=True)[1]
    total = trace = zeros = 0
    for j, k in enumerate(copies):
        y, basis = cp.Variable((k, k), PSD=True), np.asarray(found.basis)[:, classes == j]
        basis = basis.reshape(n, k, -1)  # Words, copies, and the columns of a block.
        pairs = np.einsum("pai,pbi->pab", basis[first[kept]], basis[second[kept]])
        total += cp.sum(cp.multiply(basis.sum(axis=0) @ basis.sum(axis=0).T, y))
        trace += basis.shape[2] * cp.trace(y)
        zeros += pairs.reshape(len(kept), -1) @ cp.vec(y, "C")
    return copies, before, solved(total, [trace == 1, zeros == 0], f"matrices of sizes {copies}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
