"""Random tensors whose terms are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvsd_jax.applications.tensors import slices
from rvsd_jax.applications.tensors.model import Factors, assemble, column_norms, khatri_rao
from rvsd_jax.applications.tensors.operators import as_operators, reduce_tensor
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.linalg.arrays import as_key, is_traced, matmul
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import left_inverse, orthonormal
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.theory.models import (
    Instance,
    add_noise,
    check_dtype,
    check_levels,
    gaussians,
    perturbed_copies,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlantedTensor:
    """A tensor and its answer.

    Attributes:
        tensor: The noisy tensor.
        clean: The sum of the terms.
        factors: For each mode, unit columns of shape (side, rank). Every term has weight 1.
    """

    tensor: Array = field(repr=False)
    clean: Array = field(repr=False)
    factors: list[Array] = field(repr=False)

    @entry_point
    def instance(self) -> Instance:
        """What :func:`tensor_operators` gives, with the clean operators and the true blocks.

        The true U and V are spanned by its ``u_basis`` and ``v_basis``.
        """
        made = reduce_tensor(self.tensor, None, self.factors[0].shape[1])
        rows, columns, _ = (
            khatri_rao([self.factors[mode] for mode in group])
            for group in slices.grouping(made.shape)[0]
        )
        truth = Blocks.from_subspaces(list(left_inverse(columns)), list(rows.T))
        spaces = {"domain": made.domain, "codomain": made.codomain}
        return Instance(
            **vars(truth), operators=made.operators, clean=as_operators(self.clean), **spaces
        )


def _equiangular(draws: Factors, cosine: Array) -> Factors:
    """Factors whose unit columns all have this cosine with each other."""
    rank, dtype = draws[0].shape[1], draws[0].dtype
    cosine, mean = jnp.asarray(cosine, dtype), np.full((rank, rank), 1 / rank, dtype)
    root = jnp.sqrt(1 - cosine) * (np.eye(rank, dtype=dtype) - mean)
    root = root + jnp.sqrt(1 + (rank - 1) * cosine) * mean
    return [matmul(orthonormal(x), root) for x in draws]


@partial(jax.jit, static_argnums=(1, 2, 3))
def _planted_tensor(
    key: Array,
    shape: tuple[int, ...],
    rank: int,
    dtype: Any,
    smoothing: Any,
    cosine: Any,
    noise: Any,
) -> PlantedTensor:
    first, second = jax.random.split(as_key(key))
    draws = gaussians(first, [(side, rank) for side in shape], dtype)
    if cosine is None:
        common = gaussians(jax.random.fold_in(first, 1), [(side, 1) for side in shape], dtype)
        factors = [perturbed_copies(*pair, smoothing) for pair in zip(common, draws, strict=True)]
        factors = [x / column_norms(x) for x in factors]
    else:
        factors = _equiangular(draws, cosine)
    clean = assemble(factors)
    return PlantedTensor(
        add_noise(clean, gaussians(second, [shape], dtype)[0], noise), clean, factors
    )


@entry_point
def planted_tensor(
    key: Array,
    shape: Sequence[int],
    rank: int,
    *,
    smoothing: ArrayLike | None = None,
    cosine: ArrayLike | None = None,
    noise: ArrayLike = 0.0,
    dtype: Any = None,
) -> PlantedTensor:
    """Draw a sum of outer products of Gaussian unit vectors, and add Gaussian noise.

    Args:
        key: A JAX random key.
        shape: Three or more sides.
        rank: The number of terms, within the reach of :func:`cp`.
        smoothing: If given, all the terms begin as one, so that no decomposition is unique, and
            each vector is then perturbed by Gaussian entries of this relative size.
        cosine: If given instead, every two columns of a factor have exactly this cosine, from 0
            to 1. No side may then be below the rank.
        noise: ‖tensor − clean‖_F / ‖clean‖_F.
        dtype: Real or complex; JAX's default float if None.

    ``smoothing``, ``cosine`` and ``noise`` may be traced.

    Returns:
        A :class:`PlantedTensor`: ``tensor`` and ``clean`` of this shape, ``factors``, and the
        ``instance()`` that bounds and certificates take.

    >>> truth = planted_tensor(jax.random.key(0), (5, 4, 3), 2, smoothing=0.1, noise=1e-6)
    >>> truth.tensor.shape, truth.instance().operators.shape
    ((5, 4, 3), (3, 5, 4))
    """
    if not np.iterable(shape) or len(shape) < 3:
        raise ValueError(f"shape must list 3 or more sides, not {shape!r}")
    sides, dtype = tuple(positive_integer("shape", side) for side in shape), check_dtype(dtype)
    require_memory(8 * math.prod(sides), dtype, "this tensor")
    rank = slices.check_rank(rank, sides)
    check_levels(noise=noise, **{} if smoothing is None else {"smoothing": smoothing})
    if cosine is not None:
        if smoothing is not None or rank > min(sides):
            raise ValueError("cosine needs no smoothing, and no side below the rank")
        if not is_traced(cosine) and not 0 <= float(np.asarray(cosine)) <= 1:
            raise ValueError(f"cosine must be from 0 to 1, not {cosine}")
    return _planted_tensor(key, sides, rank, dtype, smoothing, cosine, noise)
