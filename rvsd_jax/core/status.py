"""Why a decomposition failed, and what to try."""

from enum import IntEnum

import jax.numpy as jnp

from rvsd_jax.linalg.shapes import Flag, Integer


class Status(IntEnum):
    """The values of a result's ``status``."""

    OK = 0
    NOT_FINITE = 1
    ZERO = 2
    RANK_DEFICIENT = 3
    DEGENERATE = 4
    TOO_NOISY = 5
    WRONG_SIZES = 6
    NOT_CONVERGED = 7

    @property
    def message(self) -> str:
        """The cause and what to try, with fields for the result's margins."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "ok",
    Status.NOT_FINITE: (
        "the input has NaN or infinite entries; remove or replace them (values beyond 3e38 are "
        "infinite in float32: enable jax_enable_x64)"
    ),
    Status.ZERO: "the operators are all zero, so every decomposition fits; check the input",
    Status.RANK_DEFICIENT: (
        "the operators share a kernel or do not fill V, or the columns of domain or codomain are "
        "dependent; pass dims that add up to the true dimensions, or use float64"
    ),
    Status.DEGENERATE: (
        "the adjoint algebra is degenerate (gap {gap:.2g}): there are more than {s} block(s), "
        "some blocks are equivalent, or the operators are too few to fix them; leave the "
        "number of blocks out to find them all, or try more operators or float64"
    ),
    Status.TOO_NOISY: (
        "no clear split into {s} block(s) (floor {floor:.2g}, gap {gap:.2g}, uncertainty "
        "{uncertainty:.2g}): there is too much noise, or the number of blocks is wrong; try "
        "another number of blocks, or more operators"
    ),
    Status.WRONG_SIZES: (
        "the {s} blocks found do not have the sizes in dims; pass the number of blocks alone to "
        "see their sizes"
    ),
    Status.NOT_CONVERGED: (
        "the solver did not converge (gap {gap:.2g}); try the dense solver, float64, or "
        "operators of similar scale"
    ),
}


def first_failure(*checks: tuple[Status, Flag | bool]) -> Integer:
    """The status of the first check that does not hold, or OK."""
    status = jnp.int32(Status.OK)
    for code, holds in reversed(checks):
        status = jnp.where(holds, status, jnp.int32(code))
    return status


def either_failure(first: Integer, second: Integer) -> Integer:
    """The first status unless it is OK, and then the second."""
    return jnp.where(first == int(Status.OK), second, first)
