"""The least noise at which a method fails on one instance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.linalg.shapes import Scalar

_LEAST_STEP, _MOST_STEP = 2**0.5, 1000.0
_RESOLUTION = 1.01
_MOST_NOISE = 100.0  # Beyond it the data are noise alone, and more changes nothing.


class _Search(NamedTuple):
    passed: Scalar
    """The highest level known to succeed."""
    failed: Scalar
    """The lowest level known to fail."""
    level: Scalar
    """The next to try."""


def breaking_noise(error_at: Callable[[Scalar], Scalar], tolerance: Any, dtype: Any) -> Scalar:
    """A level at which the error reaches ``tolerance``, within 1% of one at which it does not.

    The error need not grow steadily, so bisection alone could settle on a later failure. The
    search climbs from rounding level: in strides while a linear response leaves the error below a
    quarter of the tolerance, and then by √2. It bisects only the step that first fails.

    Returns:
        That level; 0 if the method fails without noise, and infinity if it never does.
    """

    def unsettled(search: _Search) -> Any:
        passed, failed, level = search
        return (failed > _RESOLUTION * passed) & (failed > 0) & (level <= _MOST_NOISE)

    def step(search: _Search) -> _Search:
        passed, failed, level = search
        error = error_at(level)
        succeeds = error < tolerance
        failed = jnp.where(succeeds, failed, jnp.where(passed > 0, level, 0))
        passed = jnp.where(succeeds, level, passed)
        stride = jnp.clip(tolerance / (4 * error), _LEAST_STEP, _MOST_STEP).astype(dtype)
        climbed = jnp.where(level < _MOST_NOISE, jnp.minimum(level * stride, _MOST_NOISE), jnp.inf)
        return _Search(
            passed, failed, jnp.where(failed < jnp.inf, (passed * failed) ** 0.5, climbed)
        )

    start = _Search(*(jnp.asarray(x, dtype) for x in (0, jnp.inf, jnp.finfo(dtype).eps)))
    return lax.while_loop(unsettled, step, start).failed
