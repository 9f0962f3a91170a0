"""The noise of a trial: one direction for each instance, scaled to any level."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.shapes import Operators
from rvsd_jax.theory.models import Instance, add_noise, gaussians
from rvsd_jax.theory.sensitivity import sensitivity

NoiseKind = Literal["gaussian", "worst", "sparse", "subspace"]
Noise = Callable[[Array, Instance], Any]
"""From a key and an instance to a change in its operators, of any size."""

_SPARSE_SHARE = 0.02


class Keys(NamedTuple):
    """The random keys of a trial. They depend only on its ``seed`` and its number.

    Attributes:
        model: What the model was called with.
        noise: What the direction of the noise was drawn with.
        method: The ``key`` of :func:`decompose`, and of its stages.
    """

    model: Array
    noise: Array
    method: Array


def trial_keys(seed: Any, number: Any) -> Keys:
    """The keys of trial ``number``."""
    model, rest = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
    return Keys(model, *jax.random.split(rest))


def _own_direction(noise: Noise, key: Array, instance: Instance) -> Operators:
    given, direction = instance.operators, jnp.asarray(noise(key, instance))
    if direction.shape != given.shape or jnp.iscomplexobj(direction) > jnp.iscomplexobj(given):
        raise ValueError(
            f"a noise function must return an array like the operators, {given.dtype} of shape "
            f"{given.shape}, not {direction.dtype} of shape {direction.shape}"
        )
    return direction.astype(given.dtype)


def directions(
    instance: Instance, kind: NoiseKind | Noise, method: Method | OwnMethod, keys: Keys
) -> dict[str, Array]:
    """The direction of the noise in each field of the instance that it changes."""
    given = instance.operators
    if callable(kind):
        return {"operators": _own_direction(kind, keys.noise, instance)}
    check_choice("noise_kind", kind, NoiseKind)
    if kind == "subspace":
        if instance.domain is None or instance.codomain is None:
            raise ValueError("subspace noise needs U and V in larger spaces: set extra_dims")
        draws = gaussians(keys.noise, [instance.domain.shape, instance.codomain.shape], given.dtype)
        return {"domain": draws[0], "codomain": draws[1]}
    direction, order = gaussians(keys.noise, [given.shape, (given.size,)], given.dtype)
    if kind == "sparse":
        least = jax.lax.top_k(order.real, max(1, round(_SPARSE_SHARE * given.size)))[0][-1]
        direction = jnp.where(order.real.reshape(given.shape) >= least, direction, 0)
    elif kind == "worst":
        found = sensitivity(given, dims=instance.dims, method=method, key=keys.method)
        direction = found.worst_direction
    return {"operators": direction}


def with_noise(instance: Instance, changes: dict[str, Array], level: Any) -> Instance:
    """The instance, moved along these directions by ``level`` times each field's norm."""
    moved: Any = {name: add_noise(getattr(instance, name), x, level) for name, x in changes.items()}
    return replace(instance, **moved)
