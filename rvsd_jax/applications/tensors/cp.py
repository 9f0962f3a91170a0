"""The canonical polyadic decomposition."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.starts import Start, Started
from rvsd_jax.applications.tensors import diagnostics, identifiability, slices
from rvsd_jax.applications.tensors.alternating import require_room
from rvsd_jax.applications.tensors.model import (
    CPModel,
    Factors,
    assemble,
    column_norms,
)
from rvsd_jax.applications.tensors.operators import TensorOperators, reduce_tensor
from rvsd_jax.applications.tensors.polish import LARGEST_WEIGHTS, best_fit
from rvsd_jax.applications.tensors.rank import Choice, choose_rank
from rvsd_jax.applications.tensors.restarts import restarted_fit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition, Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import (
    epsilon,
    inner,
    safe_divide,
    safe_sqrt,
)
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.lowrank.svd import sign_factors


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CP(Verdict, Started, tuple[Any, ...]):
    """A sum of weighted outer products. It is the pair ``weights, factors`` of TensorLy.

    Attributes:
        weights: Descending, and positive unless the decomposition is symmetric.
        factors: For each mode, unit columns.
        residual: The relative error over the known entries.
        status: An integer from :class:`Status`.
        decomposition: Of the :func:`tensor_operators`, before any polish. With polish it has no
            derivative.
        start_code: ``start`` as a number, which is 0 for the decomposition.
        data: The tensor and the mask of its known entries, for the diagnostics.
    """

    weights: Array
    factors: list[Array] = field(repr=False)
    residual: Array
    status: Array
    decomposition: Decomposition | None = field(default=None, repr=False)
    start_code: Array | None = field(default=None, repr=False)
    data: tuple[Array, Array | None] | None = field(default=None, repr=False)

    def __new__(cls, weights: Array, factors: list[Array], *_: Any, **__: Any) -> CP:
        return tuple.__new__(cls, (weights, factors))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.weights, self.factors

    @property
    @entry_point
    def approximation(self) -> Array:
        """The tensor that the terms add up to."""
        return assemble([self.factors[0] * self.weights[None], *self.factors[1:]])

    @property
    def uncertainty(self) -> Array:
        """Shape (rank,). The standard error of each term's direction, as an angle.

        It is that of a least-squares fit, to first order, for noise like the residual's.
        """
        return self._diagnostic(diagnostics.uncertainty)

    @property
    def core_consistency(self) -> Array:
        """Near 100 if these terms need not interact, and below 50 if the rank is too high."""
        return self._diagnostic(diagnostics.core_consistency)

    @property
    def leverages(self) -> list[Array]:
        """For each mode, how far each slice decides the fit, from 0 to 1. They add to the rank."""
        return self._diagnostic(diagnostics.leverages)

    @property
    def slice_residuals(self) -> list[Array]:
        """For each mode, the root mean square misfit of each slice's known entries."""
        return self._diagnostic(diagnostics.slice_residuals)

    @entry_point
    def _diagnostic(self, measure: Callable[[diagnostics.Fitted], Any]) -> Any:
        if self.data is None:
            raise ValueError("this result does not hold its tensor")
        return _diagnose(measure, *self.data, self.weights, self.factors)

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


@partial(jax.jit, static_argnums=0)
def _diagnose(measure: Any, tensor: Array, mask: Any, weights: Array, factors: Factors) -> Any:
    arrays = tensor, mask, weights, factors
    if weights.ndim > 1:
        return jax.vmap(partial(_diagnose, measure))(*arrays)
    found = measure(diagnostics.Fitted.of(*lax.stop_gradient(arrays)))
    return no_derivative(measure.__name__, found, arrays)


def canonical(factors: Factors, symmetric: bool) -> tuple[Array, Factors]:
    """Weights and unit columns, with a fixed order and fixed signs."""
    units = [safe_divide(x, column_norms(x)) for x in factors]
    units = [jnp.where(column_norms(x) == 0, 0, x * sign_factors(x)) for x in units]
    if symmetric:
        mean = sum(x * jnp.sign(jnp.sum(x.conj() * units[0], axis=0, keepdims=True)) for x in units)
        units = [mean / column_norms(jnp.asarray(mean))] * len(units)
    weights = math.prod(jnp.sum(u.conj() * x, axis=0) for u, x in zip(units, factors, strict=True))
    weights = jnp.asarray(weights)
    if not symmetric:
        phases, weights = safe_divide(weights, jnp.abs(weights)), jnp.abs(weights)
        units[0] = units[0] * phases[None]
    order = jnp.argsort(-jnp.abs(weights))
    return weights[order], [x[:, order] for x in units]


class _Options(NamedTuple):
    symmetric: bool
    nonnegative: bool
    polish: bool


@partial(jax.jit, static_argnums=4)
def _finish(
    tensor: Array,
    mask: Array | None,
    made: TensorOperators,
    decomposition: Decomposition,
    options: _Options,
) -> CP:
    """From the blocks to polished terms and their verdict."""
    data, norm = slices.to_unit(tensor, mask)
    symmetric, nonnegative, polish = options
    model, status = CPModel(data, mask), decomposition.status
    factors = replace(made, operators=made.operators / norm).recover(decomposition)
    factors, start = model.start_from(factors), jnp.int32(Start.DECOMPOSITION)
    if polish:
        if mask is None and not nonnegative:
            factors, start, trapped = best_fit(model, factors, status != 0)
        else:
            constrained = replace(model, nonnegative=nonnegative)
            factors, start, trapped = restarted_fit(constrained, factors)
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
    options: _Options,
    key: Array | None,
) -> CP:
    made = reduce_tensor(lax.stop_gradient(tensor) if options.polish else tensor, mask, rank)
    spaces: dict[str, Any] = {"domain": made.domain, "codomain": made.codomain}
    out = decompose(made.operators, dims=made.dims, **spaces, method=method, key=key, check=False)
    return _finish(tensor, mask, made, out, options)


_compiled_cp = jax.jit(_cp, static_argnums=(2, 3, 4))


@entry_point
@maskable
def cp(
    tensor: Any,
    rank: int | None = None,
    *,
    mask: Any = None,
    symmetric: bool = False,
    nonnegative: bool = False,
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
        rank: Static. If None, a plain call takes the one beyond which a term gains far less,
            and fails if there is none.
        mask: True where an entry is known. Under a transformation it is the way to mark gaps.
        symmetric: Whether the tensor is symmetric, so that all the factors are one.
        nonnegative: Whether no entry of a factor may be negative. The tensor's own may be.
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
    array, known = slices.check_tensor(tensor, mask, nonnegative)
    if nonnegative and not polish:
        raise ValueError("nonnegative factors need polish: the algebraic ones have any sign")
    rank, doubt = choose_rank(array, known, nonnegative) if rank is None else Choice(rank)
    rank = slices.check_rank(rank, array.shape)
    if symmetric and len(set(array.shape)) > 1:
        raise ValueError(f"a symmetric tensor has equal sides, not shape {array.shape}")
    if known is not None or nonnegative:
        require_room(CPModel(array, known), rank)
    # A caller's own method runs outside any jit of ours.
    run = _compiled_cp if isinstance(method, str) else _cp
    result = run(array, known, rank, method, _Options(symmetric, nonnegative, polish), key)
    result = replace(result, data=(array, known))
    return judged(result, doubt, check)


def judged(result: CP, doubt: str | None, check: bool = True) -> CP:
    """The result, failed also if its rank was chosen with this doubt."""
    causes = {Status.TOO_NOISY: doubt} if doubt else slices.CAUSES
    result = replace(result, status=jnp.int32(Status.TOO_NOISY)) if doubt else result
    return checked(result, ("weights", "factors"), causes) if check else result
