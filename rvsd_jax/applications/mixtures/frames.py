"""Taking the origin and the unit of each column out of a mixture's samples, and putting them back.

Samples on the host may have more digits than JAX's dtype. They are standardised before they are
rounded, and what is put back is rounded only if that loses nothing that matters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.inputs import double_precision, working_dtype


class Frame(NamedTuple):
    """A sample is origin + units · its standard form. All is NumPy, or all is JAX."""

    origin: Any
    units: Any

    @staticmethod
    def of_rows(x: np.ndarray, centred: bool, one_unit: bool) -> Frame:
        """In which host samples are at most 1 in size."""
        some = x[:: max(1, len(x) // 1000)]
        low, high, some = (
            np.nan_to_num(double_precision(part), posinf=0, neginf=0)
            for part in (x.min(axis=0), x.max(axis=0), some)
        )
        # The median keeps most digits where most samples are.
        origin = np.median(some, axis=0) * centred
        largest = np.maximum(high - origin, origin - low)
        common = largest.max() or 1.0
        return Frame(origin, np.where((largest == 0) | one_unit, common, largest))

    @staticmethod
    def of_mixture(components: Components) -> Frame:
        """On the host: centred on the heaviest component, in units of its spread."""
        _, means, covariances = (np.asarray(x[0], float) for x in jax.device_get(components))
        return Frame(means, np.sqrt(np.abs(np.diagonal(covariances))))

    @property
    def inverse(self) -> Frame:
        """In which the standard form is the original."""
        return Frame(-self.origin / self.units, 1 / self.units)

    @property
    def log_volume(self) -> Any:
        """What a log density loses on the way back."""
        if isinstance(self.units, Array):
            return jnp.sum(jnp.log(self.units))
        return float(np.log(self.units).sum())

    def standard_rows(self, x: Any) -> Any:
        with np.errstate(invalid="ignore", over="ignore"):  # The status reports these.
            return (double_precision(x, "samples") - self.origin) / self.units

    def standard_components(self, components: Components) -> Components:
        weights, means, covariances = jax.device_get(components)
        return Components(
            weights, self.standard_rows(means), covariances / self.units / self.units[:, None]
        )

    def original_components(self, components: Components) -> Components:
        (weights, means, covariances), units = components, self.units[None]
        covariances = covariances * units[:, None] * units[:, :, None]
        return Components(weights, self.origin[None] + means * units, covariances)


def standardize(
    x: Array, weights: Array, centred: bool, one_unit: bool
) -> tuple[Array, Frame, Array]:
    """Samples of mean square 1, their frame, and whether any of them differ from its origin."""
    # Differences from a sample are exact under a large offset, which would round a mean.
    anchor = lax.stop_gradient(x[jnp.argmax(weights)]) * centred
    x = x - anchor[None]
    mean = matmul(weights, x) * centred
    x = x - mean[None]
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), axis=0))
    top = jnp.max(largest)
    sizes = jnp.where((largest == 0) | one_unit, top, largest)
    squares = matmul(weights, (lax.stop_gradient(x) / sizes[None]) ** 2)
    units = sizes * jnp.sqrt(jnp.where((squares == 0) | one_unit, jnp.mean(squares), squares))
    return x / units[None], Frame(anchor + mean, units), top > 0


def narrowed(components: Components) -> Components:
    """Host components in JAX's dtype, unless that would move a mean or lose a variance."""
    dtype, variances = working_dtype(float), np.diagonal(components.covariances, 0, 1, 2)
    limits, variances = np.finfo(dtype), np.abs(variances)
    with np.errstate(over="ignore"):
        moved = np.abs(components.means.astype(dtype) - components.means)
    lost = (
        (moved > 0.01 * np.sqrt(variances)) | (variances < limits.tiny) | (variances > limits.max)
    )
    if lost.any():
        return components
    return jax.device_put(jax.tree.map(lambda x: x.astype(dtype), components))


def require_resolved(x: np.ndarray, found: Components, predict: Callable[[Any], Array]) -> None:
    """Refuse a component whose samples differ on the host, but hardly once they are rounded."""
    eps = np.finfo(found.means.dtype).eps
    # Values that rounding merges pass for ties, which keep a component's variance up.
    gaps = np.diff(np.sort(x[:: max(1, len(x) // 1000)], axis=0), axis=0)
    merged = np.any((gaps > 0) & (gaps < eps))
    if not merged and np.diagonal(np.asarray(found.covariances), 0, 1, 2).min() > 1000 * eps:
        return
    labels = np.asarray(predict(x))
    for group in (x[labels == j] for j in np.unique(labels)):
        spreads, sizes = group.std(axis=0), np.abs(group.mean(axis=0))
        if np.any((spreads > 1e-13 * sizes) & (spreads < 4 * eps * sizes)):
            raise ValueError(
                "a component is too narrow, beside its distance from the others, for float32; "
                'call jax.config.update("jax_enable_x64", True)'
            )
