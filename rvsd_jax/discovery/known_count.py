"""Distinct blocks that are known to be there, under light noise."""

import numpy as np

from rvsd_jax.discovery.findings import Findings, level, ordered
from rvsd_jax.discovery.fit import Problem, evaluate, polish
from rvsd_jax.discovery.frames import principal
from rvsd_jax.discovery.proposals import Proposer
from rvsd_jax.discovery.split import rms
from rvsd_jax.discovery.thresholds import CLEAR, ROUNDING
from rvsd_jax.discovery.verdict import predicted_error


def clear_blocks(operators: np.ndarray, fewest: int, rng: np.random.Generator) -> Findings | None:
    """The first proposal that has enough blocks and leaves little off them, if there is one.

    A search spends most of its time on showing that its blocks split no further. It also takes
    a block that is much noisier than the others for a triangular coupling. A count spares both.
    """
    problem = Problem(principal(operators / rms(operators), ROUNDING), "equivalence")
    proposer = Proposer(problem.operators, problem.kind, ROUNDING, rng, most_noise=CLEAR**-0.5)
    for frame, start in proposer:
        if (count := start.split.count) >= fewest:
            fit = polish(evaluate(problem, frame.leave(start.split)), ROUNDING)
            error = predicted_error(fit, np.arange(count), fit.noise, ROUNDING, rng)
            split, classes = ordered(fit.split, np.arange(count))
            levels = (level(split, fit.noise),)
            return Findings(split, classes, fit.noise, levels, uncertainty=error)
    return None
