"""``decompose`` with a function of the caller's in place of the stages."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.core import verdict
from rvsd_jax.core.blocks import Blocks, as_blocks, in_order
from rvsd_jax.core.eigen_split import Split, as_split
from rvsd_jax.core.fit import confirm_margins, read_blocks, report
from rvsd_jax.core.margins import Margins
from rvsd_jax.core.options import OwnMethod
from rvsd_jax.core.plan import Plan
from rvsd_jax.core.problem import Problem, prepare
from rvsd_jax.core.result import Decomposition
from rvsd_jax.linalg.arrays import as_key
from rvsd_jax.linalg.shapes import Matrix, Operators, Sizes
from rvsd_jax.linalg.stacks import permute, to_stack


def run_own_method(
    method: OwnMethod,
    plan: Plan,
    operators: Operators,
    domain: Matrix | None,
    codomain: Matrix | None,
    key: Array | None,
) -> Decomposition:
    """The method is called outside any jit of ours, so in a plain call it may use NumPy."""
    # What is compiled here must neither depend on the function nor keep it alive.
    problem = prepare(plan._replace(method="spectral"), operators, domain, codomain)
    found = as_blocks(method(problem.operators, plan.num_blocks, as_key(key)), "method's result")
    held = found.num_blocks, found.u_basis.shape, found.v_basis.shape
    wanted = plan.num_blocks, (plan.dim_u,) * 2, (plan.dim_v,) * 2
    if held != wanted:
        raise ValueError(
            f"method must return (blocks, shape of the basis of U, of V) = {wanted}, not {held}"
        )
    if jnp.iscomplexobj(found.u_basis) and not jnp.iscomplexobj(problem.stack):
        raise ValueError("method returned complex bases; give the operators a complex dtype")
    if isinstance(found, Decomposition):
        return _adopt(problem, replace(found, levels=None), plan.sizes)
    return _judge(problem, found, plan.sizes)


def _ordered(problem: Problem, found: Blocks, sizes: Sizes | None) -> tuple[Split, Array, Array]:
    split, u_order, v_order, sizes_match = in_order(as_split(found, problem.stack.dtype), sizes)
    return replace(split, sizes_match=split.sizes_match & sizes_match), u_order, v_order


@partial(jax.jit, static_argnums=2)
def _judge(problem: Problem, found: Blocks, sizes: Sizes | None) -> Decomposition:
    """The result for bases that come without a verdict."""
    fit = read_blocks(problem, _ordered(problem, found, sizes)[0])
    split, uncertainty = confirm_margins(problem, fit.split, fit.split)
    return report(problem, fit._replace(split=split, uncertainty=uncertainty))


@partial(jax.jit, static_argnums=2)
def _adopt(problem: Problem, found: Decomposition, sizes: Sizes | None) -> Decomposition:
    """The result for a decomposition of the problem, which keeps its blocks and its verdict."""
    split, u_order, v_order = _ordered(problem, found, sizes)
    floor, gap, uncertainty = (
        x.astype(problem.scale.dtype) for x in (found.floor, found.gap, found.uncertainty)
    )
    yes = jnp.asarray(True)
    margins = Margins(floor, gap, yes, jnp.ones_like(gap), reduced=yes, of_blocks=~yes)
    blocks = permute(to_stack(found.blocks).astype(problem.stack.dtype), u_order, v_order)
    fit = read_blocks(problem, replace(split, margins=margins), blocks)
    result = report(problem, fit._replace(uncertainty=uncertainty))
    return replace(result, status=verdict.combined(result.status, found.status))
