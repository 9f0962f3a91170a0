"""``decompose`` when the number of blocks is not given."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.status import Status
from rvsd_jax.core.verdict import TRUSTED
from rvsd_jax.discovery.findings import Findings
from rvsd_jax.discovery.known_count import clear_blocks
from rvsd_jax.discovery.precision import stored_precision
from rvsd_jax.discovery.search import search
from rvsd_jax.discovery.split import Split, orthonormal_blocks
from rvsd_jax.discovery.thresholds import CLEAR
from rvsd_jax.linalg.arrays import dagger, generator, is_traced
from rvsd_jax.linalg.inputs import as_numbers, double_precision, working_dtype

Solve = Callable[[int, Any, Any, Any], Decomposition]
"""The chosen method, from the count, the operators, the domain and the codomain."""


def status_of(found: Findings) -> Status:
    """A search is ok only if it settled, and if its blocks can be trusted."""
    if not found.settled:
        return Status.NOT_CONVERGED
    return Status.OK if found.decided and found.uncertainty < TRUSTED else Status.TOO_NOISY


def search_failure(result: Any) -> str | None:
    """Why a search's result is not ok, if the search is to blame."""
    if result.levels is None or result.status not in (Status.TOO_NOISY, Status.NOT_CONVERGED):
        return None
    converged, left = result.status == Status.TOO_NOISY, float(result.next_residual)
    cause = "the noise is too heavy" if converged else "its iteration did not converge"
    if np.isfinite(left):
        cause += f", and the best further split leaves {left:.2g} off its blocks"
    return (
        f"the search did not settle on {len(result.classes)} block(s): {cause}; give the number "
        "or the sizes of the blocks, a tol, or more operators"
    )


def _assemble(
    operators: np.ndarray, spans: list[np.ndarray], found: Findings, status: Status, dtype: Any
) -> Decomposition:
    """The result for operators that are restricted to the spans."""
    split = found.split
    aligned = split.basis, np.linalg.inv(split.rows)
    u, v = (orthonormal_blocks(x, labels) for x, labels in zip(aligned, split[2:], strict=True))
    scale = np.nan if status in (Status.ZERO, Status.NOT_FINITE) else np.abs(operators).max()
    blocks = np.where(split.inside, np.linalg.solve(v, operators / scale @ u), 0)
    misfit = operators / scale - v @ blocks @ np.linalg.inv(u)
    real = np.finfo(dtype).dtype

    def put(x: Any, kind: Any = dtype) -> Array:
        return jax.device_put(np.asarray(x, kind))

    return Decomposition(
        u_basis=put(spans[0] @ u),
        u_labels=put(split.u_labels, np.int32),
        v_basis=put(spans[1] @ v),
        v_labels=put(split.v_labels, np.int32),
        num_blocks=split.count,
        dims=None,
        blocks=put(blocks * scale),
        residual=put(np.linalg.norm(misfit) / np.linalg.norm(operators / scale), real),
        floor=put(np.nan_to_num(found.noise), real),
        gap=put(np.nan_to_num(found.next_residual, nan=1), real),
        uncertainty=put(found.uncertainty, real),
        status=put(status, np.int32),
        copies=(
            put(found.classes, np.int32),
            *(put(span @ x) for span, x in zip(spans, aligned, strict=True)),
        ),
        levels=found.levels,
        next_residual=put(found.next_residual, real),
    )


def clear_decomposition(
    operators: np.ndarray, fewest: int, rng: np.random.Generator
) -> Decomposition | None:
    """:func:`clear_blocks` of finite operators in double precision. Nothing is compiled."""
    if (found := clear_blocks(operators, fewest, rng)) is None:
        return None
    spans = [np.eye(n) for n in operators.shape[:0:-1]]
    return _assemble(operators, spans, found, status_of(found), working_dtype(operators.dtype))


def _by_method(
    given: tuple,
    data: np.ndarray,
    spans: list[np.ndarray],
    found: Findings,
    dtype: Any,
    solve: Solve,
) -> Iterator[Decomposition]:
    """The method's answers with the count found: for the operators as given, and without units.

    The method takes the noise to be white, so the frame where it more likely is comes first.
    """
    assert found.units is not None
    left, right, weights = found.units
    count, spread = found.split.count, max(x.max() / x[x > 0].min() for x in found.units)

    def as_given() -> Decomposition:
        return replace(solve(count, *given), levels=found.levels, next_residual=found.next_residual)

    def without_units() -> Decomposition:
        scaled = solve(count, (weights * (left[:, None] * data * right)).astype(dtype), None, None)
        if not scaled.ok:
            return replace(scaled, levels=found.levels, next_residual=found.next_residual)
        rows = np.linalg.inv(double_precision(scaled.v_basis)) * left
        labels = (np.asarray(x) for x in (scaled.u_labels, scaled.v_labels))
        back = found._replace(
            split=Split(right[:, None] * np.asarray(scaled.u_basis), rows, *labels)
        )
        margins = {name: getattr(scaled, name) for name in ("floor", "gap", "uncertainty")}
        return replace(_assemble(data, spans, back, Status.OK, dtype), copies=None, **margins)

    order = (
        (as_given, without_units) if spread < CLEAR and weights.all() else (without_units, as_given)
    )
    return (attempt() for attempt in order)


def discover(
    operators: Any, domain: Any, codomain: Any, tol: float | None, key: Array | None, solve: Solve
) -> Decomposition:
    """Find the structure. If its blocks are distinct, the method and its verdict take over."""
    given = [x for x in (operators, domain, codomain) if x is not None]
    if is_traced(given, key):
        raise ValueError(
            "the number of blocks sets the shape of the result, so under jit, vmap or grad give "
            "num_blocks or dims; a plain call finds them"
        )
    arrays = [as_numbers(x) for x in given]
    dtype = np.result_type(*(working_dtype(x.dtype) for x in arrays))
    finite = all(np.isfinite(x).all() for x in arrays)
    stored = double_precision(arrays[0])
    spans = [
        np.eye(n) if x is None or not finite else scipy.linalg.orth(double_precision(x))
        for x, n in zip((domain, codomain), stored.shape[:0:-1], strict=True)
    ]
    data = dagger(spans[1]) @ stored @ spans[0] if len(given) > 1 else stored
    if not finite or not data.any():
        whole = Findings(Split.whole(data), np.zeros(1, int), np.nan, ())
        with np.errstate(invalid="ignore"):
            return _assemble(
                data, spans, whole, Status.ZERO if finite else Status.NOT_FINITE, dtype
            )

    precision = stored_precision(stored)
    found = search(data, "equivalence", generator(key), tol=tol, precision=precision, weigh=True)
    status = status_of(found)
    if status == Status.OK and found.plain and found.split.count > 1:
        for result in _by_method((operators, domain, codomain), data, spans, found, dtype, solve):
            if result.ok and np.array_equal(result.sizes, np.stack(found.split.sizes, axis=1)):
                return result
        # Blocks that fit to rounding need no second opinion. Others need the method's.
        if not (found.exact or found.noise < CLEAR * np.finfo(dtype).eps):
            status = Status.TOO_NOISY
    return _assemble(data, spans, found, status, dtype)
