"""The canonical polyadic decomposition."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.tensors import identifiability, slices
from rvsd_jax.applications.tensors.model import (
    CPModel,
    Factors,
    assemble,
    column_norms,
    khatri_rao,
)
from rvsd_jax.applications.tensors.polish import LARGEST_WEIGHTS, best_fit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import (
    cross,
    epsilon,
    inner,
    is_traced,
    matmul,
    safe_sqrt,
)
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank.dense import dominant_basis
from rvsd_jax.lowrank.rank import leading_gap
from rvsd_jax.lowrank.svd import sign_factors, svd

_HIGHEST_CHOSEN_RANK = 40


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CP(Verdict, tuple[Any, ...]):
    """A sum of weighted outer products. It is the pair ``weights, factors`` of TensorLy."""

    weights: Array
    """Descending, and positive unless the decomposition is symmetric."""
    factors: list[Array] = field(repr=False)
    """For each mode, unit columns."""
    residual: Array
    """The relative error over the known entries."""
    status: Array

    def __new__(cls, weights: Array, factors: list[Array], *_: Any, **__: Any) -> "CP":
        return tuple.__new__(cls, (weights, factors))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.weights, self.factors

    @property
    @entry_point
    def approximation(self) -> Array:
        """The tensor that the terms add up to."""
        return assemble([self.factors[0] * self.weights[None], *self.factors[1:]])

    def plot_factors(self, panels: Any = None) -> Any:
        """Draw each mode's factor on its own Matplotlib axes, and return them."""
        from matplotlib.figure import Figure

        if panels is None:
            figure = Figure(figsize=(4 * len(self.factors), 3.5), layout="constrained")
            panels = figure.subplots(1, len(self.factors))
        for mode, (axes, factor) in enumerate(zip(panels, self.factors, strict=True)):
            for number, column in enumerate(np.asarray(factor).real.T):
                axes.plot(column, ".-" if len(column) < 30 else "-", label=f"term {number}")
            axes.set(title=f"mode {mode}", xlabel="index")
        if len(self.weights) <= 10:
            panels[0].legend(frameon=False)
        return panels


def _separate(columns: Array, shape: list[int]) -> Factors:
    """Factors whose Khatri–Rao product is nearest to the columns."""
    factors = []
    for size in shape[:-1]:
        matrices = columns.T.reshape(columns.shape[1], size, -1)
        factors.append(jax.vmap(lambda a: dominant_basis(a, 1)[0][:, 0])(matrices).T)
        columns = jnp.sum(factors[-1].T.conj()[:, :, None] * matrices, axis=1).T
    return [*factors, columns]


def algebraic_factors(
    tensor: Array, mask: Array | None, rank: int, key: Array | None
) -> tuple[Factors, Array, Array]:
    """The factors, the status of their decomposition, and whether the unfoldings have the rank.

    The slices are the operators. The V_j are one factor, and the U_j are dual to another.
    """
    groups, _ = slices.grouping(tensor.shape)
    known = None if mask is None else slices.fold(mask, groups)
    core, bases, weakest = slices.compress(slices.fold(tensor, groups), known, (rank,) * 3)
    out = decompose(
        jnp.moveaxis(core, 2, 0), dims=(1,) * rank, method="spectral", key=key, check=False
    )
    small = out.v_basis, inverse(out.u_basis).T
    # Least squares for the last factor is far less noisy than the blocks are.
    product = khatri_rao(list(small))
    last = matmul(inverse(cross(product, product)), cross(product, core.reshape(rank**2, -1))).T
    factors: dict[int, Array] = {}
    for group, basis, part in zip(groups, bases, (*small, last), strict=True):
        separated = _separate(matmul(basis, part), [tensor.shape[mode] for mode in group])
        factors.update(zip(group, separated, strict=True))
    full = weakest > 100 * epsilon(tensor)
    return [factors[mode] for mode in range(tensor.ndim)], out.status, full


def canonical(factors: Factors, symmetric: bool) -> tuple[Array, Factors]:
    """Weights and unit columns, with a fixed order and fixed signs."""
    units = [x / column_norms(x) for x in factors]
    units = [x * sign_factors(x) for x in units]
    if symmetric:
        mean = sum(x * jnp.sign(jnp.sum(x.conj() * units[0], axis=0, keepdims=True)) for x in units)
        units = [mean / column_norms(jnp.asarray(mean))] * len(units)
    weights = math.prod(jnp.sum(u.conj() * x, axis=0) for u, x in zip(units, factors, strict=True))
    weights = jnp.asarray(weights)
    if not symmetric:
        units[0], weights = units[0] * (weights / jnp.abs(weights))[None], jnp.abs(weights)
    order = jnp.argsort(-jnp.abs(weights))
    return weights[order], [x[:, order] for x in units]


@partial(jax.jit, static_argnums=(2, 3, 4))
def _cp(
    tensor: Array, mask: Array | None, rank: int, symmetric: bool, polish: bool, key: Array | None
) -> CP:
    data, norm = slices.to_unit(tensor, mask)
    model = CPModel(data, mask)
    factors, status, full = algebraic_factors(
        lax.stop_gradient(data) if polish else data, mask, rank, key
    )
    factors = model.start_from(factors)
    if polish:
        factors, trapped = best_fit(model, factors, (status != 0) | (mask is not None))
    weights, units = canonical(factors, symmetric)
    error = model.squared_error([units[0] * weights[None], *units[1:]])
    free_error = model.squared_error(factors) if symmetric else error
    if polish:
        # An exact fit from a degenerate algebra is one of many.
        inexact = free_error > 2e4 * epsilon(data) ** 2
        status = first_failure(
            (Status.DEGENERATE, (status != Status.DEGENERATE) | inexact),
            (Status.NOT_CONVERGED, inner(factors[0], factors[0]) < LARGEST_WEIGHTS),
            (Status.NOT_CONVERGED, ~trapped),
        )
    status = either_failure(status, identifiability.verdict(model, factors, free_error))
    if symmetric:
        agree = error < 4 * free_error + 1e-4
        status = either_failure(status, first_failure((Status.TOO_NOISY, agree)))
    early = first_failure(
        (Status.NOT_FINITE, jnp.isfinite(norm)),
        (Status.ZERO, norm > 0),
        (Status.RANK_DEFICIENT, full),
    )
    status = either_failure(early, status)
    return CP(weights * norm, units, safe_sqrt(error), status)


def choose_rank(tensor: Array, mask: Array | None) -> int:
    """The widest gap among the leading singular values of the row unfolding."""
    if is_traced(tensor, mask):
        raise ValueError("give rank under jit, vmap or grad; a plain call chooses it")
    groups, most = slices.grouping(tensor.shape)
    folded = slices.fold(slices.to_unit(tensor, mask)[0], groups)
    unfolding = folded.reshape(len(folded), -1)
    count = min(most + 1, _HIGHEST_CHOSEN_RANK + 1, *unfolding.shape)
    values = np.nan_to_num(svd(unfolding, count, tol=1e-2, check=False).s)
    if len(values) < 3 or not values[0] > 0:
        return 1
    return min(leading_gap(values, len(values) * epsilon(unfolding) * values[0], 100)[0], most)


@entry_point
@maskable
def cp(
    tensor: Any,
    rank: int | None = None,
    *,
    mask: Any = None,
    symmetric: bool = False,
    polish: bool = True,
    key: Array | None = None,
    check: bool = True,
) -> CP:
    """Write a tensor of order 3 or more as a sum of outer products, without random restarts.

    Works under jit, vmap and grad. The modes are grouped into rows, columns and slices; the rank
    can reach the smaller of the first two, whose factors must have independent columns.

    Args:
        tensor: Real or complex. In a plain call, NaN marks a missing entry.
        rank: Static. If None, a plain call takes the widest gap in an unfolding's spectrum.
        mask: True where an entry is known. Under a transformation it is the way to mark gaps.
        symmetric: Whether the tensor is symmetric, so that all the factors are one.
        polish: Whether to go on from the algebraic answer to the nearest least-squares fit.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.

    Returns:
        A :class:`CP`, with ``weights`` of shape (rank,) and, for each mode, a factor of shape
        (side, rank).

    >>> cube = np.zeros((2, 2, 2))
    >>> cube[0, 0, 0], cube[1, 1, 1] = 2, 3
    >>> np.round(cp(cube, 2, polish=False).weights).tolist()
    [3.0, 2.0]
    """
    array, known = slices.check_tensor(tensor, mask)
    require_memory(8 * array.size, array.dtype, "this tensor")
    most = slices.grouping(array.shape)[1]
    rank = choose_rank(array, known) if rank is None else positive_integer("rank", rank)
    if rank > most:
        raise ValueError(
            f"no flattening of shape {array.shape} reaches rank {rank}; the most is {most}"
        )
    if symmetric and len(set(array.shape)) > 1:
        raise ValueError(f"a symmetric tensor has equal sides, not shape {array.shape}")
    result = _cp(array, known, rank, symmetric, polish, key)
    return checked(result, ("weights", "factors"), slices.CAUSES) if check else result
