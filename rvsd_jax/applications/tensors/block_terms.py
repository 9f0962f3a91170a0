"""Block term decompositions of third-order tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.tensors import identifiability, slices
from rvsd_jax.applications.tensors.model import CPModel
from rvsd_jax.applications.tensors.polish import polished
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.adjoint import adjoint_operator
from rvsd_jax.core.eigen_split import eigen_split
from rvsd_jax.core.null_space import NullSpace, null_space
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import cross, einsum, epsilon, inner, matmul, probe, safe_sqrt
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import inverse, left_inverse, orthonormal
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank.dense import dominant_basis


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockTerms(Verdict):
    """Term r is ``cores[r]`` with its first two axes carried by the pair ``factors[r]``.

    Attributes:
        factors: For each term, orthonormal columns in the first and in the second mode.
        cores: Shape (L, M, K). For a term (L, L, 1), every slice is a multiple of one matrix.
        residual: The relative error over the known entries.
        status: An integer from :class:`Status`.
    """

    factors: list[tuple[Array, Array]] = field(repr=False)
    cores: list[Array] = field(repr=False)
    residual: Array
    status: Array

    @property
    @entry_point
    def terms(self) -> list[Array]:
        """The tensors that add up to the approximation."""
        pairs = zip(self.factors, self.cores, strict=True)
        return [einsum("ia,jb,abk->ijk", *pair, core) for pair, core in pairs]

    @property
    @entry_point
    def approximation(self) -> Array:
        """Their sum."""
        return jnp.sum(jnp.stack(self.terms), axis=0)


def _centre(space: NullSpace, count: int) -> NullSpace:
    """The centre of an algebra of full matrix blocks, which the block projectors span.

    Averaging Σ x_a · X · x^a over a basis and its dual under the trace maps X into the centre.
    """
    sides = space.d, space.e
    dual = inverse(sum(einsum("aij,bji->ab", x, x) for x in sides))
    mixing = probe((2 * count + 2, len(space.d)), space.d.dtype, stream=9)

    def average(x: Array) -> Array:
        left = einsum("aij,rjk->raik", x, einsum("ra,aij->rij", mixing, x))
        return einsum("raik,akl->ril", left, einsum("ab,bij->aij", dual, x))

    rows = replace(space, d=average(space.d), e=average(space.e)).rows
    d, e = jnp.split(dominant_basis(rows.T, count)[0].T, [space.d[0].size], axis=1)
    return replace(
        space, d=d.reshape(count, *space.d.shape[1:]), e=e.reshape(count, *space.e.shape[1:])
    )


def _split_columns(a: Array, sizes: Sequence[int]) -> list[Array]:
    return jnp.split(a, np.cumsum(sizes)[:-1], axis=1)


def _one_vector_each(
    data: Array, mask: Array | None, ranks: tuple[int, ...], polish: bool, key: Array | None
) -> tuple[list[Array], list[Array], list[Array], Array]:
    """Terms (L, L, 1): a CP model whose last factor repeats each column L times."""
    total, count = sum(ranks), len(ranks)
    source = lax.stop_gradient(data) if polish else data
    core, bases, weakest = slices.compress(source, mask, (total, total, max(count, 2)))
    operators = jnp.moveaxis(core, 2, 0)
    whole = sum(rank**2 for rank in ranks)
    space = null_space(adjoint_operator(operators, whiten=True), whole, reduced=True)
    split = eigen_split(_centre(space, count), dims=ranks, spaced=True, key=key)
    blocks = matmul(inverse(split.v_basis), matmul(operators, split.u_basis))
    left, last = [], []
    for columns, end, rank in zip(
        _split_columns(split.v_basis, ranks), np.cumsum(ranks), ranks, strict=True
    ):
        block = blocks[:, end - rank : end, end - rank : end].reshape(len(blocks), -1)
        last.append(dominant_basis(block, 1)[0])
        left.append(matmul(columns, cross(last[-1], block).reshape(rank, rank)))
    small = jnp.hstack(left), inverse(split.u_basis).T, jnp.hstack(last)
    model = CPModel(data, mask, ranks)
    point = model.start_from(list(map(matmul, bases, small, strict=True)))
    a, b, c = polished(model, point) if polish else point
    cores = [
        jnp.eye(rank, dtype=c.dtype)[:, :, None] * c[None, None, :, r]
        for r, rank in enumerate(ranks)
    ]
    status = first_failure(
        (Status.RANK_DEFICIENT, weakest > 100 * epsilon(data)),
        (Status.DEGENERATE, space.gap > epsilon(data) ** 0.4),
        (Status.TOO_NOISY, (space.floor < 0.7 * space.gap) & (split.defect < 0.5)),
        (Status.WRONG_SIZES, split.sizes_match),
    )
    identified = identifiability.verdict(model, [a, b, c], model.squared_error([a, b, c]))
    status = either_failure(status, identified)
    return _split_columns(a, ranks), _split_columns(b, ranks), cores, status


def _free_slices(
    data: Array, ranks: tuple[tuple[int, int], ...], polish: bool, key: Array | None
) -> tuple[list[Array], list[Array], list[Array], Array]:
    """Terms (L, M, ·): the decomposition of the slices, as it stands."""
    out = decompose(
        jnp.moveaxis(data, 2, 0),
        dims=[(m, rank) for rank, m in ranks],
        method="refined" if polish else "spectral",
        key=key,
        check=False,
    )
    rows, columns = zip(*ranks, strict=True)
    corners = zip(np.cumsum(ranks, axis=0), ranks, strict=True)
    cores = [jnp.moveaxis(out.blocks[:, i - h : i, j - w : j], 0, 2) for (i, j), (h, w) in corners]
    dual = left_inverse(out.u_basis).T
    return _split_columns(out.v_basis, rows), _split_columns(dual, columns), cores, out.status


@partial(jax.jit, static_argnums=(2, 3))
def _block_terms(
    tensor: Array, mask: Array | None, ranks: Any, polish: bool, key: Array | None
) -> BlockTerms:
    data, norm = slices.to_unit(tensor, mask)
    if isinstance(ranks[0], int):
        lefts, rights, cores, status = _one_vector_each(data, mask, ranks, polish, key)
    else:
        lefts, rights, cores, status = _free_slices(data, ranks, polish, key)
    factors = [(orthonormal(a), orthonormal(b)) for a, b in zip(lefts, rights, strict=True)]
    cores = [
        einsum("ia,jb,abk->ijk", cross(p, a), cross(q, b), core)
        for (p, q), a, b, core in zip(factors, lefts, rights, cores, strict=True)
    ]
    misfit = BlockTerms(factors, cores, norm, status).approximation - data
    misfit = misfit if mask is None else jnp.where(mask, misfit, 0)
    early = first_failure((Status.NOT_FINITE, jnp.isfinite(norm)), (Status.ZERO, norm > 0))
    cores, status = [core * norm for core in cores], either_failure(early, status)
    return BlockTerms(factors, cores, safe_sqrt(inner(misfit, misfit)), status)


def _check_ranks(ranks: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Either every term's L, or every term's (L, M)."""
    given = [tuple(x) if np.iterable(x) else (x, x, 1) for x in ranks] if np.iterable(ranks) else []
    tied = [len(x) == 3 and x[2] == 1 and x[0] == x[1] for x in given]
    free = [len(x) == 2 or (len(x) == 3 and x[2] is None) for x in given]
    if not given or not (all(tied) or all(free)):
        raise ValueError(
            f"ranks must list all terms as L or (L, L, 1), or all as (L, M), not {ranks}"
        )
    pairs = tuple((positive_integer("ranks", x[0]), positive_integer("ranks", x[1])) for x in given)
    totals = np.sum(pairs, axis=0)
    if len(shape) != 3 or totals[0] > shape[0] or totals[1] > shape[1] or shape[2] < 2:
        raise ValueError(
            f"these ranks need three axes of at least ({totals[0]}, {totals[1]}, 2), not {shape}"
        )
    return tuple(rank for rank, _ in pairs) if all(tied) else pairs


@entry_point
@maskable
def block_terms(
    tensor: Any,
    ranks: Sequence[Any],
    *,
    mask: Any = None,
    polish: bool = True,
    key: Array | None = None,
    check: bool = True,
) -> BlockTerms:
    """Write a third-order tensor as a sum of terms of low multilinear rank.

    Works under jit, vmap and grad. The terms' subspaces must be independent in each of the first
    two modes.

    Args:
        tensor: Real or complex, with three axes.
        ranks: For each term, L or (L, L, 1) for a matrix of rank L times a vector; or, for each
            term, (L, M) for one with no constraint in the third mode.
        mask: As in ``cp``. Only terms (L, L, 1) allow missing entries.
        polish, key, check: As in ``cp``.

    Returns:
        A :class:`BlockTerms`. For a tensor of shape (I, J, K), each term has ``factors`` of
        shapes (I, L) and (J, M), and a core of shape (L, M, K).

    >>> first, second = np.random.default_rng(0).normal(size=(2, 3, 4))
    >>> tensor = np.einsum("i,j,k", *first) + np.einsum("i,j,k", *second)
    >>> [core.shape for core in block_terms(tensor, (1, 1), polish=False).cores]
    [(1, 1, 4), (1, 1, 4)]
    """
    array, known = slices.check_tensor(tensor, mask)
    static = _check_ranks(ranks, array.shape)
    if known is not None and not isinstance(static[0], int):
        raise ValueError("terms (L, M) need every entry, but some are missing or NaN")
    if isinstance(static[0], int):
        # The adjoint algebra has Σ L² elements, and each is averaged 2s + 2 times.
        elements = sum(rank**2 for rank in static) * (2 * len(static) + 2)
        require_memory(2 * elements * sum(static) ** 2, array.dtype, "a split into these terms")
    result = _block_terms(array, known, static, polish, key)
    return checked(result, ("factors", "cores"), slices.CAUSES) if check else result
