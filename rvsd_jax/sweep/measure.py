"""One trial on an instance or an application: solve it, and measure."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rvsd_jax.core.distance import match_blocks, subspace_distance
from rvsd_jax.core.options import Method, OwnMethod, Solver
from rvsd_jax.core.pipeline import run
from rvsd_jax.core.plan import Plan, make_plan
from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.uncertainty import error_estimate, first_order_error
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, dagger, inner, matmul, rounding_level
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.shapes import Stack
from rvsd_jax.linalg.stacks import to_stack
from rvsd_jax.sweep.breaking import breaking_noise
from rvsd_jax.sweep.noise import Keys, Noise, NoiseKind, directions, with_noise
from rvsd_jax.theory.bounds import ErrorBound, Spaces, chain, operator_link
from rvsd_jax.theory.certificate import certify
from rvsd_jax.theory.extremes import adjoint_singular_value
from rvsd_jax.theory.lemmas import Link
from rvsd_jax.theory.models import Instance
from rvsd_jax.theory.sensitivity import sensitivity

Columns = dict[str, Any]
Metric = Callable[[Instance, Decomposition], Any]
METRICS = {
    "bound": "bound",
    "breaking_point": "breaking_noise",
    "certificate": "certified",
    "conditioning": "basis_kappa",
    "cramer_rao": "cramer_rao",
    "estimate": "estimate",
    "sensitivity": "condition_number",
}
"""The built-in metrics, each with one of its columns."""
APPLICATION_METRICS = "bound", "certificate", "conditioning", "sensitivity"


class Settings(NamedTuple):
    """The parameters that every model of instances gains."""

    noise: Any = 0.0
    noise_kind: NoiseKind | Noise = "gaussian"
    method: Method | OwnMethod = "refined"
    solver: Solver = "auto"
    tolerance: Any = 0.1
    """A trial is a success if its error is below this."""


class Application(NamedTuple):
    """What the model of an application returns."""

    solve: Callable[[Method | OwnMethod, Array], Columns]
    """From a method and its key to the columns of the application's own answer."""
    instance: Callable[[], Instance]
    """Its published operators, with their true blocks."""
    noisy: tuple[str, ...]
    """Which of the operators, the domain and the codomain the data's noise reaches."""


class Trial(NamedTuple):
    """One trial of a sweep.

    Attributes:
        values: Its measured columns, by name.
        instance: The noisy operators with their true blocks, if its model has operators. An
            application has them if it has metrics.
        result: Their decomposition.
        keys: Its random keys, with which each stage can be replayed.
    """

    values: dict[str, Any]
    instance: Instance | None
    result: Decomposition | None
    keys: Keys


def _true_spaces(instance: Instance) -> Spaces:
    """Orthonormal bases of the true U and V, where the instance gives noisy ones."""
    return (
        None if instance.domain is None else orthonormal(instance.u_basis),
        None if instance.codomain is None else orthonormal(instance.v_basis),
    )


def _restricted(instance: Instance) -> Stack:
    """The clean operators, in orthonormal bases of the true U and V."""
    u, v = _true_spaces(instance)
    operators = instance.clean if u is None else matmul(instance.clean, u)
    return to_stack(operators if v is None else matmul(dagger(v), operators))


def _bound_columns(found: ErrorBound, instance: Instance) -> Columns:
    columns = {"applies": found.applies, "bound": found.bound}
    for name in ("operator", "null_space", "projectors"):
        link = found.links[name]
        columns[name] = link.measured
        columns[f"{name}_bound"] = link.bound
    sigma = found.sigma / jnp.linalg.norm(_restricted(instance).ravel())
    return columns | {"sigma": sigma, "eigenvalue_gap": found.eigenvalue_gap}


def _conditioning_columns(instance: Instance) -> Columns:
    """The two numbers by which the clean operators enter the theorem."""
    stack, values = _restricted(instance), lapack.svd(instance.u_basis)[1]
    sigma = adjoint_singular_value(stack / jnp.linalg.norm(stack.ravel()), instance.num_blocks)
    return {"sigma": sigma, "basis_kappa": values[0] / values[-1]}


def _input_noise(instance: Instance) -> Array:
    """The noise as ``sensitivity`` counts it: relative changes in B, U and V, added in squares."""
    pairs = [(instance.operators, instance.clean)]
    for given, true in zip(
        (instance.domain, instance.codomain), _true_spaces(instance), strict=True
    ):
        if given is not None and true is not None:
            pairs.append((given, matmul(true, cross(true, given))))
    return jnp.sqrt(sum(inner(a - b, a - b) / inner(b, b) for a, b in pairs))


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


def worst_distance(found: Any, true: Any) -> Array:
    """A trial with no answer at all is as far from the truth as a subspace can be."""
    return jnp.nan_to_num(jnp.max(match_blocks(found, true).distances), nan=1)


def gap_column(method: Method | OwnMethod, result: Decomposition) -> Columns:
    """Only the published method does not whiten, so its gap is another quantity."""
    return {"unwhitened_gap" if method == "published" else "gap": result.gap}


def _plan(instance: Instance, method: Method | OwnMethod, solver: Solver) -> Plan:
    spaces = instance.domain, instance.codomain
    return make_plan(instance.operators, instance.num_blocks, None, *spaces, method, solver)[0]


def _decomposed(
    plan: Plan, noisy: Instance, metrics: Sequence[str], key: Array, first: Link | None = None
) -> tuple[Decomposition, Columns]:
    """The decomposition, with the bounds on it that are asked for."""
    spaces = noisy.domain, noisy.codomain
    if "bound" in metrics and plan.method == "published":
        found = chain(plan, noisy.clean, noisy.operators, _true_spaces(noisy), spaces, key, first)
        result, values = found.result, _bound_columns(found, noisy)
    else:
        result, values = run(plan, noisy.operators, *spaces, key), {}
    if "certificate" in metrics:
        values |= _certificate_columns(noisy, result)
    return result, values


def measure(clean: Instance, settings: Settings, metrics: Sequence[str], keys: Keys) -> Trial:
    """Under a vmap over ``noise`` alone, whatever does not depend on it is computed once."""
    changes, key = directions(clean, settings.noise_kind, settings.method, keys), keys.method
    noisy = with_noise(clean, changes, settings.noise)
    unit = with_noise(clean, changes, 1.0).operators - clean.operators
    plan = _plan(noisy, settings.method, settings.solver)
    noise = jnp.asarray(settings.noise, unit.real.dtype)
    # A model may bring noise of its own; otherwise the change is a multiple of one direction.
    linear = clean.operators is clean.clean and clean.domain is None
    first = None
    if linear and "bound" in metrics and plan.method == "published":
        first = Link(*(noise * x for x in operator_link(to_stack(unit))))
    result, values = _decomposed(plan, noisy, metrics, key, first)
    if "conditioning" in metrics:
        values |= _conditioning_columns(clean)
    if "cramer_rao" in metrics:
        moved = clean.clean + unit if linear else noisy.operators
        errors = first_order_error(clean.clean, moved, clean)
        values["cramer_rao"] = jnp.max(errors) * (noise if linear else 1)
    if "estimate" in metrics:
        values["estimate"] = jnp.max(error_estimate(noisy.operators, result))
    if "sensitivity" in metrics:
        found = sensitivity(clean.clean, dims=clean.dims, method=settings.method, key=key)
        values |= {"condition_number": found.relative, "first_order": found.relative * noise}
    if "breaking_point" in metrics:

        def error_at(level: Array) -> Array:
            made = with_noise(clean, changes, level)
            return worst_distance(run(plan, made.operators, made.domain, made.codomain, key), clean)

        values["breaking_noise"] = breaking_noise(error_at, settings.tolerance, noise.dtype)

    error = worst_distance(result, clean)
    values |= {"error": error, "success": error < settings.tolerance, "ok": result.ok}
    values |= {"status": result.status, "residual": result.residual}
    return Trial(values | gap_column(plan.method, result), noisy, result, keys)


def measure_application(
    made: Application, method: Method | OwnMethod, metrics: Sequence[str], keys: Keys
) -> Trial:
    """The application's own answer, and any ``metrics`` of the method on its operators."""
    values = made.solve(method, keys.method)
    if not metrics:
        return Trial(values, None, None, keys)
    noisy = made.instance()
    if "conditioning" in metrics:
        values |= _conditioning_columns(noisy)
    if list(metrics) == ["conditioning"]:
        return Trial(values, noisy, None, keys)
    result, bounds = _decomposed(_plan(noisy, method, "auto"), noisy, metrics, keys.method)
    noise = _input_noise(noisy)
    values = bounds | values | {"block_error": worst_distance(result, noisy), "input_noise": noise}
    if "sensitivity" in metrics:
        u, v = _true_spaces(noisy)
        given: Any = {"domain": u, "codomain": v, "noisy": made.noisy, "key": keys.method}
        relative = sensitivity(noisy.clean, noisy.num_blocks, method=method, **given).relative
        values |= {"condition_number": relative, "first_order": relative * noise}
    return Trial(values, noisy, result, keys)
