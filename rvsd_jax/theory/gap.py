"""The singular value that a decomposition's ``gap`` estimates, computed in full."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import Method, check_count, check_operators
from rvsd_jax.linalg.arrays import inner, poisoned, safe_sqrt
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Operators, Scalar
from rvsd_jax.linalg.stacks import to_stack
from rvsd_jax.linalg.whitening import whiten
from rvsd_jax.solvers.coupling import couple
from rvsd_jax.theory.extremes import adjoint_singular_value, eigenvalue


@entry_point
@maskable
def spectral_gap(operators: ArrayLike, num_blocks: int, *, method: Method = "refined") -> Scalar:
    """The (s+1)-th smallest singular value of the adjoint operator, where typical ones are 1.

    The ``gap`` of a decomposition is a quick estimate of this, and has no derivative. This one is
    exact and has a first derivative, in O(n⁶) time and O(n⁴) memory. Works under jit and vmap.

    Args:
        operators: Shape (m, dim V, dim U), real or complex.
        num_blocks: s, static.
        method: "published" takes the operators as they are, scaled to ‖B‖_F² = dim U. The others
            whiten them and eliminate E; values below the root of machine epsilon are then lost.

    Returns:
        A scalar, which is near 0 if the operators nearly have more than s blocks.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10)
    >>> [bool(spectral_gap(truth.clean, s) > 0.1) for s in (1, 2)]
    [False, True]
    """
    check_choice("method", method, Method)
    array = check_operators(operators)
    _, dim_v, dim_u = array.shape
    count = check_count(num_blocks, dim_u, dim_v)
    if count >= dim_u**2:
        raise ValueError("the operators need at least 2 columns")
    require_memory(4 * dim_u**4, array.dtype, "this singular value")
    return _gap(array, count, method == "published")


@partial(jax.jit, static_argnums=(1, 2))
def _gap(operators: Operators, count: int, published: bool) -> Scalar:
    stack = to_stack(operators) / lax.stop_gradient(jnp.max(jnp.abs(operators)))
    if published:
        matrix = stack / jnp.sqrt(inner(stack, stack) / operators.shape[2])
        value = adjoint_singular_value(matrix, count)
    else:
        matrix = couple(whiten(stack)[0]).dense_schur(0)
        value = safe_sqrt(eigenvalue(matrix, count))
    return poisoned(value, jnp.all(jnp.isfinite(matrix)))
