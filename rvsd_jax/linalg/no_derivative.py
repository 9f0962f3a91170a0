"""Quantities that have no derivative, and that say so in place of giving 0.

A result often holds such a quantity beside others that do have derivatives, so the refusal must
wait until the quantity is used. Reverse mode knows that: it transposes only the tangents that the
loss depends on. Forward mode computes every tangent, used or not, so there the tangent is NaN.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rvsd_jax.backend.entry import standard_promotion


@standard_promotion
def _not_a_number(tangent: Array, *, name: str) -> Array:
    return tangent * jnp.asarray(jnp.nan, tangent.dtype)


def _transpose(cotangent: Any, tangent: Any, *, name: str) -> list[None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise TypeError(f"{name} has no derivative; jax.lax.stop_gradient makes it a constant")


_missing_tangent = Primitive("missing_tangent")
_missing_tangent.def_impl(_not_a_number)
_missing_tangent.def_abstract_eval(lambda tangent, *, name: tangent)
mlir.register_lowering(_missing_tangent, mlir.lower_fun(_not_a_number, multiple_results=False))
batching.defvectorized(_missing_tangent)
ad.deflinear2(_missing_tangent, _transpose)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse(name: str, value: Array, source: Array) -> Array:
    return value


@_refuse.defjvp
@standard_promotion
def _refuse_jvp(
    name: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    tangent = _missing_tangent.bind(tangents[1], name=name)
    return _refuse(name, *primals), jnp.full_like(primals[0], 1) * tangent.astype(primals[0].dtype)


def no_derivative[Tree](name: str, values: Tree, sources: Any) -> Tree:
    """The ``values``, which depend on the arrays ``sources`` but have no derivative in them.

    A gradient that depends on one of them raises TypeError, with ``name`` in the message.
    """

    def inexact(x: Any) -> bool:
        return isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.inexact)

    # An empty sum carries each source's tangent, at no cost.
    ties = [jnp.sum(x[None][:0].real) for x in jax.tree.leaves(sources) if inexact(x)]
    if not ties:
        return values
    tie = sum(ties[1:], ties[0])
    return jax.tree.map(
        lambda x: _refuse(name, lax.stop_gradient(x), tie) if inexact(x) else x, values
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def first_derivative_only(name: str, value: Array) -> Array:
    """A value whose first derivative is right as computed, but whose second would not be."""
    return value


@first_derivative_only.defjvp
@standard_promotion
def _first_derivative_only_jvp(
    name: str, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    one = no_derivative(f"the derivative of {name}", jnp.ones_like(primals[0]), primals)
    return primals[0], one * tangents[0]
