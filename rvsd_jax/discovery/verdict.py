"""Whether a split stands."""

import numpy as np
import scipy.linalg
import scipy.special

from rvsd_jax.discovery.fit import Fit, Problem
from rvsd_jax.discovery.frames import norms
from rvsd_jax.discovery.split import (
    KEEPS_ADJOINTS,
    KEEPS_IDENTITY,
    Kind,
    block_sums,
    gaussian,
    orthonormal,
    rms,
    spans,
    triangular_factor,
)
from rvsd_jax.discovery.thresholds import (
    BASIS_COST,
    CHANCE,
    CLEAR,
    LARGEST_NOISE,
    PASSES,
    ROTATION_COST,
    ROUNDING,
    UNEVEN,
)
from rvsd_jax.linalg.arrays import abs2, dagger


def chance_ratio(freedom: float, reference: float, tries: float = 1) -> float:
    """How far one estimate of a noise level may exceed another of the same level.

    The estimates have these degrees of freedom, and this is the largest of so many tries.
    """
    quantile = scipy.special.fdtri(max(freedom, 1), max(reference, 1), 1 - CHANCE / tries)
    return UNEVEN * float(quantile) ** 0.5


def _root(tall: np.ndarray, floor: float) -> np.ndarray:
    """The triangular factor of the rows' second moments, with floor² added to their diagonal."""
    n = tall.shape[1]
    gram = dagger(tall) @ tall / len(tall) + floor**2 * np.eye(n)
    factor, failed = scipy.linalg.get_lapack_funcs("potrf", (gram,))(gram)
    pivots = np.abs(np.diagonal(factor))
    if failed or pivots.min() ** 2 < ROUNDING * CLEAR * np.diagonal(gram).real.max():
        # The Gram matrix resolves half the digits, and a frame's units can span them all.
        return triangular_factor(np.vstack([tall / len(tall) ** 0.5, floor * np.eye(n)]))
    return factor


def _whitening(operators: np.ndarray, floor: float) -> tuple[float, list[np.ndarray]]:
    """The likeliest Gaussian entries with rows and columns mixed freely, after one sweep.

    Returns the mean logarithm of their variance, and what whitens U and then V.
    """
    total = 0.0
    maps: list[np.ndarray] = []
    for side in range(2):
        operators = dagger(operators @ maps[0]) if side else operators
        tall = operators.reshape(-1, operators.shape[2])
        factor = _root(tall, floor)
        total += 2 * float(np.log(np.abs(np.diagonal(factor))).mean())
        maps.append(scipy.linalg.get_lapack_funcs("trtri", (factor,))(factor)[0])
        floor /= np.linalg.norm(factor, axis=0).max()
    return total, maps


def _unstructured(operators: np.ndarray, kind: Kind) -> float:
    """The mean logarithm of the variance of operators with no structure, of size 1.

    Where multiples of the identity were taken out, the likeliest ones are put back.
    """
    best, (on_u, on_v) = _whitening(operators, ROUNDING)
    for _ in range(PASSES if kind in KEEPS_IDENTITY else 0):
        identity = dagger(on_v) @ on_u
        offsets = np.tensordot(operators, (on_v @ identity @ dagger(on_u)).conj())
        offsets /= np.vdot(identity, identity).real
        if rms(offsets) * rms(identity) < 1 / CLEAR:
            break
        operators = operators - offsets[:, None, None] * np.eye(len(identity))
        variance, (on_u, on_v) = _whitening(operators, ROUNDING)
        # Offsets can also make a kernel out of a block of size 1. That is structure, and unlike
        # ill conditioning it leaves a cliff in the whitened identity's singular values.
        values = np.linalg.svd(dagger(on_v) @ on_u, compute_uv=False)
        if np.all(values[:-1] < CLEAR * values[1:]):
            best = min(best, variance)
    return best


def _unabsorbed(fit: Fit) -> tuple[np.ndarray, float]:
    """Each operator's entries off the blocks that the bases cannot cancel, and how many they can.

    The bases are spent on the strongest operators, which come first.
    """
    outside, turns = np.sum(~fit.split.inside), fit.problem.absorbed(fit.split)
    absorbed = float(turns.sum() - np.trace(turns))
    entries = outside * np.arange(1, len(fit.problem.operators) + 1)
    return np.clip(entries - absorbed, 0, outside), absorbed


def _deviations(fit: Fit, floor: float) -> np.ndarray:
    """The principal deviations of an operator of size 1, if each block is mixed Gaussian entries.

    A large problem takes the blocks to be orthogonal, which can only raise their product.
    """
    split, sizes = fit.split, norms(fit.problem.operators)
    columns, rows = np.linalg.inv(split.rows), dagger(np.linalg.inv(split.basis))
    factors = []
    for u, v in zip(spans(split.u_labels), spans(split.v_labels), strict=True):
        (left, on_v), (right, on_u) = np.linalg.qr(columns[:, v]), np.linalg.qr(rows[:, u])
        maps = _whitening(on_v @ fit.blocks[:, v, u] @ dagger(on_u) / sizes, floor)[1]
        right, left = (
            x @ dagger(np.linalg.inv(y)) for x, y in zip((right, left), maps, strict=True)
        )
        factors.append((left, right.conj()))
    if fit.least_squares:
        return scipy.linalg.svdvals(np.hstack([np.kron(*pair) for pair in factors]))
    return np.concatenate([np.kron(*map(scipy.linalg.svdvals, pair)) for pair in factors])


def _surplus(fit: Fit) -> float:
    """The log odds that come from having more operators than the blocks have dimensions.

    The blocks then predict that the span ends there, but for noise. Independent operators fall
    by a factor g at that place with a chance of about g⁻ᵏ, where k operators are to spare. As
    they may well be dependent, three at most count.
    """
    problem, (u, v) = fit.problem, fit.split.sizes
    mirrored = problem.share == 1 / 2
    entries = u * (u + 1) // 2 if mirrored and problem.pairs.dtype.kind != "c" else u * v
    dimension = int(entries.sum()) - (problem.kind in KEEPS_IDENTITY)
    sizes = norms(problem.operators).ravel()
    if len(sizes) <= dimension:
        return 0.0
    spare = min(max(problem.given, len(sizes)) - dimension, 3)
    return spare * float(np.log(sizes[dimension - 1] / max(sizes[dimension], fit.noise)))


def _overfit(problem: Problem, noise: float) -> float:
    """What mixing the operators gains in log variance from those that hold only white noise.

    Orthogonal combinations of noise are not equally strong: the j-th has only the dimensions
    that the others leave. The gain is no sign of mixing, so it is taken back.
    """
    sizes, entries = norms(problem.operators).ravel(), problem.operators[0].size * problem.share
    edge = noise * (1 + (max(problem.given, len(sizes)) / entries) ** 0.5)
    places = np.flatnonzero(sizes <= edge)
    return -float(np.log(np.maximum(entries - places, 1) / entries).sum())


def evidence(fit: Fit, floor: float) -> float:
    """The logarithm of the odds of these blocks with white noise, against no structure at all.

    No structure means Gaussian operators, mixed by any matrices on the left, on the right and
    among themselves. That hypothesis is the same in every frame, so frames can be compared, and
    it explains ill-conditioning and dominant operators, which also leave a small misfit.
    """
    problem, split = fit.problem, fit.split
    m, sizes = len(problem.operators), norms(problem.operators)
    noise = max(fit.noise, floor)
    relative = noise / sizes.max()
    whole = _unstructured(problem.operators / sizes, problem.kind)
    left, absorbed = _unabsorbed(fit)
    if not left.any():  # Any operators of this shape split so.
        return -np.inf
    odds = float(left @ (whole + 2 * np.log(sizes.ravel() / noise)))
    odds -= absorbed * (np.log(m) + (ROTATION_COST if problem.kind == "orthogonal" else BASIS_COST))
    # Along no direction can the blocks be known to vary less than the noise.
    deviations = np.maximum(_deviations(fit, relative), noise / sizes.reshape(-1, 1))
    odds -= float(np.sum(2 * np.log(deviations) - whole))
    odds += split.inside.size * _overfit(problem, noise)
    odds *= problem.share / (1 if problem.pairs.dtype.kind == "c" else 2)
    return odds + max(_surplus(fit), 0)


def is_two_sided(fit: Fit) -> bool:
    """Whether each block is coupled both ways alike, as by noise. Triangular operators are not."""
    if fit.problem.kind in KEEPS_ADJOINTS:
        return True
    freedom = fit.problem.freedom(fit.split)
    into, out_of = (fit.couplings.sum(axis) / freedom.sum(axis) for axis in (0, 1))
    least = min(freedom.sum(0).min(), freedom.sum(1).min())
    limit = max(CLEAR, chance_ratio(least, least, len(into)) ** 2)
    return bool(np.all(np.maximum(into, out_of) <= limit * np.minimum(into, out_of)))


def is_concentrated(fit: Fit) -> bool:
    """Whether the couplings keep to a few directions of each block, as those of a cut chain do.

    Noise reaches all directions. They are counted by the participation ratio (tr G)² / tr G² of
    the couplings' Gram matrix G, beside its value for a Wishart matrix.
    """
    operators, (basis, rows, u_labels, v_labels) = fit.problem.operators, fit.split
    unabsorbed = fit.freedom / (len(operators) * np.sum(~fit.split.inside))
    seen = expected = 0.0
    for stack, own, others, labels, other_labels in (
        (operators, basis, dagger(rows), u_labels, v_labels),
        (dagger(operators), dagger(rows), basis, v_labels, u_labels),
    ):
        for j in np.flatnonzero(np.bincount(labels) > 1):
            inside, outside = orthonormal(own[:, labels == j]), others[:, other_labels != j]
            couplings = np.concatenate(dagger(orthonormal(outside)) @ (stack @ inside))
            gram, samples = dagger(couplings) @ couplings, unabsorbed * len(couplings)
            seen += np.trace(gram).real ** 2 / abs2(gram).sum() - 1
            expected += (len(gram) * samples + 2) / (len(gram) + samples + 1) - 1
    # Chance can take a direction from each side of small blocks.
    return seen < min(expected / UNEVEN**2, expected - 2)


def is_collapsed(fit: Fit, noise: float) -> bool:
    """Whether the blocks fit only by leaning on each other, as a Jordan block's eigenvectors do.

    Their misfit then falls with the square of the angle between them, without end.
    """
    if fit.problem.kind == "orthogonal":
        return False
    sides = (
        np.linalg.inv(fit.split.basis),
        np.linalg.inv(fit.split.rows) if fit.problem.kind == "equivalence" else fit.split.rows,
    )
    on_u, on_v = (rms(x) * len(x) ** 0.5 for x in sides)
    amplification = on_u * (on_u if fit.problem.kind == "congruence" else on_v)
    return amplification > CLEAR * max(
        1, rms(fit.problem.operators) / max(fit.noise, noise) / CLEAR**2
    )


def is_strongly_coupled(fit: Fit, among: np.ndarray) -> bool:
    """Whether two of these blocks are coupled about as strongly as the parts of one block are.

    Mixing can sink the couplings inside a small block below white noise, so that it fits as two.
    In the blocks' own coordinates, where no mixing is left, they show.
    """
    if fit.problem.kind in KEEPS_IDENTITY or fit.split.count == 1:
        return False
    split = fit.split
    sums = block_sums(abs2(fit.transformed).sum(axis=0), split.v_labels, split.u_labels)
    sizes = np.sqrt(sums / np.outer(*split.sizes[::-1]))[np.ix_(among, among)]
    strengths = np.diagonal(sizes)
    return bool(
        np.triu(sizes * sizes.T > LARGEST_NOISE**2 * np.outer(strengths, strengths), 1).any()
    )


def uneven_noise(fit: Fit) -> float:
    """The noise of the noisiest pair of blocks, if it is far from white; otherwise 0.

    A distorted molecule or network breaks some of its symmetries much more than others.
    """
    pairs = fit.pair_noise[np.triu_indices(fit.split.count, 1)]
    return float(pairs.max()) if len(pairs) and pairs.max() > CLEAR * np.median(pairs) else 0.0


def is_even(fit: Fit) -> bool:
    """Whether the operators that the bases were not spent on are all left the same misfit."""
    left, _ = _unabsorbed(fit)
    misfits = norms(fit.transformed * ~fit.split.inside).ravel()[left == left[-1]]
    # Toward the end of their space, the weakest combinations even of white noise fall to 0.
    entries = fit.split.inside.size * fit.problem.share
    return bool(misfits.max() <= CLEAR * misfits[: max(int(entries / 2), 1)].min())


def predicted_error(
    fit: Fit, classes: np.ndarray, noise: float, floor: float, rng: np.random.Generator
) -> float:
    """How far fresh noise of this size moves the subspace of the worst class, in one step."""
    problem, split = fit.problem, fit.split
    if len(np.unique(classes)) == 1:
        return 0.0
    shaken = problem.operators + noise * gaussian(rng, problem.operators.shape, problem.pairs.dtype)
    moved = Fit(Problem(shaken, problem.kind), split, fit.least_squares).step(
        max(1, floor / (noise or floor))
    )
    worst = 0.0
    for group in np.unique(classes):
        members = classes[split.u_labels] == group
        before, after = (orthonormal(x.basis[:, members]) for x in (split, moved.split))
        worst = max(worst, float(np.linalg.norm(after - before @ (dagger(before) @ after), 2)))
    return float(worst)
