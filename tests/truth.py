"""Planted problems and distances in NumPy and SciPy, independent of the package."""

from itertools import permutations
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.optimize


class Truth(NamedTuple):
    operators: np.ndarray
    u: list
    v: list


def normal(rng, *shape, dtype=float):
    x = rng.normal(size=shape)
    return x + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else x


def conditioned(rng, n, kappa, dtype=float):
    left, right = (np.linalg.qr(normal(rng, n, n, dtype=dtype))[0] for _ in range(2))
    return left * np.geomspace(1, kappa, n) @ right


def noisy(rng, x, noise):
    direction = normal(rng, *x.shape, dtype=x.dtype)
    return x + noise * direction * np.linalg.norm(x) / np.linalg.norm(direction)


def plant(seed, dims, m=5, kappa=10, noise=0.0, dtype=float):
    rng = np.random.default_rng(seed)
    pairs = [d if np.iterable(d) else (d, d) for d in dims]
    ends_u, ends_v = np.cumsum(pairs, axis=0).T
    u, v = conditioned(rng, ends_u[-1], kappa, dtype), conditioned(rng, ends_v[-1], kappa, dtype)
    blocks = [
        scipy.linalg.block_diag(*(normal(rng, b, a, dtype=dtype) for a, b in pairs))
        for _ in range(m)
    ]
    operators = noisy(rng, v @ np.array(blocks) @ np.linalg.inv(u), noise).astype(dtype)
    return Truth(operators, np.split(u, ends_u[:-1], 1), np.split(v, ends_v[:-1], 1))


def distance(a, b):
    a, b = (scipy.linalg.orth(np.asarray(x, complex)) for x in (a, b))
    return np.linalg.norm(a @ a.conj().T - b @ b.conj().T, 2)


def worst(found, true):
    """The largest distance under the best pairing (or each block's nearest, for many blocks)."""
    assert len(found) == len(true)
    table = np.array([[distance(a, b) for a in found] for b in true])
    if len(true) > 5:
        return table.min(axis=1).max()
    return min(table[range(len(true)), p].max() for p in permutations(range(len(true))))


def error(result, truth):
    return max(worst(result.u_subspaces(), truth.u), worst(result.v_subspaces(), truth.v))


def item(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def slope(function, x, direction, step=1e-5):
    """A fourth-order central difference."""
    far, near = (
        function(x + k * step * direction) - function(x - k * step * direction) for k in (2, 1)
    )
    return (8 * near - far) / (12 * step)


def relative(a, b):
    return np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b)


def misclassified(found, true):
    found, true = np.asarray(found), np.asarray(true)
    table = np.zeros((max(np.max(found), np.max(true)) + 1,) * 2)
    np.add.at(table, (found, true), 1)
    return 1 - table[scipy.optimize.linear_sum_assignment(-table)].sum() / len(true)


def subspaces(seed, dims, n, each=40, offset=0):
    rng = np.random.default_rng(seed)
    bases = [normal(rng, n, d) for d in dims]
    x = np.vstack([normal(rng, each, b.shape[1]) @ b.T + offset * normal(rng, n) for b in bases])
    return x, np.repeat(np.arange(len(dims)), each), bases


def kronecker_form(operators):
    _, v, u = operators.shape
    return np.vstack(
        [np.hstack([np.kron(b, np.eye(u)), -np.kron(np.eye(v), b.T)]) for b in operators]
    )
