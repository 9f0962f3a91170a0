"""From samples to operators, and from their blocks back to components."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.mixtures import frames, moments
from rvsd_jax.applications.mixtures.frames import Frame
from rvsd_jax.applications.mixtures.inputs import check_samples, is_exact, require_model_applies
from rvsd_jax.applications.mixtures.moments import Components, Moments
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, check_fit
from rvsd_jax.core.result import Verdict
from rvsd_jax.core.status import Status, first_failure
from rvsd_jax.linalg.arrays import einsum, matmul
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.shapes import Integer, Matrix, Operators, Sizes
from rvsd_jax.theory.models import Instance

MomentModel = Literal["spherical", "zero_mean"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixtureOperators(Verdict):
    """A Gaussian mixture as a problem for :func:`decompose`, with one block for each component.

    Attributes:
        operators: Shape (s, s, s). The slices of a third moment, whitened by the second.
        status: ``RANK_DEFICIENT`` if the moments show fewer components, and ``TOO_NOISY`` if they
            do not have the model's form.
        domain: None: U is the whole space.
        codomain: None: so is V.
    """

    operators: Operators = field(repr=False)
    status: Integer
    _moments: Moments = field(repr=False)
    _whitener: Matrix = field(repr=False)
    _frame: Frame = field(repr=False)
    domain: None = field(default=None, repr=False)
    codomain: None = field(default=None, repr=False)

    @staticmethod
    def of(found: Moments, frame: Frame) -> MixtureOperators:
        """From the moments of samples that were standardised in this frame."""
        # Whitening by the second moment, which is the first slice, makes the terms orthogonal.
        whitener, independent = moments.whitener_of(found.third[0])
        white = einsum("ijk,ia,jb,kc->abc", found.third, *[whitener] * 3)
        status = first_failure((Status.RANK_DEFICIENT, independent), (Status.TOO_NOISY, found.fits))
        return MixtureOperators(white, status, found, whitener, frame)

    @property
    def dims(self) -> Sizes:
        """The sizes of the blocks."""
        return ((1, 1),) * self.operators.shape[-1]

    @entry_point
    @maskable
    def recover(self, decomposition: Blocks) -> Components:
        """The components that a decomposition of these operators stands for.

        Returns:
            :class:`Components` in the order of the blocks. Under heavy noise a weight or a
            variance can be negative.
        """
        check_fit(self.operators, decomposition)
        if decomposition.num_blocks != len(self.dims):
            raise ValueError(f"there must be {len(self.dims)} blocks, one for each component")
        return _recover(self, decomposition.v_basis)

    @entry_point
    def instance(self, truth: Components) -> Instance:
        """These operators, beside the clean ones and the blocks that the true components give."""
        coordinates = self._moments.coordinates.of(self._frame.inverse.original_components(truth))
        atoms = matmul(jnp.pad(coordinates, ((0, 0), (1, 0)), constant_values=1), self._whitener)
        clean = einsum("j,ja,jb,jc->abc", truth.weights, atoms, atoms, atoms)
        made = Instance.of(clean, list(inverse(atoms).T[:, :, None]), list(atoms[:, :, None]))
        return replace(made, operators=self.operators)


@jax.jit
def _recover(made: MixtureOperators, v_basis: Matrix) -> Components:
    atoms = matmul(inverse(made._whitener).T, v_basis)
    atoms = atoms / atoms[:1]
    dual = inverse(atoms)
    weights = jnp.sum(matmul(dual, made._moments.third[0]) * dual, axis=1)
    found = made._moments.coordinates.components(weights / jnp.sum(weights), atoms.T)
    return made._frame.original_components(found)


def reduce_samples(
    x: Array, weights: Array, frame: Frame, count: int, model: MomentModel, precision: float = 1e-8
) -> MixtureOperators:
    """``mixture_operators`` for samples standardised in this frame, and weights that add to 1."""
    samples, covariance = Samples.of(x, weights), matmul(x.T * weights[None], x)
    if model == "spherical":
        return MixtureOperators.of(moments.spherical(samples, covariance, count), frame)
    return MixtureOperators.of(moments.zero_mean(samples, covariance, count, precision), frame)


@partial(jax.jit, static_argnums=(3, 4))
def _reduce(
    x: Array, weights: Array, outer: Frame | None, count: int, model: MomentModel
) -> MixtureOperators:
    weights, is_round = weights / jnp.sum(weights), model == "spherical"
    x, frame, _ = frames.standardize(x, weights, is_round, is_round)
    if outer is not None:
        frame = Frame(outer.origin + outer.units * frame.origin, outer.units * frame.units)
    return reduce_samples(x, weights, frame, count, model)


@entry_point
@maskable
def mixture_operators(
    samples: Any, num_components: int, *, model: MomentModel = "spherical", weights: Any = None
) -> MixtureOperators:
    """The operators that :func:`gaussian_mixture` decomposes.

    Works under jit, vmap and grad. Those of the model "low_rank" are :func:`clustering_operators`.

    Args:
        samples, weights: As in :func:`gaussian_mixture`.
        num_components: Static, and at least 2.
        model: "spherical" needs n ≥ s columns, and "zero_mean" needs n ≥ s + 2.

    Returns:
        :class:`MixtureOperators`: ``operators`` of shape (s, s, s), and ``recover``.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted_mixture(jax.random.key(0), 2, 6, 5000)
    >>> made = mixture_operators(truth.samples, 2)
    >>> made.recover(rv.decompose(made.operators, 2)).means.shape
    (2, 6)
    """
    if model not in get_args(MomentModel):
        raise ValueError(
            f'model must be "spherical" or "zero_mean", not {model!r}; the operators of the model '
            '"low_rank" are clustering_operators(samples, ranks)'
        )
    x, given, count = check_samples(samples, weights, num_components, model)
    require_model_applies(model, x.shape[1], count)
    if is_exact(x):
        return _reduce(as_inexact(x, "samples"), given, None, count, model)
    outer = Frame.of_rows(x, model == "spherical", model == "spherical")
    rounded = Frame(*(as_inexact(np.asarray(part), "samples") for part in outer))
    return _reduce(as_inexact(outer.standard_rows(x), "samples"), given, rounded, count, model)
