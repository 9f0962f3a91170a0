"""A weight for each operator. Weighted least squares is plain least squares on w_i B_i."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rvsd_jax.core.options import check_operators
from rvsd_jax.core.result import Decomposition
from rvsd_jax.linalg.arrays import is_traced
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.shapes import Operators, Weights


def check_weights(operators: Any, weights: Any) -> tuple[Operators, Weights]:
    """Both as arrays. Require one positive weight for each operator."""
    operators, array = check_operators(operators), as_inexact(weights, "weights")
    if array.shape != operators.shape[:1] or jnp.iscomplexobj(array):
        raise ValueError(
            f"weights must hold one real number for each of the {len(operators)} operators, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if not is_traced(array) and not all(0 < x < np.inf for x in np.asarray(array)):
        raise ValueError("weights must be positive and finite; to ignore an operator, remove it")
    return operators, array


def _factors(weights: Weights, like: Operators) -> Operators:
    """The weights over their largest. A traced one that is not positive becomes NaN."""
    relative = weights / lax.stop_gradient(jnp.max(weights))
    return jnp.where(weights > 0, relative, jnp.nan).astype(like.dtype)[:, None, None]


@jax.jit
def weighted(operators: Operators, weights: Weights) -> Operators:
    """The operators w_i B_i, up to a common factor."""
    return operators * _factors(weights, operators)


@jax.jit
def _divided(blocks: Operators, weights: Weights) -> Operators:
    return blocks / _factors(weights, blocks)


def unweighted(result: Decomposition, weights: Any) -> Decomposition:
    """The result for the operators as given, from that for the ``weighted`` ones."""
    if weights is None:
        return result
    return replace(result, blocks=_divided(result.blocks, weights), weights=weights)
