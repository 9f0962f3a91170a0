"""How every function fails: a plain call raises, and a traced one gives NaN beside its ``ok``."""

from collections.abc import Callable
from typing import Any

import jax

from rvsd_jax.linalg.arrays import is_traced, poisoned


def fail_unless[Tree](ok: Any, answers: Tree, error: Callable[[], Exception]) -> Tree:
    """The ``answers`` if ``ok``. Otherwise raise ``error()``, or, under a trace, make them NaN."""
    if is_traced(ok, answers):
        return jax.tree.map(lambda x: poisoned(x, ok), answers)
    if not ok:
        raise error()
    return answers
