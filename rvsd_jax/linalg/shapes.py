"""Array types with their shapes: m operators from U (dimension u) to V (v), with s blocks."""

from typing import TypeAlias

from jax import Array
from jaxtyping import Bool, Float, Inexact, Int

Operators: TypeAlias = Inexact[Array, "m v u"]
Stack: TypeAlias = Inexact[Array, "v m u"]
"""Operators in the layout of :mod:`rvsd_jax.linalg.stacks`."""
OnU: TypeAlias = Inexact[Array, "u u"]
OnV: TypeAlias = Inexact[Array, "v v"]
Matrix: TypeAlias = Inexact[Array, "_rows _columns"]
Vector: TypeAlias = Inexact[Array, " _entries"]
Labels: TypeAlias = Int[Array, " _columns"]
"""The block number of each column of a basis."""
Weights: TypeAlias = Float[Array, " m"]
PerBlock: TypeAlias = Float[Array, " s"]
Scalar: TypeAlias = Float[Array, ""]
Integer: TypeAlias = Int[Array, ""]
Flag: TypeAlias = Bool[Array, ""]

Sizes = tuple[tuple[int, int], ...]
"""The pair (dim U_j, dim V_j) of each block."""
