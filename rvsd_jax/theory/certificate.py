"""Proved bounds on the blocks from a bound on the noise. docs/certificates.md has the proofs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, Subspaces, as_columns, as_pair, check_fit
from rvsd_jax.core.options import check_operators
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.linalg.arrays import is_traced
from rvsd_jax.linalg.labels import size_labels
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Flag, Labels, Matrix, Operators, PerBlock, Scalar
from rvsd_jax.theory.certificate_terms import Terms, certificate_terms
from rvsd_jax.theory.enclosure import round_down, round_up
from rvsd_jax.theory.separation import Group, groups, laid_out, unknowns

Bases = Blocks | tuple[Subspaces, Subspaces]

_SHARPENINGS = 12  # Any number gives a valid bound.
_BISECTIONS = 50
_GRAM_COPIES = 5  # Gram matrices that are alive at once while one separation is proved.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Certificate:
    """What can be proved of the blocks at a given level of noise.

    Attributes:
        applies: Whether the theorem's hypothesis holds and every bound is below 1.
        bound: Shape (s,). Neither the true U_j nor the true V_j is further than ``bound[j]`` from
            the given one, in ``subspace_distance``. Infinite unless ``applies``.
        max_noise: The largest ``noise`` at which the certificate applies, or 0 if there is none.
    """

    applies: Flag
    bound: PerBlock
    max_noise: Scalar


def _threshold(nu: Scalar) -> Scalar:
    """θ₀, the most that θ may be if the least dim U_j + dim V_j is ν."""
    zeta = 0.9 / jnp.maximum(nu, 3)
    eta = zeta * (1 - zeta)
    return 1 / (2**0.5 + jnp.sqrt((1 + 2 * eta) / (nu * eta)))


def _distances(terms: Terms, size: Scalar, errors: Array) -> tuple[Scalar, PerBlock]:
    """θ and each block's bound, if ‖B − B̃‖_F ≤ ``size`` and U and V have these ``errors``."""
    cosine = jnp.sqrt((1 - errors[0]) * (1 + errors[0]))
    size = round_up((size + errors[0] * terms.leak) / cosine)

    # Steps 1 to 3: in the frame, each true block is a graph of norm at most ``rough``.
    theta = round_up((terms.off_blocks + terms.amplification * size) / terms.sigma)
    rough = round_up(2 * theta / (1 + jnp.sqrt(1 - 2 * jnp.minimum(theta, 0.5) ** 2)))

    # Step 4: a bound w on the graph's oblique norms gives a better bound r, and so a better w.
    (k1, k2, k3), (p, q), separated = terms.stretch, terms.oblique, terms.dif > 0

    def graph(w: PerBlock) -> PerBlock:
        pushed = terms.below + size * (1 + w / 2) ** 2 + terms.above * w**2 / 4
        r = round_up(pushed / jnp.where(separated, terms.dif, 1))
        return jnp.where(separated & (r < w), r, w)

    def sharpen(w: PerBlock, _: None) -> tuple[PerBlock, None]:
        return jnp.minimum(w, round_up(jnp.hypot(p, q) * graph(w))), None

    r = graph(lax.scan(sharpen, round_up(jnp.hypot(k1, k3) * rough), length=_SHARPENINGS)[0])

    # Step 5: from graphs to sines.
    g = round_up(jnp.maximum(jnp.minimum(k1 * rough, p * r), jnp.minimum(k2 * rough, q * r)))
    sine = jnp.minimum(g, r / jnp.where(g < 1, 1 - g, r / g))
    return theta, round_up(sine + jnp.max(errors))


def _largest_root(load: Callable[[Any, Scalar], Scalar], inputs: Any, dtype: Any) -> Scalar:
    """The largest noise with ``load(inputs, noise)`` < 1, or 0; differentiated implicitly."""
    fixed = partial(load, lax.stop_gradient(inputs))

    def halve(_: int, ends: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        low, high = ends
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        holds = fixed(middle) < 1
        return jnp.where(holds, middle, low), jnp.where(holds, high, middle)

    least = jnp.asarray(jnp.finfo(dtype).eps ** 2, dtype)
    root, _ = lax.fori_loop(0, _BISECTIONS, halve, (least, jnp.ones_like(least)))
    _, slope = jax.jvp(fixed, (root,), (jnp.ones_like(root),))
    value = load(inputs, root)
    return jnp.where(root > least, root - (value - lax.stop_gradient(value)) / slope, 0)


class _Given(NamedTuple):
    """Checked arguments. Each pair is for U and for V."""

    operators: Operators
    bases: tuple[Matrix, Matrix]
    labels: tuple[Labels, Labels]

    @property
    def dtype(self) -> np.dtype:
        """That of the data."""
        return jnp.result_type(self.operators, *self.bases)

    @property
    def working_dtype(self) -> np.dtype:
        """Double precision if x64 is on: in single, the allowance for rounding hides the noise."""
        return jax.dtypes.canonicalize_dtype(np.promote_types(self.dtype, np.float64))


@partial(jax.jit, static_argnums=0)
def _certificate(
    layout: tuple[Group, ...], clean: bool, given: _Given, noise: Scalar, errors: Array
) -> Certificate:
    """``clean`` says that the operators are the true ones, as in :func:`a_priori_bound`."""
    numbers = jnp.arange(sum(len(group.numbers) for group in layout))
    sizes = jnp.stack([jnp.sum(x[:, None] == numbers, axis=0) for x in given.labels], axis=1)
    totals = tuple(len(x) for x in given.labels)
    valid = laid_out(layout, sizes, totals) & jnp.all((errors >= 0) & (errors < 1))
    threshold = _threshold(jnp.min(sizes.sum(axis=1)).astype(noise.dtype))

    def judge(inputs: tuple[Terms, Array], noise: Scalar) -> tuple[Scalar, PerBlock]:
        """A load that is below 1 when the certificate applies, and the bounds."""
        terms, errors = inputs
        size = round_up(terms.norm * jnp.where(clean, 2 * noise, noise / (1 - noise)))
        theta, bound = _distances(terms, size, errors)
        load = jnp.maximum(round_up(theta / threshold), jnp.max(bound))
        return jnp.where(valid & (noise >= 0) & (noise < 1), load, jnp.inf), bound

    inputs = certificate_terms(*given, layout, given.working_dtype), errors
    load, bound = judge(inputs, noise)
    max_noise = _largest_root(lambda x, level: judge(x, level)[0], inputs, noise.dtype)
    real = jnp.finfo(given.dtype).dtype
    bound, max_noise = round_up(bound.astype(real)), round_down(max_noise.astype(real))
    return Certificate(load < 1, jnp.where(load < 1, bound, jnp.inf), max_noise)


def _unchanged(side: Subspaces) -> tuple[Matrix, list[int]]:
    """The bases side by side. Orthonormalising them here would move their spans by rounding."""
    bases = [as_columns(x) for x in side]
    if len({len(x) for x in bases}) != 1:
        raise ValueError(f"the bases must lie in one space, not {[x.shape for x in bases]}")
    return jnp.hstack(bases), [x.shape[1] for x in bases]


def _check(operators: ArrayLike, result: Bases) -> tuple[tuple[Group, ...], _Given]:
    """The padded shapes of the blocks, and the arrays."""
    array = check_operators(operators)
    if not isinstance(result, Blocks):
        (u, dims_u), (v, dims_v) = map(_unchanged, as_pair(result, "result"))
        if len(dims_u) != len(dims_v):
            raise ValueError(f"there are {len(dims_u)} bases in U, but {len(dims_v)} in V")
        dims = tuple(zip(dims_u, dims_v, strict=True))
        u_labels, v_labels = map(jnp.asarray, size_labels(dims))
        result = Blocks(u, u_labels, v, v_labels, len(dims), dims)
    u, v = as_columns(result.u_basis), as_columns(result.v_basis)
    check_fit(array, result)
    labels, count, sizes = (result.u_labels, result.v_labels), result.num_blocks, result.dims
    if count < 2:
        raise ValueError("a certificate needs at least 2 blocks: one block is the whole space")
    if not is_traced(labels):
        counts = ((np.asarray(x)[:, None] == np.arange(count)).sum(0).tolist() for x in labels)
        sizes = tuple(zip(*counts, strict=True))
    layout = groups(sizes, count, u.shape[1], v.shape[1])
    shapes = [(x.complement, x.shape) for x in layout] + [(x.shape, x.shape) for x in layout]
    given, order = _Given(array, (u, v), labels), max(unknowns(*pair) for pair in shapes)
    advice = "" if sizes else "pass dims to decompose, so that the block sizes are static"
    require_memory(_GRAM_COPIES * order**2, given.working_dtype, "this certificate", advice)
    return layout, given


def _level(name: str, value: Any, given: _Given) -> Scalar:
    """A scalar in [0, 1). A traced one outside that range makes the certificate not apply."""
    if np.ndim(value) or jnp.iscomplexobj(value) or not (is_traced(value) or 0 <= value < 1):
        raise ValueError(f"{name} must be one number, at least 0 and below 1, not {value}")
    return jnp.asarray(value, jnp.finfo(given.working_dtype).dtype)


@entry_point
@maskable
def certify(
    operators: ArrayLike,
    result: Bases,
    noise: ArrayLike,
    *,
    domain_error: ArrayLike | None = None,
    codomain_error: ArrayLike | None = None,
) -> Certificate:
    """Prove how far the true blocks can be from the given ones, from the noisy data alone.

    The bound holds for every B that has as many blocks as ``result``, with
    ‖operators − B‖_F ≤ ``noise`` · ‖B‖_F, and it includes rounding. It does not prove that such a
    B exists. Works under jit and vmap, and has first derivatives. For a largest block of size d
    among n columns it takes O((d n)²) memory; under jit, d is n − s + 1 unless ``dims`` was given.

    Args:
        operators: The noisy operators, with shape (m, dim V, dim U), real or complex.
        result: At least 2 blocks, from any method: any :class:`Blocks`, or the pair
            ``(u_subspaces, v_subspaces)`` of lists with any basis of each block.
        noise: A bound on ‖ΔB‖_F / ‖B‖_F.
        domain_error: A bound on the ``subspace_distance`` between the true U and the span of the
            given U_j. It is required if they do not fill the operators' input space.
        codomain_error: The same for V.

    Returns:
        A :class:`Certificate`: ``applies``, ``bound`` of shape (s,), and ``max_noise``.

    Raises:
        ValueError: A shape or a level is wrong, or the proof cannot fit in memory.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> out = rv.decompose(truth.operators, 2)
    >>> found = certify(truth.operators, out, 1e-4)
    >>> bool(rv.match_blocks(truth, out).distances.max() < found.bound.max() < 0.05)
    True
    """
    layout, given = _check(operators, result)
    errors = []
    named = {"domain_error": domain_error, "codomain_error": codomain_error}
    for (name, error), basis in zip(named.items(), given.bases, strict=True):
        if error is None and basis.shape[0] > basis.shape[1]:
            raise ValueError(
                f"the blocks fill {basis.shape[1]} of {basis.shape[0]} dimensions: give {name}, a "
                "bound on the distance of their span from the true space, or 0 if it is exact"
            )
        errors.append(_level(name, 0.0 if error is None else error, given))
    level = _level("noise", noise, given)
    return _certificate(layout, False, given, level, jnp.stack(errors))


@entry_point
@maskable
def a_priori_bound(operators: ArrayLike, blocks: int | Bases, noise: ArrayLike) -> Certificate:
    """Bound the error of the default method from the clean operators, for all noise of one size.

    The bound holds whenever the fit is as close to the noisy operators as the clean ones are.
    The least-squares minimum always is. Cost and transformations are those of :func:`certify`.

    Args:
        operators: The clean operators B, with shape (m, dim V, dim U).
        blocks: Their blocks, as ``result`` in :func:`certify`; or the number of blocks, to have
            ``decompose`` find them.
        noise: A bound on ‖ΔB‖_F / ‖B‖_F.

    Returns:
        A :class:`Certificate`, whose ``bound`` of shape (s,) is for the distance from each of
        ``blocks`` to a block of the fit.

    Raises:
        ValueError: A shape or the level is wrong, or the proof cannot fit in memory.
        DecompositionError: The operators do not have this number of blocks.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> error = rv.match_blocks(rv.decompose(truth.operators, 2), truth).distances
    >>> bool((error < a_priori_bound(truth.clean, truth, 1e-4).bound).all())
    True
    """
    bases = decompose(operators, int(blocks)) if isinstance(blocks, int | np.integer) else blocks
    layout, given = _check(operators, bases)
    if any(x.shape[0] > x.shape[1] for x in given.bases):
        raise ValueError("the blocks must fill the operators' spaces: restrict the operators first")
    level = _level("noise", noise, given)
    return _certificate(layout, True, given, level, jnp.zeros(2, level.dtype))
