"""Where an application's answer came from."""

from enum import IntEnum
from typing import Any

import numpy as np


class Start(IntEnum):
    """The values of a result's ``start_code``: what the polish that gave the answer began from.

    A later start counts only if it leads to a better fit than every earlier one.
    """

    DECOMPOSITION = 0
    """What the result's ``decomposition`` maps back to."""
    REARRANGED = 1
    """An earlier fit, with one term exchanged, or with components merged and split."""
    RANDOM = 2
    """Pseudo-random factors."""
    K_MEANS = 3
    """Means from k-means, which assumes no model."""
    SPECTRAL = 4
    """A spectral clustering."""


class Started:
    """A result with an integer ``start_code``."""

    @property
    def start(self: Any) -> Any:
        """What the answer was polished from.

        It is "decomposition", "rearranged", "random", "k_means" or "spectral", or a list of them
        for a batch. Inside a transformation, read ``start_code``, which counts these from 0.
        """
        return np.array([x.name.lower() for x in Start])[np.asarray(self.start_code)].tolist()
