"""The operators at unit scale, restricted to U and V if those lie in larger spaces."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.compiling import quick_jit
from rvsd_jax.core.plan import Plan
from rvsd_jax.linalg.arrays import cross, dagger, matmul
from rvsd_jax.linalg.shapes import Flag, Matrix, Operators, Scalar, Stack
from rvsd_jax.linalg.stacks import dimensions, project, tall, times, to_operators, to_stack, wide
from rvsd_jax.lowrank.dense import dominant_basis


class Span(NamedTuple):
    """An orthonormal basis of U or V (None for the whole space), and how well it is defined."""

    basis: Matrix | None
    weakest: Scalar | float
    """The last singular value kept, over the first."""
    error: Scalar | float
    """The rough error of the subspace, judged from the singular values dropped."""

    def embed(self, columns: Matrix) -> Matrix:
        """From coordinates in the basis to vectors of the larger space."""
        return columns if self.basis is None else matmul(self.basis, columns)

    def coordinates(self, columns: Matrix) -> Matrix:
        """From vectors of the larger space to the coordinates of their projections."""
        return columns if self.basis is None else cross(self.basis, columns)


WHOLE = Span(None, 1.0, 0.0)


def span(columns: Matrix, rank: int) -> Span:
    """The dominant subspace of the columns."""
    basis, values = dominant_basis(columns, rank)
    values = lax.stop_gradient(values)
    kept, dropped = values[rank - 1], jnp.max(values[rank:], initial=0)
    return Span(basis, kept / values[0], dropped * kept / (kept**2 - dropped**2))


def restrict(stack: Stack, u: Span, v: Span) -> Stack:
    """The operators as maps from one span to the other."""
    stack = stack if u.basis is None else times(stack, u.basis)
    return stack if v.basis is None else project(v.basis, stack)


class Problem(NamedTuple):
    """The operators divided by ``scale``, in the stack layout."""

    data: Stack
    """Restricted to the ``given`` domain and codomain: what the answer should fit."""
    stack: Stack
    """Restricted further to the dominant subspaces ``found``, if ``dims`` leave room."""
    given: tuple[Span, Span]
    found: tuple[Span, Span]
    scale: Scalar
    finite: Flag

    @property
    def operators(self) -> Operators:
        """What the stages decompose."""
        return to_operators(self.stack)


@quick_jit
def prepare(
    plan: Plan, operators: Operators, domain: Matrix | None, codomain: Matrix | None
) -> Problem:
    """Scale the input so that nothing overflows, and restrict it to U and V."""
    given = [x for x in (operators, domain, codomain) if x is not None]
    dtype = jnp.result_type(*given)
    finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(x)) for x in given]))

    def unit(x: Array) -> tuple[Array, Scalar]:
        scale = lax.stop_gradient(jnp.max(jnp.max(jnp.abs(x), axis=-1)))
        return (x / scale).astype(dtype), scale

    ambient, scale = unit(to_stack(operators))
    domain, codomain = (None if x is None else unit(x)[0] for x in (domain, codomain))
    u_given = WHOLE if domain is None else span(domain, plan.dim_u)
    v_given = WHOLE if codomain is None else span(codomain, plan.dim_v)
    data = restrict(ambient, u_given, v_given)
    _, columns, rows = dimensions(data)
    u_found = span(dagger(tall(data)), plan.dim_u) if plan.dim_u < columns else WHOLE
    v_found = span(wide(data), plan.dim_v) if plan.dim_v < rows else WHOLE
    stack = restrict(data, u_found, v_found)
    return Problem(data, stack, (u_given, v_given), (u_found, v_found), scale, finite)
