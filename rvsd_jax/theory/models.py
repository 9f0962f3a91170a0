"""Random instances whose true decomposition is known."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.core.options import Dims, block_sizes, check_operators
from rvsd_jax.core.uncertainty import first_order_error
from rvsd_jax.linalg.arrays import as_key, dagger, inner, is_traced, matmul
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.factors import inverse, orthonormal
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.labels import size_labels
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Sizes

Hardness = Literal["isomorphic", "parallel"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Instance(Blocks):
    """A problem and its answer: the true bases, under the same names as in a decomposition.

    Attributes:
        operators: The noisy operators, with shape (m, dim V, dim U).
        clean: The operators before noise.
        domain: Columns spanning the noisy U, if U lies in a larger space.
        codomain: Columns spanning the noisy V, if V lies in a larger space.
    """

    operators: Array = field(repr=False)
    clean: Array = field(repr=False)
    domain: Array | None = field(repr=False)
    codomain: Array | None = field(repr=False)

    @staticmethod
    @entry_point
    def of(
        operators: ArrayLike, u_subspaces: Sequence[ArrayLike], v_subspaces: Sequence[ArrayLike]
    ) -> Instance:
        """An instance from clean operators and a basis of each U_j and each V_j."""
        clean = check_operators(operators)
        sides = [
            [as_inexact(x, "a basis").astype(clean.dtype) for x in side]
            for side in (u_subspaces, v_subspaces)
        ]
        sizes = block_sizes([(u.shape[-1], v.shape[-1]) for u, v in zip(*sides, strict=True)])
        u, v = (jnp.concatenate(side, axis=1) for side in sides)
        if (u.shape, v.shape) != tuple((n, n) for n in clean.shape[:0:-1]):
            raise ValueError(
                f"operators of shape {clean.shape} need subspaces that add up to their spaces, "
                f"not to shapes {u.shape} for U and {v.shape} for V"
            )
        u_labels, v_labels = map(jnp.asarray, size_labels(sizes))
        u, v = orthonormal(u, u_labels), orthonormal(v, v_labels)
        return Instance(u, u_labels, v, v_labels, len(sizes), sizes, clean, clean, None, None)


@entry_point
def planted(
    key: Array,
    dims: Dims,
    m: int = 5,
    *,
    kappa: ArrayLike = 1.0,
    noise: ArrayLike = 0.0,
    ambient: tuple[int, int] | None = None,
    subspace_noise: ArrayLike = 0.0,
    dtype: Any = None,
) -> Instance:
    """Draw B_i = N · blockdiag · M⁻¹ with Gaussian blocks, and add Gaussian noise.

    ``kappa`` and both noise levels may be traced.

    Args:
        key: A JAX random key.
        dims: Block sizes, such as (3, 4), or (dim U_j, dim V_j) pairs.
        m: The number of operators.
        kappa: The condition number of M and of N. Their singular vectors are uniformly random
            and their singular values evenly spaced on a log scale.
        noise: ‖ΔB‖_F / ‖B‖_F.
        ambient: Dimensions of larger spaces that hold U and V. The operators vanish across U.
        subspace_noise: The relative Frobenius noise in ``domain`` and ``codomain``.
        dtype: Real or complex; JAX's default float if None.

    Returns:
        An :class:`Instance`, with ``operators`` and ``clean`` of shape (m, dim V, dim U), or of
        the ``ambient`` dimensions, and the true bases.

    >>> planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4).operators.shape
    (5, 5, 5)
    """
    sizes = block_sizes(dims)
    inside = tuple(len(labels) for labels in size_labels(sizes))
    if ambient is not None:
        ambient = block_sizes([ambient])[0]
        if ambient[0] < inside[0] or ambient[1] < inside[1]:
            raise ValueError(f"ambient {ambient} cannot hold (dim U, dim V) = {inside}")
    check_levels(kappa=kappa, noise=noise, subspace_noise=subspace_noise)
    m, dtype = _check_size(m, max(ambient or inside), dtype)
    made = _planted(key, sizes, m, ambient, dtype, None, kappa, noise, subspace_noise, 0.0)
    return _share_clean(made, noise)


@entry_point
def smoothed(
    key: Array,
    dims: Dims,
    m: int = 5,
    *,
    smoothing: ArrayLike,
    hardness: Hardness = "isomorphic",
    kappa: ArrayLike = 1.0,
    noise: ArrayLike = 0.0,
    dtype: Any = None,
) -> Instance:
    """Perturb an instance that has no unique decomposition, and keep it block diagonal.

    Args:
        smoothing: The relative size of the Gaussian entries that are added to each block, or to
            each basis of a U_j. It may be traced.
        hardness: With "isomorphic" every block starts as a copy of one Gaussian block, so ``dims``
            must be equal. With "parallel" the U_j start nested in one subspace.
        key, dims, m, kappa, noise, dtype: As in :func:`planted`.

    Returns:
        An :class:`Instance`, with ``operators`` and ``clean`` of shape (m, dim V, dim U).

    >>> smoothed(jax.random.key(0), (2, 2), smoothing=0.1).operators.shape
    (5, 4, 4)
    """
    sizes = block_sizes(dims)
    check_choice("hardness", hardness, Hardness)
    if hardness == "isomorphic" and len(set(sizes)) > 1:
        raise ValueError(f"isomorphic blocks have equal sizes, but dims is {dims}")
    check_levels(kappa=kappa, noise=noise, smoothing=smoothing)
    m, dtype = _check_size(m, max(map(len, size_labels(sizes))), dtype)
    made = _planted(key, sizes, m, None, dtype, hardness, kappa, noise, 0.0, smoothing)
    return _share_clean(made, noise)


def _share_clean(made: Instance, noise: ArrayLike) -> Instance:
    """Without noise the two sets of operators are one array, which a sweep can see when tracing."""
    return replace(made, operators=made.clean) if isinstance(noise, float) and not noise else made


def check_levels(**levels: Any) -> None:
    """Require a condition number of at least 1 and sizes of noise of at least 0, unless traced."""
    for name, value in levels.items():
        least = 1 if name == "kappa" else 0
        if not is_traced(value) and not least <= float(value) < np.inf:
            raise ValueError(f"{name} must be finite and at least {least}, not {value}")


def check_dtype(dtype: Any) -> Any:
    """Require a dtype that LAPACK has. None stands for JAX's default float."""
    dtype = jnp.zeros((), float if dtype is None else dtype).dtype
    if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 4:
        raise ValueError(f"dtype must be a real or complex type of 32 bits or more, not {dtype}")
    return dtype


def _check_size(m: int, dim: int, dtype: Any) -> tuple[int, Any]:
    m, dtype = positive_integer("m", m), check_dtype(dtype)
    require_memory(8 * (m + 2) * dim**2, dtype, "this instance")
    return m, dtype


@entry_point
def cramer_rao_error(instance: Instance) -> Array:
    """The distance of each U_j that an efficient estimator reaches on this instance.

    It is the error of one Gauss–Newton step from the true factors: linear in the instance's
    noise, with the covariance of the Cramér–Rao bound when that noise is white and Gaussian.

    Args:
        instance: With its ``clean`` and its noisy ``operators``, as from :func:`planted`.

    Returns:
        Shape (s,), in the measure of :func:`error_estimate`.

    >>> instance = planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> bool(cramer_rao_error(instance).max() < 1e-3)
    True
    """
    return first_order_error(instance.clean, instance.operators, instance)


def gaussians(key: Array, shapes: Sequence[tuple[int, ...]], dtype: Any) -> list[Array]:
    """Several Gaussian arrays from one draw, the same in single and double precision."""
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    single = jnp.complex64 if jnp.issubdtype(dtype, jnp.complexfloating) else jnp.float32
    parts = jnp.split(
        jax.random.normal(as_key(key), (int(ends[-1]),), single).astype(dtype), ends[:-1]
    )
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def perturbed_copies(common: Array, draws: Array, smoothing: ArrayLike | None) -> Array:
    """common + smoothing · draws, scaled back to variance 1. None stands for the draws alone."""
    if smoothing is None:
        return draws
    size = jnp.asarray(smoothing, draws.real.dtype)
    return (common + size * draws) / jnp.hypot(1, size)


def add_noise(clean: Array, direction: Array, noise: ArrayLike) -> Array:
    """Move along ``direction`` by ``noise`` times the Frobenius norm of ``clean``."""
    scale = jnp.sqrt(inner(clean, clean) / inner(direction, direction))
    return clean + direction * (jnp.asarray(noise, scale.dtype) * scale)


@partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _planted(
    key: Array,
    sizes: Sizes,
    m: int,
    ambient: tuple[int, int] | None,
    dtype: Any,
    hardness: Hardness | None,
    kappa: Array,
    noise: Array,
    subspace_noise: Array,
    smoothing: Array,
) -> Instance:
    u_labels, v_labels = map(jnp.asarray, size_labels(sizes))
    dim_u, dim_v = len(u_labels), len(v_labels)
    rows_u, rows_v = ambient or (dim_u, dim_v)
    shapes = [(m, dim_v, dim_u), (m, rows_v, rows_u), (dim_u, dim_u), (dim_v, dim_v)]
    shapes += [(rows_u, dim_u), (rows_v, dim_v)] * (1 if ambient is None else 2)
    blocks, direction, *draws = gaussians(key, shapes, dtype)
    right_u, right_v, span_u, span_v = (orthonormal(x) for x in draws[:4])

    def scales(dim: int) -> Array:
        exponents = jnp.linspace(-0.5, 0.5, dim, dtype=blocks.real.dtype)[None, :]
        return jnp.asarray(kappa, exponents.dtype) ** exponents

    u, v = matmul(span_u * scales(dim_u), right_u), matmul(span_v * scales(dim_v), right_v)
    u_inverse = dagger(matmul(span_u / scales(dim_u), right_u))
    if hardness is not None:
        # Each column's place within its block picks what it copies.
        in_u, in_v = (np.arange(len(x)) - np.searchsorted(x, x) for x in size_labels(sizes))
        shift = jnp.asarray(smoothing, blocks.real.dtype)
        extra = gaussians(jax.random.fold_in(as_key(key), 1), [blocks.shape, u.shape], dtype)
        if hardness == "isomorphic":
            blocks = blocks[:, in_v][:, :, in_u] + shift * extra[0]
        else:
            u = u[:, in_u] + shift * extra[1] / dim_u**0.5
            u_inverse = inverse(u)
    blocks = jnp.where((v_labels[:, None] == u_labels[None, :])[None], blocks, 0)
    clean = matmul(v, matmul(blocks, u_inverse))
    instance = Instance(
        u_basis=orthonormal(u, u_labels),
        u_labels=u_labels,
        v_basis=orthonormal(v, v_labels),
        v_labels=v_labels,
        num_blocks=len(sizes),
        dims=sizes,
        operators=add_noise(clean, direction, noise),
        clean=clean,
        domain=None,
        codomain=None,
    )
    if ambient is None:
        return instance
    return replace(
        instance,
        domain=add_noise(span_u, draws[4], subspace_noise),
        codomain=add_noise(span_v, draws[5], subspace_noise),
    )
