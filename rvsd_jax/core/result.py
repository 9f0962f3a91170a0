"""What ``decompose`` returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.status import Status
from rvsd_jax.discovery.findings import Level
from rvsd_jax.linalg.arrays import is_traced, matmul, poisoned
from rvsd_jax.linalg.factors import left_inverse
from rvsd_jax.linalg.shapes import Sizes, size_labels

Result = TypeVar("Result")


class Verdict:
    """A result with an integer ``status``."""

    @property
    def ok(self: Any) -> Array:
        """Whether the status is ``Status.OK``."""
        return self.status == int(Status.OK)


def _over_batch(function: Callable[[Array, Array], Array], basis: Array, labels: Array) -> Array:
    function = entry_point(maskable(function))  # Inside the batch, where each trial fails alone.
    for _ in range(basis.ndim - 2):
        function = jax.vmap(function)
    return function(basis, labels)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Blocks:
    """Direct sums U = ⊕U_j and V = ⊕V_j."""

    u_basis: Array = field(repr=False)
    """Columns that span U, grouped by block and orthonormal within each block."""
    u_labels: Array = field(repr=False)
    """The block number of each column of ``u_basis``."""
    v_basis: Array = field(repr=False)
    v_labels: Array = field(repr=False)
    num_blocks: int = field(metadata={"static": True})
    dims: Sizes | None = field(metadata={"static": True})
    """The (dim U_j, dim V_j) pairs, if they were given."""

    @property
    @entry_point
    def sizes(self) -> Array:
        """The (dim U_j, dim V_j) pairs, as an array of shape (s, 2)."""
        numbers = jnp.arange(self.num_blocks)
        counts = [
            jnp.sum(jnp.equal(*jnp.broadcast_arrays(labels[..., None], numbers)), axis=-2)
            for labels in (self.u_labels, self.v_labels)
        ]
        return jnp.stack(counts, axis=-1)

    @property
    def u_projectors(self) -> Array:
        """The projector onto each U_j along the other blocks and along U's complement."""
        return _over_batch(self._projectors, self.u_basis, self.u_labels)

    @property
    def v_projectors(self) -> Array:
        """The projector onto each V_j along the other blocks and along V's complement."""
        return _over_batch(self._projectors, self.v_basis, self.v_labels)

    def u_subspaces(self) -> list[Array]:
        """An orthonormal basis of each U_j. Under jit or vmap this needs ``dims``."""
        return self._subspaces(self.u_basis, self.u_labels, 0)

    def v_subspaces(self) -> list[Array]:
        """An orthonormal basis of each V_j. Under jit or vmap this needs ``dims``."""
        return self._subspaces(self.v_basis, self.v_labels, 1)

    def _projectors(self, basis: Array, labels: Array) -> Array:
        members = labels[None, None, :] == jnp.arange(self.num_blocks)[:, None, None]
        return matmul(basis[None] * members, left_inverse(basis))

    @entry_point
    def _subspaces(self, basis: Array, labels: Array, side: int) -> list[Array]:
        if self.dims is not None:
            known = size_labels(self.dims)[side]
        elif is_traced(labels) or labels.ndim > 1:
            raise ValueError(
                "block sizes are not static under jit or in a batch: pass dims to decompose, or "
                "use the bases with their labels"
            )
        else:
            known = np.asarray(labels)
        ends = np.searchsorted(known, np.arange(1, self.num_blocks))
        return jnp.split(basis, ends, axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Decomposition(Blocks, Verdict):
    """The blocks, how well they fit, and whether to trust them.

    The fit is B_i · u_basis ≈ v_basis · blocks[i]. Only ``residual`` among the margins has a
    derivative.
    """

    blocks: Array = field(repr=False)
    """The operators in the bases found, zero off the blocks; shape (m, dim V, dim U)."""
    residual: Array
    """‖B − v_basis · blocks · u_basis⁺‖_F / ‖B‖_F."""
    floor: Array
    """The adjoint operator's s-th smallest singular value, where typical ones are 1."""
    gap: Array
    """Its next singular value. The blocks are well defined when ``floor`` is far below it."""
    uncertainty: Array
    """The rough size of the largest subspace error, which decides between ok and too noisy."""
    status: Array
    """An integer from :class:`Status`."""
    domain_given: bool = field(default=False, repr=False, metadata={"static": True})
    """Whether the operators were restricted to a ``domain``."""
    copies: tuple[Array, ...] | None = field(default=None, repr=False)
    """The classes and the two aligned bases, if the search found the bases itself."""
    levels: tuple[Level, ...] | None = field(default=None, repr=False)
    """If no count was given, the nested answers that the data support, coarsest first."""
    next_residual: Array | float | None = field(default=None, repr=False)
    """If no count was given, the share of a block that the best further split left off."""

    @property
    def classes(self) -> Array:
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
    def noise(self) -> Array:
        """An estimate of ‖ΔB‖_F / ‖B‖_F: the residual, corrected for what the fit absorbs.

        It is NaN where any noise would fit as well, as with one block or a pencil.
        """
        u, v = jnp.moveaxis(self.sizes, -1, 0)
        m, rows, columns = self.blocks.shape[-3:]
        turns = self.u_basis.shape[-2] * columns + self.v_basis.shape[-2] * rows
        fitted = turns + jnp.sum(m * u * v - u * u - v * v, axis=-1)
        share = 1 - fitted / (m * self.u_basis.shape[-2] * self.v_basis.shape[-2])
        seen = (share > 0) & ~jnp.isnan(self.levels[0].noise if self.levels else 0.0)
        noise = self.residual / jnp.sqrt(jnp.clip(share, 0.01, 1)).astype(self.residual.dtype)
        return jnp.where(seen, noise, jnp.nan)


class DecompositionError(RuntimeError):
    """A decomposition failed. ``result`` holds the best effort and its margins."""

    def __init__(self, result: Any, cause: str | None = None) -> None:
        super().__init__(result, cause)
        self.result, self.cause = result, cause
        self.status = Status(int(result.status))

    def __str__(self) -> str:
        result = self.result
        return self.cause or self.status.message.format(
            s=result.num_blocks, floor=result.floor, gap=result.gap, uncertainty=result.uncertainty
        )


def checked(
    result: Result,
    answers: tuple[str, ...] = ("u_basis", "v_basis", "blocks"),
    causes: Mapping[Status, str] | None = None,
) -> Result:
    """Raise on a concrete failure; under a transformation, put NaN in the fields ``answers``."""
    held: Any = result
    if is_traced(held):
        spoil = partial(jax.tree.map, lambda x: poisoned(x, held.ok))
        return replace(held, **{name: spoil(getattr(held, name)) for name in answers})
    if status := Status(int(held.status)):
        plain = "the solver did not converge" if "{" in status.message else status.message
        raise DecompositionError(held, None if causes is None else causes.get(status, plain))
    return result
