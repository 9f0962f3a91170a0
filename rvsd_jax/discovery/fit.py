"""Fitting the bases of a split to the operators, by Levenberg–Marquardt steps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from rvsd_jax.discovery.commutator import Commutator, Pairs, units
from rvsd_jax.discovery.pairwise import BlockCommutator, solve_by_pairs
from rvsd_jax.discovery.split import (
    KEEPS_ADJOINTS,
    Kind,
    Split,
    block_sums,
    rms,
    triangular_factor,
)
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, PASSES, ROUNDING
from rvsd_jax.linalg.arrays import abs2, dagger


def is_hermitian(operators: np.ndarray) -> bool:
    """Judged on one vector with no structure."""
    x = np.cos(np.arange(operators.shape[2]) ** 2)
    there, back = np.array([(b @ x, x @ b) for b in operators]).swapaxes(0, 1)
    return rms(there - back.conj()) <= ROUNDING * CLEAR * rms(there)


def _symmetric_share(operators: np.ndarray) -> float:
    """The share of the entries that are no mirror images: 1/2 for Hermitian operators."""
    edge, mirror = operators[:, 0].conj(), operators[:, :, 0]
    if min(rms(edge - mirror), rms(edge + mirror)) > ROUNDING * CLEAR * rms(operators):
        return 1.0
    mirror = dagger(operators)
    close = np.minimum(*(abs2(operators + x * mirror).mean(axis=(1, 2)) for x in (-1, 1)))
    return 1 - float(np.mean(close <= (ROUNDING * CLEAR * rms(operators)) ** 2)) / 2


@dataclass(frozen=True)
class Problem:
    """Independent operators, in a frame where their noise is taken to be white."""

    operators: np.ndarray
    kind: Kind
    given: int = 0
    """How many operators these stand for, if more."""

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs.of(self.operators, self.kind, sign=-1)

    @cached_property
    def hermitian(self) -> bool:
        """Whether the operators are Hermitian, and stay so in every basis of their kind."""
        return self.share == 1 / 2 and is_hermitian(self.operators)

    @cached_property
    def share(self) -> float:
        """The share of the entries that are independent."""
        square = self.pairs.dim_u == self.pairs.dim_v
        return _symmetric_share(self.operators) if square and self.kind in KEEPS_ADJOINTS else 1.0

    @property
    def has_least_squares(self) -> bool:
        """Whether its splits get a least-squares fit, which for a rotation is the other fit too."""
        return self.pairs.size <= DENSE and self.kind != "orthogonal"

    def absorbed(self, split: Split) -> np.ndarray:
        """For each pair of blocks, how many entries between them the choice of bases can cancel."""
        u, v = split.sizes
        turns = np.outer(u, u) + (np.outer(v, v) if self.kind == "equivalence" else 0)
        return turns / (2 if self.kind == "orthogonal" else 1) / self.share

    def freedom(self, split: Split) -> np.ndarray:
        """For each pair of blocks, the entries between them that no choice of bases cancels.

        Where all can be cancelled, as in a pencil, a share of them stands in, for their rounding.
        """
        (u, v), m = split.sizes, len(self.operators)
        entries = m * np.outer(v, u)
        return np.maximum(entries - self.absorbed(split), entries / (m + 1)) * (1 - np.eye(len(u)))


@dataclass(frozen=True)
class Fit:
    """A split with normalised bases, and what it leaves off its blocks.

    A small problem minimises ‖B − rows⁻¹ · blocks · basis⁻¹‖, the likelihood of white noise.
    A large one minimises the couplings, whose Gauss–Newton matrix splits over pairs of blocks.
    """

    problem: Problem
    split: Split
    least_squares: bool

    @cached_property
    def transformed(self) -> np.ndarray:
        return self.split.rows @ self.problem.operators @ self.split.basis

    @cached_property
    def gains(self) -> np.ndarray:
        """The variance that white noise of variance 1 has in each block's rows."""
        lengths = abs2(self.split.rows).sum(axis=1)
        return np.bincount(self.split.v_labels, lengths) / self.split.sizes[1]

    @cached_property
    def couplings(self) -> np.ndarray:
        """The sum of squares between each pair of blocks, on the scale of the operators."""
        split = self.split
        sums = block_sums(abs2(self.transformed).sum(axis=0), split.v_labels, split.u_labels)
        return sums / self.gains[:, None] * (1 - np.eye(split.count))

    @cached_property
    def _projection(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The map from transformed entries to misfit, the best blocks, and their misfit."""
        split, flat = self.split, self.problem.operators.reshape(len(self.problem.operators), -1)
        back = np.kron(np.linalg.inv(split.rows), np.linalg.inv(split.basis).T)
        q, r = scipy.linalg.qr(back[:, split.inside.ravel()], mode="economic", check_finite=False)
        blocks = np.zeros_like(self.problem.operators)
        blocks[:, split.inside] = np.linalg.solve(r, dagger(q) @ flat.T).T
        return back - q @ (dagger(q) @ back), blocks, flat - flat @ q.conj() @ q.T

    @cached_property
    def blocks(self) -> np.ndarray:
        """The block diagonal operators that fit."""
        return self._projection[1] if self.least_squares else self.transformed * self.split.inside

    @cached_property
    def misfit(self) -> float:
        """The sum of squares that is minimised."""
        return float(
            abs2(self._projection[2]).sum() if self.least_squares else self.couplings.sum()
        )

    @cached_property
    def freedom(self) -> float:
        return float(self.problem.freedom(self.split).sum())

    @property
    def noise(self) -> float:
        """The size of an entry of white noise that would leave this misfit."""
        return (self.misfit / (self.freedom or 1)) ** 0.5

    @property
    def pair_noise(self) -> np.ndarray:
        """The same for the two couplings of each pair of blocks."""
        freedom = self.problem.freedom(self.split)
        freedom = freedom + freedom.T + np.eye(len(freedom))
        return np.sqrt((self.couplings + self.couplings.T) / freedom)

    def step(self, damping: float) -> Fit:
        """One step. Its damping follows the misfit, so equivalent blocks do not drift together."""
        split, pairs = self.split, self.problem.pairs
        if self.least_squares:
            operator = Commutator(self.blocks, pairs.kind, sign=-1)
            across = pairs.between(split) % (split.count + 1) != 0
            basis = units(pairs)[units(pairs) ** 2 @ across > 0]
            images = operator(basis).swapaxes(1, 2).reshape(-1, pairs.dim_u * pairs.dim_v)
            jacobian = (images @ self._projection[0].T).reshape(len(basis), -1).view(float)
            shift = damping * (self.misfit / pairs.dim_u) ** 0.5 * np.eye(len(basis))
            target = np.append(-self._projection[2].view(float), np.zeros(len(basis)))
            r = triangular_factor(np.vstack([np.hstack([jacobian, shift]), target]).T)
            x = scipy.linalg.solve_triangular(r[:-1, :-1], r[:-1, -1]) @ basis
        else:
            operator = BlockCommutator(self.transformed, split, pairs.kind, self.problem.hermitian)
            outside = (self.transformed * ~split.inside).swapaxes(0, 1)
            sizes = np.add.outer(*split.sizes)
            shift = damping * np.sqrt((self.couplings + self.couplings.T) / sizes)
            x = solve_by_pairs(operator, split, -operator.transpose(outside), shift, 1 / CLEAR)
        d, e = pairs.pair(x)
        moved = split._replace(
            basis=split.basis + split.basis @ d, rows=split.rows - e @ split.rows
        )
        return Fit(self.problem, moved.normalized(pairs.kind), self.least_squares)


def evaluate(problem: Problem, split: Split) -> Fit:
    """A split as it stands."""
    least_squares = problem.has_least_squares and split.count > 1
    return Fit(problem, split.normalized(problem.kind), least_squares)


def polish(fit: Fit, floor: float, steps: int = 2 * PASSES) -> Fit:
    """Descend until a step gains less than the noise could, or the misfit is down to the floor."""
    damping = 1.0
    for _ in range(steps):
        if fit.noise <= floor:
            break
        try:
            trial = fit.step(damping)
            gain = fit.misfit - trial.misfit
        except np.linalg.LinAlgError:  # The blocks have run into each other.
            break
        if gain > 0:
            fit, damping = trial, max(damping, 1) / 2
        else:
            damping *= 4
        if abs(gain) < fit.misfit / max(fit.freedom, 1) ** 0.5 / CLEAR:
            break
    return fit
