"""Eliminating E from the normal equations of the adjoint operator.

Substitute D = u_map · D̂ and E = Ê · v_map. Then B_i D − E B_i = left_i D̂ − Ê right_i, both
terms are isometries, and AᴴA = [[I, −Φᴴ], [−Φ, I]] with Φ(D̂) = Σ left_i D̂ right_iᴴ. What
remains after eliminating Ê is the Schur complement I − ΦᴴΦ, with eigenvalues in [0, 1].
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import cross, dagger, eye_like, matmul, single_precision
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.shapes import Flag, Matrix, OnU, OnV, Stack
from rvsd_jax.linalg.stacks import (
    adjoint_tiles,
    kronecker_gram,
    premultiply,
    sum_inner,
    sum_outer,
    times,
    whiten_u,
    whiten_v,
)
from rvsd_jax.solvers.mixed_precision import in_single
from rvsd_jax.solvers.tiles import Tiling, sandwich


class Coupling(NamedTuple):
    """The stacks left = B · u_map and right = v_map · B, whitened on that side."""

    left: Stack
    right: Stack
    u_map: OnU
    v_map: OnV

    def forward(self, d: OnU) -> OnV:
        """Φ(D̂)."""
        return sum_outer(times(self.left, d), self.right)

    def backward(self, e: OnV) -> OnU:
        """Φᴴ(Ê)."""
        return sum_inner(self.left, premultiply(e, self.right))

    def schur(self, d: OnU) -> OnU:
        """(I − ΦᴴΦ)(D̂)."""
        return d - self.backward(self.forward(d))

    def astype(self, dtype: Any) -> Coupling:
        return Coupling(*(x.astype(dtype) for x in self))

    def dense_schur(self, shift: float) -> Matrix:
        """The matrix of (1 + shift) I − ΦᴴΦ on D̂ flattened by rows."""
        gram = kronecker_gram(self.left, self.right)
        return (1 + shift) * eye_like(gram) - gram


def couple(stack: Stack) -> Coupling:
    """The coupling of a stack of operators."""
    (left, u_map), (right, v_map) = whiten_u(stack), whiten_v(stack)
    return Coupling(left, right, u_map, v_map)


class QuickCoupling(NamedTuple):
    """A coupling whose products run in single precision while ``rough`` holds, and in tiles."""

    exact: Coupling
    rough: Flag | None
    """None stands for always."""
    tiling: Tiling | None = None
    tiles: tuple[Array, Array] | None = None

    @staticmethod
    def of(exact: Coupling, tiling: Tiling | None) -> QuickCoupling:
        """For the coupling of block-diagonal operators."""
        if tiling is None:
            return QuickCoupling(exact, None)
        tiles = in_single((tiling.pack(exact.left), tiling.pack(exact.right)))
        return QuickCoupling(exact, None, tiling, tiles)

    @property
    def u_map(self) -> OnU:
        return self.exact.u_map

    @property
    def v_map(self) -> OnV:
        return self.exact.v_map

    def _run(self, x: Array, steps: str) -> Array:
        """Apply Φ for each "f" in ``steps`` and Φᴴ for each "b"."""
        single = single_precision(x)

        def dense(dtype: Any) -> Array:
            coupling, y = self.exact.astype(dtype), x.astype(dtype)
            for step in steps:
                y = coupling.forward(y) if step == "f" else coupling.backward(y)
            return y.astype(x.dtype)

        def tiled() -> Array:
            assert self.tiles is not None and self.tiling is not None
            (u, v, _), y = self.tiling, x.astype(single)
            left, right = self.tiles
            flipped = [adjoint_tiles(tiles) for tiles in self.tiles]
            for step in steps:
                y = (
                    sandwich(left, y, right, u, v)
                    if step == "f"
                    else sandwich(flipped[0], y, flipped[1], v, u)
                )
            return y.astype(x.dtype)

        branches, choice = [lambda: dense(single)], jnp.int32(0)
        if self.tiling is not None:
            branches.append(tiled)
            choice = jnp.where(anywhere(~self.tiling.fits), 0, 1)
        if x.dtype != single and self.rough is not None:
            branches.append(lambda: dense(x.dtype))
            choice = jnp.where(anywhere(~self.rough), len(branches) - 1, choice)
        return lax.switch(choice, branches)

    def forward(self, d: OnU) -> OnV:
        return self._run(d, "f")

    def backward(self, e: OnV) -> OnU:
        return self._run(e, "b")

    def schur(self, d: OnU) -> OnU:
        """(I − ΦᴴΦ)(D̂)."""
        return d - self._run(d, "fb")


def eliminate(coupling: Coupling | QuickCoupling, on_d: OnU, on_e: OnV) -> tuple[OnU, OnV]:
    """From a right side of AᴴA: the Schur complement's right side, and the part for Ê."""
    e = matmul(on_e, dagger(coupling.v_map))
    return cross(coupling.u_map, on_d) + coupling.backward(e), e


def substitute(coupling: Coupling | QuickCoupling, d: OnU, e: OnV) -> tuple[OnU, OnV]:
    """The solution (D, E), from the Schur complement's solution and the part for Ê."""
    return matmul(coupling.u_map, d), matmul(e + coupling.forward(d), coupling.v_map)
