"""Which blocks of different components are equivalent, and bases in which they are equal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from rvsd_jax.discovery.classes import intertwiner
from rvsd_jax.discovery.eigenspaces import close_groups
from rvsd_jax.discovery.entries import Entries
from rvsd_jax.discovery.exact import EXACT, Graph, aligned_eigenspaces
from rvsd_jax.discovery.matrix_set import WORKING_COPIES
from rvsd_jax.discovery.split import Kind, gaussian, polar, rms, spans
from rvsd_jax.discovery.thresholds import CLEAR, ELEMENTS, MOST_OPERATORS, ROUNDING
from rvsd_jax.linalg.arrays import dagger
from rvsd_jax.linalg.limits import require_memory


@dataclass(frozen=True)
class Block:
    """A block of one component, whose matrices are ``rows @ B_i @ basis``."""

    entries: Entries
    basis: Any
    rows: Any
    total: int
    """How many matrices all the components have, so that they can share random elements."""
    noise: float

    @property
    def n(self) -> int:
        return self.basis.shape[1]

    def restricted(self, weights: np.ndarray) -> np.ndarray:
        """The block of a combination of the matrices."""
        require_memory(
            WORKING_COPIES * self.n**2, self.basis.dtype, f"comparing blocks of size {self.n:,}"
        )
        block = self.rows @ (self.entries.combination(weights) @ self.basis)
        return block.toarray() if scipy.sparse.issparse(block) else block

    def weights(self, rng: np.random.Generator) -> np.ndarray:
        return gaussian(rng, (self.total,), self.entries.values.dtype)

    def random(self, rng: np.random.Generator) -> np.ndarray:
        """A random element of norm 1."""
        block = self.restricted(self.weights(rng))
        return block / (np.linalg.norm(block) or 1)

    def invariants(self, weights: np.ndarray, kind: Kind) -> list[complex]:
        """Two numbers of about size 1 that equivalent blocks share, from three elements."""
        if kind == "congruence":
            x, y, z = map(self.restricted, weights)
            inverse = np.linalg.pinv(z, ROUNDING * CLEAR)
            return [np.tanh(np.trace(inverse @ a).real / self.n / CLEAR) for a in (x, y)]
        x, y, z = map(self.entries.combination, weights)
        images = x @ self.basis, y @ (z @ self.basis) + z @ self.basis
        return [(self.rows.T * image).sum() / self.n for image in images]


class _Eigenvectors:
    """A block's eigenspaces for elements that all components share."""

    def __init__(self, block: Block, seed: int) -> None:
        self.block, self.seed = block, seed
        self.graph = Graph.of(block, np.random.default_rng(seed))
        self.widths = np.bincount(self.graph.spaces)

    def _loops(self, columns: np.ndarray) -> np.ndarray:
        """Random k × k matrices from aligned eigenspaces, of shape (n, eigenspaces, k)."""
        block, rng, loops = self.block, np.random.default_rng(self.seed + 1), []
        for _ in range(ELEMENTS):
            left, right = np.tensordot(rng.normal(size=(2, len(self.widths))), columns, (1, 1))
            image = block.entries.combination(block.weights(rng)) @ (block.basis @ right)
            loops.append(dagger(left) @ (block.rows @ image))
        return np.array(loops)

    def turn_to(self, first: _Eigenvectors) -> np.ndarray | None:
        """The unitary matrix that turns this block into the first, if there is one."""
        spectra = self.graph.spectrum, first.graph.spectrum
        if not np.array_equal(self.widths, first.widths) or rms(np.subtract(*spectra)) > EXACT:
            return None
        # Along one spanning tree, both blocks are left with one free rotation of an eigenspace.
        own, other = (
            aligned_eigenspaces(x.basis, x.coupling, first.graph.weights)
            for x in (self.graph, first.graph)
        )
        loops, eye = (self._loops(own), first._loops(other)), np.eye(own.shape[2])
        sylvester = [np.kron(a, eye) - np.kron(eye, b.T) for a, b in zip(*loops, strict=True)]
        _, values, vectors = np.linalg.svd(np.vstack(sylvester))
        if values[-1] > ROUNDING**0.5 * max(rms(loops[0]), ROUNDING**0.5):
            return None
        turned = own @ polar(vectors[-1].conj().reshape(eye.shape))
        return turned.reshape(len(own), -1) @ dagger(other.reshape(len(own), -1))


def _noisy_turn(block: Block, first: Block, kind: Kind, rng: np.random.Generator) -> Any:
    """The same for any kind and any noise, by iteration."""
    present = np.union1d(block.entries.which, first.entries.which)
    weights = np.zeros((min(max(len(present), 1), MOST_OPERATORS), block.total))
    weights[:, present] = np.linalg.qr(rng.normal(size=(len(present),) * 2))[0][: len(weights)]
    pair = np.array([[x.restricted(w) for w in weights] for x in (block, first)])
    if not pair.any():
        return np.eye(block.n)
    noise = max(block.noise, first.noise, ROUNDING * CLEAR)
    return intertwiner(pair / rms(pair), kind, noise, rng)


def match(
    blocks: list[Block], kind: Kind, rng: np.random.Generator
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """For each block the first equivalent one, and what turns its columns to make them equal."""
    weights, seed = np.array([blocks[0].weights(rng) for _ in range(3)]), int(rng.integers(2**32))
    keys = np.array([(x.n, *x.invariants(weights, kind)) for x in blocks]).real
    noise = max(EXACT, *(x.noise for x in blocks))
    groups = close_groups(keys.T, min(CLEAR * noise * max(1, np.median(np.abs(keys[:, 1:]))), 0.5))
    firsts, turns, order = np.arange(len(blocks)), {}, np.argsort(groups, kind="stable")
    for members in (order[span].tolist() for span in spans(groups) if span.stop > span.start + 1):
        exact = kind != "congruence" and all(blocks[j].noise <= EXACT for j in members)
        if exact and blocks[members[0]].n == 1:
            firsts[members] = members[0]
            continue
        seen: dict[int, _Eigenvectors | None] = {}
        for j in members:
            own = _Eigenvectors(blocks[j], seed) if exact and kind == "orthogonal" else None
            own = own if own and np.ptp(own.widths) == 0 else None
            for k, first in seen.items():
                turn = (
                    own.turn_to(first)
                    if own and first
                    else _noisy_turn(blocks[j], blocks[k], kind, rng)
                )
                if turn is not None:
                    firsts[j], turns[j] = k, turn
                    break
            else:
                seen[j] = own
    return firsts, turns
