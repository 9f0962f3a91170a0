"""Which blocks are equivalent, and bases in which they are equal."""

import numpy as np
import scipy.linalg

from rvsd_jax.discovery.attempts import Noise
from rvsd_jax.discovery.commutator import Commutator
from rvsd_jax.discovery.eigenspaces import components
from rvsd_jax.discovery.fit import Fit
from rvsd_jax.discovery.frames import traceless
from rvsd_jax.discovery.pairwise import solve_by_pairs
from rvsd_jax.discovery.split import KEEPS_ADJOINTS, KEEPS_IDENTITY, Kind, Split, polar, rms, spans
from rvsd_jax.discovery.thresholds import CLEAR, LARGEST_NOISE, ROUNDING, UNEVEN
from rvsd_jax.linalg.arrays import dagger


def look_alike(
    blocks: np.ndarray, kind: Kind, noise: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Group blocks of one shape by the trace of one element, which equivalent blocks share."""
    count, m, dim_v, dim_u = blocks.shape
    if dim_u != dim_v:
        return np.zeros(count, int)
    element, other = np.tensordot(rng.standard_normal((2, m)) / m**0.5, blocks, (1, 1))
    errors = CLEAR * noise * dim_u
    if kind not in KEEPS_IDENTITY:
        inverse = np.linalg.pinv(other)
        element = inverse @ element
        sizes = [np.linalg.norm(x, axis=(1, 2)) for x in (inverse, element)]
        errors = errors * sizes[0] * (1 + sizes[1])
    traces = np.trace(element, axis1=1, axis2=2)
    return components(np.abs(traces[:, None] - traces) <= errors[:, None] + errors)


def _homomorphisms(
    blocks: np.ndarray, kind: Kind, noise: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Random D and E with Λ_j D[j, k] = E[j, k] Λ_k, as nearly as each pair of blocks allows."""
    count, m, dim_v, dim_u = blocks.shape
    operators = np.array([scipy.linalg.block_diag(*blocks[:, i]) for i in range(m)])
    operator = Commutator(operators, "similarity" if kind in KEEPS_IDENTITY else "equivalence")
    labels = [np.repeat(np.arange(count), n) for n in (dim_u, dim_v)]
    split = Split.whole(operators)._replace(u_labels=labels[0], v_labels=labels[1])
    damping = np.full((count, count), noise * (m * (dim_u + dim_v)) ** 0.5)
    x = operator.pairs.random(rng)
    for _ in range(3):  # Inverse iteration, each step to half the digits.
        x = x - solve_by_pairs(
            operator, split, operator.transpose(operator(x)), damping, ROUNDING**0.5
        )
    return [
        a.reshape(count, len(a) // count, count, -1).swapaxes(1, 2) for a in operator.pairs.pair(x)
    ]


def _alignment(
    pair: np.ndarray, d: np.ndarray, e: np.ndarray, kind: Kind, limit: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """What turns the columns and the rows of the first block into the second's, if anything."""
    if max(np.linalg.cond(d), np.linalg.cond(e)) > ROUNDING**-0.5:
        return None
    if kind == "orthogonal":
        d = e = polar(d)
    inverse = np.linalg.inv(e)
    misfit = rms(inverse @ pair[0] @ d - pair[1])
    gain = rms(inverse) * rms(d) * (len(d) * len(e)) ** 0.5
    # A nearly singular map amplifies noise enough to explain anything, so the blocks set a limit.
    if misfit > min(
        limit * np.hypot(1, gain), limit + LARGEST_NOISE * rms(traceless(pair[1], kind))
    ):
        return None
    if kind == "congruence":
        d = d * (rms(pair[1]) / rms(dagger(d) @ pair[0] @ d)) ** 0.5
        return d, dagger(d)
    scale = rms(d) * len(d) ** 0.5
    return d / scale, inverse * scale


def intertwiner(
    pair: np.ndarray, kind: Kind, noise: float, rng: np.random.Generator
) -> np.ndarray | None:
    """What turns the columns of the first of two blocks to make it equal the second, if any."""
    if kind in KEEPS_ADJOINTS:
        pair = np.concatenate([pair, dagger(pair)], axis=1)
    d, e = _homomorphisms(pair, kind, noise, rng)
    turns = _alignment(pair, d[0, 1], e[0, 1], kind, CLEAR**0.5 * noise)
    return None if turns is None else turns[0]


def classify(
    fit: Fit, noise: Noise, among: np.ndarray, rng: np.random.Generator
) -> tuple[Split, np.ndarray]:
    """The split with each copy of a block turned to equal the first, and that one's number."""
    kind, split = fit.problem.kind, fit.split
    basis, rows, classes = split.basis.copy(), split.rows.copy(), np.arange(split.count)
    us, vs, shapes = spans(split.u_labels), spans(split.v_labels), np.stack(split.sizes, axis=1)
    for shape in np.unique(shapes[among], axis=0):
        numbers = np.flatnonzero((shapes == shape).all(axis=1) & among)
        if len(numbers) == 1:
            continue
        blocks = np.array([fit.blocks[:, vs[j], us[j]] for j in numbers])
        gains = fit.gains[numbers] ** 0.5
        limits = UNEVEN * noise.limit(blocks[0].size * fit.problem.share) * gains
        groups = look_alike(blocks, kind, noise.typical * gains, rng)
        if kind in KEEPS_ADJOINTS and fit.problem.share > 1 / 2:
            blocks = np.concatenate([blocks, dagger(blocks)], axis=1)
        for group in np.flatnonzero(np.bincount(groups) > 1):
            members = np.flatnonzero(groups == group)
            firsts: list[int] = []
            d, e = _homomorphisms(blocks[members], kind, noise.typical * gains[members].max(), rng)
            for j in range(len(members)):
                for k in firsts:
                    pair = members[[j, k]]
                    turns = _alignment(blocks[pair], d[j, k], e[j, k], kind, limits[pair].max())
                    if turns is not None:
                        copy, first = numbers[pair]
                        basis[:, us[copy]] = basis[:, us[copy]] @ turns[0]
                        rows[vs[copy]], classes[copy] = turns[1] @ rows[vs[copy]], first
                        break
                else:
                    firsts.append(j)
    return split._replace(basis=basis, rows=rows), classes
