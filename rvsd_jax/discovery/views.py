"""From the user's operators to the frames in which their noise may be white."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.attempts import View
from rvsd_jax.discovery.fit import Problem
from rvsd_jax.discovery.frames import Frame, balanced, norms, principal, traceless
from rvsd_jax.discovery.precision import Precision
from rvsd_jax.discovery.split import KEEPS_IDENTITY, Kind, Split, rms, triangular_factor
from rvsd_jax.discovery.thresholds import CLEAR, MOST_OPERATORS, ROUNDING, UNEVEN
from rvsd_jax.linalg.arrays import abs2, dagger


def differ(scales: np.ndarray) -> bool:
    """Whether white noise, multiplied by these, is further from white than the verdict allows."""
    return bool(scales.max() > UNEVEN**2 * scales.min())


class Scaled(NamedTuple):
    """``operators`` are ``left[:, None] * B_i * right / sizes[i]``, each with entries of size 1."""

    operators: np.ndarray
    left: np.ndarray
    right: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def of(operators: np.ndarray, sizes: np.ndarray) -> Scaled:
        """Operators that were divided by ``sizes``, with their channels as given."""
        return Scaled(operators, np.ones(operators.shape[1]), np.ones(operators.shape[2]), sizes)

    def floor(self, precision: Precision) -> float:
        """The size of the rounding errors."""
        if not precision.absolute:
            return precision.relative
        gain = rms(self.left) * rms(self.right) * rms(1 / self.sizes)
        return precision.relative + precision.absolute * gain

    def without_units(self, kind: Kind, precision: Precision) -> Scaled:
        """With all channels equally strong, but those that are dead. Itself if they nearly are."""
        if kind == "orthogonal":
            return self
        squares = abs2(self.operators).sum(axis=0)
        rows, columns = (
            x > precision.arithmetic**2 * x.max() for x in (squares.sum(1), squares.sum(0))
        )
        if kind != "equivalence":
            rows = columns = rows | columns
        result = self._replace(operators=self.operators * rows[:, None] * columns)
        live = np.ix_(range(len(self.operators)), rows, columns)
        for _ in range(2):  # The operators' norms depend on the channels' units, and those on them.
            rest = traceless(result.operators[live], kind)
            if rms(rest) <= ROUNDING:
                break
            frame = balanced(rest, kind, diagonal=True)
            left, right = np.ones(len(rows)), np.ones(len(columns))
            left[rows], right[columns] = np.diagonal(frame.left).real, np.diagonal(frame.right).real
            moved = left[:, None] * result.operators * right
            sizes = norms(moved)
            result = Scaled(
                moved / sizes, left * result.left, right * result.right, sizes * result.sizes
            )
        return result if differ(result.left) or differ(result.right) else self

    def leave(self, split: Split) -> Split:
        """A split of these operators, as one of the B_i."""
        return split._replace(basis=self.right[:, None] * split.basis, rows=split.rows * self.left)


def _view(
    frame: Frame, kind: Kind, floor: float, rng: np.random.Generator, even: bool = False
) -> View:
    """Random combinations have the same blocks as any more operators do."""
    operators = traceless(frame.operators, kind)
    if len(operators) > MOST_OPERATORS:
        mixing = np.linalg.qr(rng.standard_normal((len(operators), MOST_OPERATORS)))[0]
        operators = np.tensordot(mixing, operators, (0, 0))
    reach = floor * (1 + (len(operators) / operators[0].size) ** 0.5)
    strong = principal(operators, reach)
    problem = Problem(strong if len(strong) else 0 * operators[:1], kind, len(operators))
    return View(frame, problem, floor, even)


def views(
    scaled: Scaled, live: Split, kind: Kind, floor: float, weigh: bool, rng: np.random.Generator
) -> list[View]:
    """The operators on their live directions; then as given, and whitened, where those differ.

    Noise may come before a change of units or after it, or may be mixed along with the signal.
    With ``weigh``, it may also be of one size in operators that are not.
    """
    operators = live.rows @ scaled.operators @ live.basis
    found = [_view(Frame.of(operators), kind, floor, rng)]
    if not found[0].problem.operators.any():
        return found
    given = found[0].frame
    spread = np.prod([x.max() / x.min() for x in (scaled.left, scaled.right)])
    # Noise that is white as given, and yet below the weakest channel, must be more than rounding.
    if (differ(scaled.left) or differ(scaled.right)) and floor * spread < 1 / CLEAR**2:
        back = scaled.leave(live)
        right, left = (np.linalg.inv(triangular_factor(x)) for x in (back.basis, dagger(back.rows)))
        left = np.linalg.inv(right) if kind in KEEPS_IDENTITY else dagger(left)
        given = Frame(left @ operators @ right, left, right, 1.0)
        found.append(
            _view(
                given._replace(operators=given.operators / norms(given.operators)), kind, floor, rng
            )
        )
    weights = scaled.sizes / scaled.sizes.max()
    if weigh and differ(weights * norms(given.operators)):
        weighted = given.operators * weights
        found.append(
            _view(given._replace(operators=weighted / rms(weighted)), kind, floor, rng, even=True)
        )
    rest = traceless(operators, kind)
    sizes = norms(rest)
    rest, sizes = rest[sizes.ravel() > floor], sizes[sizes.ravel() > floor]
    white = balanced(rest / sizes, kind, passes=2)
    if differ(sizes) or (
        kind != "orthogonal" and differ(np.linalg.svd(white.right, compute_uv=False))
    ):
        found.append(_view(white, kind, floor * white.gain * rms(1 / sizes), rng))
    return [view for view in found if view.problem.operators.any()]
