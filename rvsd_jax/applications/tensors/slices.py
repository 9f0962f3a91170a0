"""From a tensor to small operators, and what the decompositions of tensors share."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.core.status import Status
from rvsd_jax.linalg.arrays import dagger, inner, is_traced, matmul
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank.svd import svd

_IMPUTATIONS = 6
CAUSES = {
    Status.NOT_FINITE: "the tensor has infinite entries; mark missing ones as NaN",
    Status.ZERO: "the tensor has no known entry that is not zero",
    Status.RANK_DEFICIENT: (
        "the data show fewer terms above their noise than asked for: the rank is too high, or two "
        "factors have dependent columns; try a lower rank"
    ),
    Status.DEGENERATE: (
        "the terms are not unique at this noise level: two of them are parallel in one mode, "
        "several share a subspace, the rank is too high, or a slice has fewer known entries than "
        "the rank; try a lower rank, or block_terms"
    ),
    Status.TOO_NOISY: (
        "no clear split into these terms: there is too much noise, the rank is wrong, or a tensor "
        "taken as symmetric is not"
    ),
    Status.WRONG_SIZES: "the terms found do not have these ranks",
    Status.NOT_CONVERGED: (
        "the terms grow and cancel, or one grows where entries are missing, so no best fit of this "
        "rank was found; try another rank"
    ),
}


def check_tensor(tensor: Any, mask: Any, nonnegative: bool = False) -> tuple[Array, Array | None]:
    """The tensor, and which entries are known: None if a plain call shows that all are."""
    concrete = not is_traced(tensor)
    array = as_inexact(tensor, "tensor", missing=True)
    if array.ndim < 3 or array.size == 0:
        raise ValueError(f"tensor must be non-empty with 3 or more axes, not shape {array.shape}")
    if nonnegative and jnp.iscomplexobj(array):
        raise ValueError("nonnegative factors need a real tensor")
    require_memory(8 * array.size, array.dtype, "this tensor")
    if mask is not None and np.shape(mask) != array.shape:
        raise ValueError(f"mask has shape {np.shape(mask)}, but tensor has {array.shape}")
    if mask is not None:
        return array, (as_inexact(mask, "mask") != 0) & ~jnp.isnan(array)
    missing = np.isnan(np.asarray(array)) if concrete else None
    return array, jnp.asarray(~missing) if missing is not None and missing.any() else None


def to_unit(tensor: Array, mask: Array | None) -> tuple[Array, Array]:
    """The tensor at norm 1 with zeros where it is unknown, and its norm."""
    tensor = tensor if mask is None else jnp.where(mask, tensor, 0)
    largest = lax.stop_gradient(jnp.max(jnp.abs(tensor)))
    tensor = tensor / jnp.where(largest > 0, largest, 1)
    norm = lax.stop_gradient(jnp.sqrt(inner(tensor, tensor)))
    return tensor / jnp.where(norm > 0, norm, 1), norm * largest


Groups = tuple[tuple[int, ...], ...]


@cache
def grouping(shape: tuple[int, ...]) -> tuple[Groups, int]:
    """The modes that index rows, columns and slices, and the highest rank that this allows."""

    def sizes(groups: Groups) -> list[int]:
        return [math.prod(shape[mode] for mode in group) for group in groups]

    # Beyond eight modes, neighbours go together, so that the search stays small.
    owner = [mode * min(len(shape), 8) // len(shape) for mode in range(len(shape))]
    options = [
        tuple(tuple(m for m, k in enumerate(owner) if choice[k] == g) for g in range(3))
        for choice in product(range(3), repeat=owner[-1] + 1)
        if len(set(choice)) == 3
    ]

    def reach(groups: Groups) -> int:
        rows, columns, slices = sizes(groups)
        return min(rows, columns) if slices > 1 else 1

    best = max(options, key=lambda groups: (reach(groups), sizes(groups)[0]))
    return best, reach(best)


def check_rank(rank: Any, shape: tuple[int, ...]) -> int:
    """Require a rank that one of the tensor's flattenings reaches."""
    rank, most = positive_integer("rank", rank), grouping(shape)[1]
    if rank > most:
        raise ValueError(f"no flattening of shape {shape} reaches rank {rank}; the most is {most}")
    return rank


def fold(tensor: Array, groups: Groups) -> Array:
    """Three axes: rows, columns and slices."""
    sizes = [math.prod(tensor.shape[mode] for mode in group) for group in groups]
    return jnp.transpose(tensor, [mode for group in groups for mode in group]).reshape(sizes)


def multiply_modes(tensor: Array, matrices: Sequence[Array]) -> Array:
    """Apply one matrix to each axis."""
    for matrix in matrices:  # Each pass takes the first axis and moves it to the back.
        tensor = matmul(tensor.reshape(len(tensor), -1).T, matrix.T).reshape(*tensor.shape[1:], -1)
    return tensor


class Compressed(NamedTuple):
    """A tensor ≈ ``core`` with each axis carried by a basis."""

    core: Array
    bases: list[Array]
    weakest: Array
    """The least ratio of a kept singular value to the first, over the rows and the columns."""

    def expand(self) -> Array:
        return multiply_modes(self.core, self.bases)


def _compress(tensor: Array, ranks: tuple[int, ...]) -> Compressed:
    bases, ratios = [], []
    for rank in ranks:  # Each pass compresses the first axis and moves it to the back.
        unfolding = tensor.reshape(len(tensor), -1)
        u, s, _ = svd(unfolding, min(rank, *unfolding.shape), check=False)
        bases.append(u)
        ratios.append(lax.stop_gradient(s[-1] / s[0]))
        tensor = matmul(dagger(u), unfolding).T.reshape(*tensor.shape[1:], -1)
    return Compressed(tensor, bases, jnp.minimum(*ratios[:2]))


def compress(tensor: Array, mask: Array | None, ranks: tuple[int, ...]) -> Compressed:
    """The sequentially truncated higher-order SVD. Unknown entries are filled in from it."""
    if mask is None:
        return _compress(tensor, ranks)

    def refill(filled: Array, _: None) -> tuple[Array, Compressed]:
        found = _compress(filled, ranks)
        return jnp.where(mask, tensor, found.expand()), found

    mean = jnp.sum(jnp.where(mask, tensor, 0) / jnp.maximum(jnp.sum(mask), 1))
    start = jnp.where(mask, tensor, mean)
    core, bases, weakest = lax.scan(refill, start, length=_IMPUTATIONS)[1]
    return Compressed(core[-1], [basis[-1] for basis in bases], weakest[-1])
