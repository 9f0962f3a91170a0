"""Families with unequal norms or ill-conditioned blocks, under the noises of measurements."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from experiments.families import KINDS, Blocks, Problem, block_sizes


def vibrations(rng: Generator) -> Blocks:
    """Mass, damping and stiffness matrices of structures that are not coupled."""
    factors = [rng.normal(size=(4, d, 2 * d)) for d in block_sizes(rng)]
    return [x @ x.mT * np.reshape([1, 0.2, 10, 5], (4, 1, 1)) for x in factors]


def state_spaces(rng: Generator) -> Blocks:
    """The dynamics of systems that are not coupled, and the Gram matrices of their ports."""
    systems = [rng.normal(size=(5, d, d)) for d in block_sizes(rng)]
    return [np.concatenate([3 * x[:2] - np.eye(x.shape[1]), x[2:] @ x[2:].mT]) for x in systems]


def markov_chains(rng: Generator) -> Blocks:
    return [rng.dirichlet(np.ones(d), (5, d)) for d in rng.integers(2, 6, rng.integers(2, 4))]


def fading_channels(rng: Generator) -> Blocks:
    """Complex channel matrices whose power falls from tap to tap."""
    taps = 0.6 ** np.arange(6).reshape(6, 1, 1)
    return [rng.normal(size=(6, d, d, 2)) @ [1, 1j] * taps for d in block_sizes(rng)]


def small_integers(rng: Generator) -> Blocks:
    return [rng.integers(-3, 4, (6, d, d)) * 1.0 for d in block_sizes(rng)]


def two_covariances_and_a_lag(rng: Generator) -> Blocks:
    signals = [rng.normal(size=(3, d, 4 * d)) for d in block_sizes(rng)]
    return [x @ np.stack([x[0], x[1], np.roll(x[2], 1, 1)]).mT / x.shape[2] for x in signals]


def fifty_covariances(rng: Generator) -> Blocks:
    factors = [rng.normal(size=(50, d, 3 * d)) for d in block_sizes(rng)]
    return [x @ x.mT / x.shape[2] for x in factors]


MEASURED: dict[Callable[[Generator], Blocks], tuple[str, ...]] = {
    vibrations: ("orthogonal", "congruence", "equivalence"),
    state_spaces: ("orthogonal", "similarity"),
    markov_chains: ("orthogonal", "similarity"),
    fading_channels: ("congruence", "equivalence"),
    small_integers: KINDS,
    two_covariances_and_a_lag: ("congruence",),
    fifty_covariances: ("congruence",),
}


def white(rng: Generator, clean: np.ndarray) -> np.ndarray:
    return rng.normal(size=(*clean.shape, 2)) @ [1, 1j if np.iscomplexobj(clean) else 0]


def outliers(rng: Generator, clean: np.ndarray) -> np.ndarray:
    return white(rng, clean) / np.sqrt(rng.chisquare(3, clean.shape))


def by_matrix(rng: Generator, clean: np.ndarray) -> np.ndarray:
    return white(rng, clean) * np.linalg.norm(clean, axis=(1, 2), keepdims=True)


def by_entry(rng: Generator, clean: np.ndarray) -> np.ndarray:
    return white(rng, clean) * np.abs(clean)


NOISES = white, outliers, by_matrix, by_entry


def measure(rng: Generator, problem: Problem, shape: Callable, noise: float) -> Problem:
    """The problem with noise of this shape and relative size, which keeps its symmetry."""
    clean = problem.matrices
    error = shape(rng, clean)
    if np.allclose(clean, clean.mT):
        error += error.mT
    return problem._replace(
        matrices=clean + noise * error * np.linalg.norm(clean) / np.linalg.norm(error)
    )
