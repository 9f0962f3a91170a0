"""The canonical polyadic decomposition."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.starts import Start, Started
from rvsd_jax.applications.tensors import identifiability, slices
from rvsd_jax.applications.tensors.model import (
    CPModel,
    Factors,
    assemble,
    column_norms,
)
from rvsd_jax.applications.tensors.operators import TensorOperators, reduce_tensor
from rvsd_jax.applications.tensors.polish import LARGEST_WEIGHTS, best_fit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition, Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import (
    epsilon,
    inner,
    is_traced,
    safe_sqrt,
)
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.lowrank.rank import leading_gap
from rvsd_jax.lowrank.svd import sign_factors, svd

_HIGHEST_CHOSEN_RANK = 40


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CP(Verdict, Started, tuple[Any, ...]):
    """A sum of weighted outer products. It is the pair ``weights, factors`` of TensorLy."""

    weights: Array
    """Descending, and positive unless the decomposition is symmetric."""
    factors: list[Array] = field(repr=False)
    """For each mode, unit columns."""
    residual: Array
    """The relative error over the known entries."""
    status: Array
    decomposition: Decomposition | None = field(default=None, repr=False)
    """Of the :func:`tensor_operators`, before any polish. With polish it has no derivative."""
    start_code: Array | None = field(default=None, repr=False)
    """``start`` as a number, which is 0 for the decomposition."""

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


@partial(jax.jit, static_argnums=(4, 5))
def _finish(
    tensor: Array,
    mask: Array | None,
    made: TensorOperators,
    decomposition: Decomposition,
    symmetric: bool,
    polish: bool,
) -> CP:
    """From the blocks to polished terms and their verdict."""
    data, norm = slices.to_unit(tensor, mask)
    model, status = CPModel(data, mask), decomposition.status
    factors = replace(made, operators=made.operators / norm).recover(decomposition)
    factors, start = model.start_from(factors), jnp.int32(Start.DECOMPOSITION)
    if polish:
        factors, trapped, start = best_fit(model, factors, (status != 0) | (mask is not None))
        decomposition = no_derivative("the decomposition of a polished fit", decomposition, tensor)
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
        (Status.RANK_DEFICIENT, made.ok),
    )
    status = either_failure(early, status)
    return CP(weights * norm, units, safe_sqrt(error), status, decomposition, start)


def _cp(
    tensor: Array,
    mask: Array | None,
    rank: int,
    method: Method | OwnMethod,
    symmetric: bool,
    polish: bool,
    key: Array | None,
) -> CP:
    made = reduce_tensor(lax.stop_gradient(tensor) if polish else tensor, mask, rank)
    spaces: dict[str, Any] = {"domain": made.domain, "codomain": made.codomain}
    out = decompose(made.operators, dims=made.dims, **spaces, method=method, key=key, check=False)
    return _finish(tensor, mask, made, out, symmetric, polish)


_compiled_cp = jax.jit(_cp, static_argnums=(2, 3, 4, 5))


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
    method: Method | OwnMethod = "spectral",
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
        method: That of :func:`decompose`, for the algebraic answer.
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
    rank = choose_rank(array, known) if rank is None else rank
    rank = slices.check_rank(rank, array.shape)
    if symmetric and len(set(array.shape)) > 1:
        raise ValueError(f"a symmetric tensor has equal sides, not shape {array.shape}")
    # A caller's own method runs outside any jit of ours.
    run = _compiled_cp if isinstance(method, str) else _cp
    result = run(array, known, rank, method, symmetric, polish, key)
    return checked(result, ("weights", "factors"), slices.CAUSES) if check else result
