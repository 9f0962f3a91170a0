"""What ``decompose`` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.core.status import Status
from rvsd_jax.discovery.findings import Level
from rvsd_jax.linalg.arrays import is_traced
from rvsd_jax.linalg.failure import fail_unless
from rvsd_jax.linalg.shapes import Flag, Integer, Operators, Scalar, Weights


class Verdict:
    """A result with an integer ``status``."""

    @property
    def ok(self: Any) -> Flag:
        """Whether the status is ``Status.OK``."""
        return self.status == int(Status.OK)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Decomposition(Blocks, Verdict):
    """The blocks, how well they fit, and whether to trust them.

    The fit is B_i · u_basis ≈ v_basis · blocks[i], with the bases and labels of :class:`Blocks`.
    Only ``residual`` among the margins has a derivative; :func:`spectral_gap` gives ``gap`` one.

    Attributes:
        blocks: Shape (m, dim V, dim U). The operators in the bases found, zero off the blocks.
        residual: ‖B − v_basis · blocks · u_basis⁺‖_F / ‖B‖_F, with each operator times its weight.
        floor: The adjoint operator's s-th smallest singular value, where typical ones are 1.
        gap: An estimate of the next one. The blocks are well defined if ``floor`` is far below it.
        uncertainty: The rough size of the largest subspace error, which decides between ok and
            too noisy.
        status: An integer from :class:`Status`.
        domain_given: Whether the operators were restricted to a ``domain``.
        copies: The classes and the two aligned bases, if the search found the bases itself.
        levels: If no count was given, the nested answers that the data support, coarsest first.
        next_residual: If no count was given, the share of a block that the best further split
            left off.
        weights: Shape (m,), if the operators were weighted.
    """

    blocks: Operators = field(repr=False)
    residual: Scalar
    floor: Scalar
    gap: Scalar
    uncertainty: Scalar
    status: Integer
    domain_given: bool = field(default=False, repr=False, metadata={"static": True})
    copies: tuple[Array, ...] | None = field(default=None, repr=False)
    levels: tuple[Level, ...] | None = field(default=None, repr=False)
    next_residual: Scalar | float | None = field(default=None, repr=False)
    weights: Weights | None = field(default=None, repr=False)

    @property
    def classes(self) -> Int[Array, " s"]:
        """The class of each block. Equivalent blocks share one, and only their sum is unique."""
        return (
            jnp.arange(self.num_blocks, dtype=jnp.int32) if self.copies is None else self.copies[0]
        )

    @property
    def aligned_bases(self) -> tuple[Array, ...]:
        """Bases of the same U_j and V_j, not orthonormal, in which equivalent blocks are equal."""
        return (self.u_basis, self.v_basis) if self.copies is None else self.copies[1:]

    @property
    @entry_point
    def noise(self) -> Scalar:
        """An estimate of ‖ΔB‖_F / ‖B‖_F: the residual, corrected for what the fit absorbs.

        It is NaN where any noise would fit as well, as with one block or a pencil.
        """
        u, v = jnp.moveaxis(self.sizes, -1, 0)
        m, rows, columns = self.blocks.shape[-3:]
        in_bases = self.u_basis.shape[-2] * columns + self.v_basis.shape[-2] * rows
        fitted = in_bases + jnp.sum(m * u * v - u * u - v * v, axis=-1)
        share = 1 - fitted / (m * self.u_basis.shape[-2] * self.v_basis.shape[-2])
        seen = (share > 0) & ~jnp.isnan(self.levels[0].noise if self.levels else 0.0)
        noise = self.residual / jnp.sqrt(jnp.clip(share, 0.01, 1)).astype(self.residual.dtype)
        return jnp.where(seen, noise, jnp.nan)


class DecompositionError(RuntimeError):
    """A decomposition failed. The message gives the cause, and what to try.

    Attributes:
        result: The best effort, with its margins.
        status: The :class:`Status` that it failed with.
    """

    def __init__(self, result: Any, cause: str | None = None) -> None:
        super().__init__(result, cause)
        self.result, self.cause = result, cause
        self.status = Status(int(result.status))

    def __str__(self) -> str:
        result = self.result
        return self.cause or self.status.message.format(
            s=result.num_blocks, floor=result.floor, gap=result.gap, uncertainty=result.uncertainty
        )


def checked[Result](
    result: Result,
    answers: tuple[str, ...] = ("u_basis", "v_basis", "blocks"),
    causes: Mapping[Status, str] | None = None,
) -> Result:
    """Raise on a concrete failure; under a transformation, put NaN in the fields ``answers``."""
    held: Any = result

    def error() -> DecompositionError:
        status = Status(int(held.status))
        plain = "the solver did not converge" if "{" in status.message else status.message
        return DecompositionError(held, None if causes is None else causes.get(status, plain))

    if not is_traced(held) and int(held.status) == Status.OK:
        return result  # Reading ``ok`` would cost a small call a dispatch, and a command a compile.
    return replace(held, **fail_unless(held.ok, {x: getattr(held, x) for x in answers}, error))
