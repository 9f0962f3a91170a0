"""Array types with their shapes: m operators from U (dimension u) to V (v), with s blocks."""

from jax import Array
from jaxtyping import Bool, Float, Inexact, Int

type Operators = Inexact[Array, "m v u"]
type Stack = Inexact[Array, "v m u"]
"""Operators in the layout of :mod:`rvsd_jax.linalg.stacks`."""
type OnU = Inexact[Array, "u u"]
type OnV = Inexact[Array, "v v"]
type Matrix = Inexact[Array, "_rows _columns"]
type Vector = Inexact[Array, " _entries"]
type Labels = Int[Array, " _columns"]
"""The block number of each column of a basis."""
type Weights = Float[Array, " m"]
type PerBlock = Float[Array, " s"]
type Scalar = Float[Array, ""]
type Integer = Int[Array, ""]
type Flag = Bool[Array, ""]

Sizes = tuple[tuple[int, int], ...]
"""The pair (dim U_j, dim V_j) of each block."""
