"""What a search returns."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.split import Split


class Level(NamedTuple):
    """One of the nested answers that the data support.

    Attributes:
        noise: The relative noise that these blocks imply. Pass it as ``tol`` to get them.
        sizes: Their sizes from small to large, laid out as the result's own ``sizes`` are.
    """

    noise: float
    sizes: np.ndarray


class Findings(NamedTuple):
    """Blocks from small to large, with each class in one run. A zero block may lack a side."""

    split: Split
    classes: np.ndarray
    """The class of each block. The blocks of a class are equal in the split's bases."""
    noise: float
    """The relative noise that the blocks imply; NaN for one block, which shows none."""
    levels: tuple[Level, ...]
    next_residual: float = np.nan
    """The share of a block that the best further split left off; NaN if none was proposed."""
    uncertainty: float = 0.0
    """The predicted error of the worst class."""
    exact: bool = True
    """Whether the noise is only rounding."""
    plain: bool = False
    """Whether the blocks are distinct, and none is zero."""
    settled: bool = True
    """Whether every iteration converged."""
    decided: bool = True
    """Whether no split was too likely to reject and too unlikely to accept."""
    units: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    """Factors for the rows, the columns and the operators that take their units out."""


def ordered(split: Split, classes: np.ndarray) -> tuple[Split, np.ndarray]:
    """Number the blocks from small to large, and their classes from 0."""
    u, v = split.sizes
    order = np.lexsort((classes, v, u))
    return split.relabelled(np.argsort(order)), np.cumsum(
        np.diff(classes[order], prepend=-1) != 0
    ) - 1


def level(split: Split, noise: float) -> Level:
    """The level of a split whose blocks are in order."""
    return Level(float(noise), np.stack(split.sizes, axis=1))
