"""The adjoint operator of block diagonal operators, which splits over pairs of blocks."""

from collections.abc import Sequence

import numpy as np

from rvsd_jax.discovery.commutator import Commutator, Pairs
from rvsd_jax.discovery.split import Kind, Split, mirror_image, rms, spans
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, PASSES, STEPS
from rvsd_jax.linalg.arrays import dagger


class BlockCommutator(Commutator):
    """For the steps of a basis. It reads the blocks alone, and multiplies in their precision.

    Adjoint steps keep ``hermitian`` operators so, which halves the work.
    """

    def __init__(self, blocks: np.ndarray, split: Split, kind: Kind, hermitian: bool) -> None:
        self.pairs = Pairs.of(blocks, kind, sign=-1)
        self.hermitian, self.dtype = hermitian, blocks.dtype
        self.shape, inside = blocks.swapaxes(0, 1).shape, split.inside
        self.blocks = [
            (u, v, np.ascontiguousarray(blocks[:, v, u].swapaxes(0, 1)) * inside[v, None, u])
            for u, v in _runs(spans(split.u_labels), spans(split.v_labels))
        ]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        d, e = (a.astype(self.dtype, copy=False) for a in self.pairs.pair(x))
        out = np.empty(self.shape, self.dtype)
        for u, v, block in self.blocks:
            np.matmul(block.reshape(-1, block.shape[2]), d[u], out=out[v].reshape(-1, len(d)))
        if self.hermitian:
            for residual in out.swapaxes(0, 1):
                residual += mirror_image(residual)
            return out
        for u, v, block in self.blocks:
            out[:, :, u] -= np.tensordot(e[:, v], block, 1)
        return out

    def transpose(self, residuals: np.ndarray) -> np.ndarray:
        dim_v, _, dim_u = self.shape
        on_d = np.empty((dim_u, dim_u), residuals.dtype)
        for u, v, block in self.blocks:
            tall = block.reshape(-1, block.shape[2])
            np.matmul(dagger(tall), residuals[v].reshape(-1, dim_u), out=on_d[u])
        if self.hermitian:  # E's part is the mirror image of D's.
            return self.pairs.flat(2 * on_d, np.zeros((1, 1), on_d.dtype))
        on_e = np.empty((dim_v, dim_v), residuals.dtype)
        for u, v, block in self.blocks:
            on_e[:, v] = np.tensordot(residuals[:, :, u], -block.conj(), ((1, 2), (1, 2)))
        return self.pairs.flat(on_d, on_e)


def _runs(columns: Sequence[slice], rows: Sequence[slice]) -> list[tuple[slice, slice]]:
    """Neighbouring blocks, joined until each run is worth a matrix product of its own."""
    runs: list[tuple[slice, slice]] = []
    for u, v in zip(columns, rows, strict=True):
        if runs and (runs[-1][0].stop - runs[-1][0].start) ** 2 < DENSE:
            before = runs.pop()
            u, v = slice(before[0].start, u.stop), slice(before[1].start, v.stop)
        runs.append((u, v))
    return runs


def solve_by_pairs(
    operator: Commutator,
    split: Split,
    b: np.ndarray,
    damping: np.ndarray,
    rtol: float,
    misfits: np.ndarray | None = None,
) -> np.ndarray:
    """(AᴴA + damping²) x = b for block diagonal operators, off the blocks.

    Each pair of blocks has its own conjugate gradients, so a weak or a close pair delays no
    other. ``damping`` has one value for each pair. So have ``misfits``, the sums of squares that x
    is to reduce: all then stop once no step gains more than it leaves, which is noise.
    """
    between = operator.pairs.between(split)

    def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.bincount(between, a * b, split.count**2)

    shift = damping.ravel()[between] ** 2
    x, residual = np.zeros_like(b), b * ~np.eye(split.count, dtype=bool).ravel()[between]
    goal = rtol**2 * inner(residual, residual)
    left = 0 * goal if misfits is None else misfits.ravel()

    def advance(direction: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Go to each pair's minimum along the direction, and return what that gains."""
        nonlocal x, residual, left
        image = operator.transpose(operator(direction)) + shift * direction
        curvature = inner(direction, image)
        steps = np.divide(slopes, curvature, out=np.zeros_like(slopes), where=curvature > 0)
        step = steps[between]
        x, residual, left = x + step * direction, residual - step * image, left - steps * slopes
        return steps * slopes

    # Close eigenvalues leave a few large errors. Alone, those hardly interact.
    for _ in range(0 if misfits is None else PASSES):
        spikes = residual * (np.abs(residual) > CLEAR**0.5 * rms(residual))
        if rms(spikes) < rms(residual) / 2:
            break
        advance(spikes, inner(spikes, spikes))
    direction, squares = residual, inner(residual, residual)
    active = squares > goal
    for _ in range(STEPS):
        if not active.any():
            break
        gains = advance(direction, squares * active)
        squares, before = inner(residual, residual), squares
        active &= (squares > goal) & (gains > 0) & np.any(gains > np.maximum(left, 0))
        turn = np.divide(squares, before, out=np.zeros_like(squares), where=active)
        direction = residual + turn[between] * direction
    return x
