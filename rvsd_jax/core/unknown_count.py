"""``decompose`` when the number of blocks is not given."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from rvsd_jax.core.discovery.search import search
from rvsd_jax.core.discovery.structure import Structure
from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.status import Status
from rvsd_jax.linalg.arrays import dagger, generator, is_traced
from rvsd_jax.linalg.inputs import double_precision

_LARGEST_RESIDUAL = 0.3


def _orthonormal(basis: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.hstack([np.linalg.qr(basis[:, labels == k])[0] for k in np.unique(labels)])


def _assemble(
    operators: np.ndarray, spans: list[np.ndarray], found: Structure, status: Status, dtype: Any
) -> Decomposition:
    """The result for operators that are restricted to the spans."""
    aligned = found.basis, np.linalg.inv(found.rows)
    u, v = _orthonormal(aligned[0], found.u_labels), _orthonormal(aligned[1], found.v_labels)
    inside = found.v_labels[:, None] == found.u_labels
    scale = np.abs(operators).max() if status == Status.OK else np.nan
    blocks = np.where(inside, np.linalg.inv(v) @ (operators / scale) @ u, 0)
    misfit = operators / scale - v @ blocks @ np.linalg.inv(u)
    real = np.finfo(dtype).dtype
    residual = np.linalg.norm(misfit) / np.linalg.norm(operators / scale)
    if status == Status.OK and not residual < _LARGEST_RESIDUAL:
        status = Status.TOO_NOISY

    def put(x: Any, kind: Any = dtype) -> Array:
        return jax.device_put(np.asarray(x, kind))

    return Decomposition(
        u_basis=put(spans[0] @ u),
        u_labels=put(found.u_labels, np.int32),
        v_basis=put(spans[1] @ v),
        v_labels=put(found.v_labels, np.int32),
        num_blocks=len(found.classes),
        dims=None,
        blocks=put(blocks * scale),
        residual=put(residual, real),
        floor=put(found.floor, real),
        gap=put(found.gap, real),
        uncertainty=put(found.floor / found.gap, real),
        status=put(status, np.int32),
        copies=(
            put(found.classes, np.int32),
            *(put(span @ x) for span, x in zip(spans, aligned, strict=True)),
        ),
    )


def discover(
    operators: Array,
    domain: Array | None,
    codomain: Array | None,
    key: Array | None,
    solve: Callable[[int], Decomposition],
) -> Decomposition:
    """Find the structure; ``solve`` takes over when it has distinct blocks and nothing else."""
    given = [x for x in (operators, domain, codomain) if x is not None]
    if is_traced(given, key):
        raise ValueError(
            "the number of blocks sets the shape of the result, so under jit, vmap or grad give "
            "num_blocks or dims; a plain call finds them"
        )
    dtype = jnp.result_type(*given)
    finite = all(np.isfinite(x).all() for x in given)
    spans = [
        np.eye(n) if x is None or not finite else scipy.linalg.orth(double_precision(x))
        for x, n in zip((domain, codomain), operators.shape[:0:-1], strict=True)
    ]
    data = double_precision(np.asarray(operators, dtype))
    data = dagger(spans[1]) @ data @ spans[0] if len(given) > 1 else data
    if not finite or not data.any():
        u, v = (np.eye(x.shape[1]) for x in spans)
        whole = Structure(u, v, np.zeros(len(u), int), np.zeros(len(v), int), np.zeros(1, int))
        with np.errstate(invalid="ignore"):
            return _assemble(
                data, spans, whole, Status.ZERO if finite else Status.NOT_FINITE, dtype
            )
    found = search(data, "equivalence", None, generator(key))
    if found.simple and (result := solve(len(found.classes))).ok:
        sizes = np.stack([np.bincount(found.u_labels), np.bincount(found.v_labels)], axis=1)
        if np.array_equal(result.sizes, sizes):
            return result
    return _assemble(data, spans, found, Status.OK, dtype)
