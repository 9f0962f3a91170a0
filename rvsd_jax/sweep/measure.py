"""One trial on an instance: add noise, decompose, and measure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.core.distance import match_blocks, subspace_distance
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.core.pipeline import run
from rvsd_jax.core.plan import make_plan
from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.uncertainty import error_estimate, first_order_error
from rvsd_jax.linalg.arrays import rounding_level
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.stacks import to_stack
from rvsd_jax.theory.bounds import ErrorBound, chain, operator_link
from rvsd_jax.theory.certificate import certify
from rvsd_jax.theory.lemmas import Link
from rvsd_jax.theory.models import Instance, add_noise, gaussians
from rvsd_jax.theory.sensitivity import sensitivity

NoiseKind = Literal["gaussian", "worst", "sparse", "subspace"]
Metric = Callable[[Instance, Decomposition], Any]
METRICS = ("bound", "cramer_rao", "estimate", "sensitivity", "certificate")
_SPARSE_SHARE = 0.02


class Settings(NamedTuple):
    """The parameters that every model of instances gains."""

    noise: Any = 0.0
    noise_kind: NoiseKind = "gaussian"
    method: Method | OwnMethod = "refined"
    tolerance: Any = 0.1
    """A trial is a success if its error is below this."""


class Trial(NamedTuple):
    """A trial's columns, and its noisy instance and result if its model makes instances."""

    values: dict[str, Any]
    instance: Instance | None = None
    result: Decomposition | None = None


def _add_noise(
    instance: Instance, settings: Settings, key: Array, solve_key: Array
) -> tuple[Instance, Array]:
    """The noisy instance, and the change in its operators for each unit of noise."""
    given, kind = instance.operators, settings.noise_kind
    check_choice("noise_kind", kind, NoiseKind)
    if kind == "subspace":
        spaces = {x: getattr(instance, x) for x in ("domain", "codomain")}
        if any(x is None for x in spaces.values()):
            raise ValueError("subspace noise needs U and V in larger spaces: set extra_dims")
        draws = gaussians(key, [x.shape for x in spaces.values()], given.dtype)
        for name, draw in zip(spaces, draws, strict=True):
            spaces[name] = add_noise(spaces[name], draw, settings.noise)
        return replace(instance, **spaces), jnp.zeros_like(given)
    direction, order = gaussians(key, [given.shape, (given.size,)], given.dtype)
    if kind == "sparse":
        least = jax.lax.top_k(order.real, max(1, round(_SPARSE_SHARE * given.size)))[0][-1]
        direction = jnp.where(order.real.reshape(given.shape) >= least, direction, 0)
    elif kind == "worst":
        found = sensitivity(given, dims=instance.dims, method=settings.method, key=solve_key)
        direction = found.worst_direction
    unit = add_noise(given, direction, 1.0) - given
    return replace(instance, operators=add_noise(given, direction, settings.noise)), unit


def _bound_columns(found: ErrorBound, norm: Array) -> dict[str, Array]:
    columns = {"applies": found.applies, "bound": found.bound}
    for name in ("operator", "null_space", "projectors"):
        link = found.links[name]
        columns[name] = link.measured
        columns[f"{name}_bound"] = link.bound
    return columns | {"sigma": found.sigma / norm, "eigenvalue_gap": found.eigenvalue_gap}


def _certificate_columns(noisy: Instance, result: Decomposition) -> dict[str, Array]:
    """The certificate for the trial's actual noise, and its actual errors in U and V."""
    slack = rounding_level(noisy.clean)  # The stored clean operators have blocks only to rounding.
    change, scale = noisy.operators - noisy.clean, jnp.max(jnp.abs(noisy.clean))
    size, norm = (jnp.linalg.norm(x.ravel() / scale) for x in (change, noisy.clean))
    domain_error, codomain_error = (
        subspace_distance(found, true) + slack if len(true) > true.shape[1] else None
        for found, true in ((result.u_basis, noisy.u_basis), (result.v_basis, noisy.v_basis))
    )
    # Blocks come from small to large. If the sizes found do not fit these, nothing is certified.
    result = replace(result, dims=noisy.dims and tuple(sorted(noisy.dims)))
    found = certify(
        noisy.operators,
        result,
        size / norm + slack,
        domain_error=domain_error,
        codomain_error=codomain_error,
    )
    bound = jnp.max(found.bound)
    return {"certified": found.applies, "certificate": bound, "max_noise": found.max_noise}


def measure(
    clean: Instance,
    settings: Settings,
    metrics: Sequence[str],
    custom: Mapping[str, Metric],
    key: Array,
) -> Trial:
    """Under a vmap over ``noise`` alone, whatever does not depend on it is computed once."""
    noise_key, key = jax.random.split(key)
    noisy, unit = _add_noise(clean, settings, noise_key, key)
    spaces, count = (noisy.domain, noisy.codomain), clean.num_blocks
    plan, _ = make_plan(noisy.operators, count, None, *spaces, settings.method, "auto")
    noise = jnp.asarray(settings.noise, unit.real.dtype)
    # A model may bring noise of its own; otherwise the change is a multiple of one direction.
    linear = clean.operators is clean.clean and clean.domain is None
    values: dict[str, Any] = {}

    if "bound" in metrics and plan.method == "published":
        first = Link(*(noise * x for x in operator_link(to_stack(unit)))) if linear else None
        true_spaces = clean.domain, clean.codomain
        found = chain(plan, clean.clean, noisy.operators, true_spaces, spaces, key, first)
        result, values = found.result, _bound_columns(found, jnp.linalg.norm(clean.clean.ravel()))
    else:
        result = run(plan, noisy.operators, *spaces, key)
    if "cramer_rao" in metrics:
        moved = clean.clean + unit if linear else noisy.operators
        errors = first_order_error(clean.clean, moved, clean)
        values["cramer_rao"] = jnp.max(errors) * (noise if linear else 1)
    if "estimate" in metrics:
        values["estimate"] = jnp.max(error_estimate(noisy.operators, result))
    if "sensitivity" in metrics:
        found_at = sensitivity(clean.clean, dims=clean.dims, method=settings.method, key=key)
        values["condition_number"] = found_at.relative
        values["first_order"] = found_at.relative * noise
    if "certificate" in metrics:
        values |= _certificate_columns(noisy, result)

    # A trial with no answer at all is as far from the truth as a subspace can be.
    error = jnp.nan_to_num(jnp.max(match_blocks(result, clean).distances), nan=1)
    values |= {"error": error, "success": error < settings.tolerance, "ok": result.ok}
    values |= {name: getattr(result, name) for name in ("status", "residual", "gap")}
    for name, metric in custom.items():
        if name in values:
            raise ValueError(f"the metric {name!r} has the name of a built-in column")
        values[name] = metric(noisy, result)
    return Trial(values, noisy, result)
