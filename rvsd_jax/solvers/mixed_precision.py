"""Single precision first, and the working precision only if that falls short."""

from collections.abc import Callable

import jax
from jax import lax

from rvsd_jax.linalg.arrays import select, single_precision
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.shapes import Flag


def in_single[Tree](tree: Tree) -> Tree:
    """Inexact arrays as float32 or complex64."""
    return jax.tree.map(lambda x: x.astype(single_precision(x)), tree)


def escalate[Tree](rough: Tree, sufficient: Flag, finish: Callable[[Tree], Tree]) -> Tree:
    """``rough`` if it is ``sufficient``, and else ``finish(rough)``.

    A batch pays for ``finish`` only if one of its items needs it, and no item's answer depends on
    its neighbours.
    """
    return lax.cond(
        anywhere(~sufficient), lambda x: select(sufficient, x, finish(x)), lambda x: x, rough
    )
