"""One small call of each public function that works under jit, as a function of one array."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import rvsd_jax as rv
from tests.truth import normal, plant, subspaces


class Call(NamedTuple):
    function: Callable
    array: np.ndarray
    differentiable: bool = True


rng = np.random.default_rng(0)
truth, large = plant(0, (2, 2), m=4, kappa=2, noise=1e-9), plant(0, (15, 19), m=4, kappa=2)
operators, square = truth.operators, normal(rng, 4, 4)
matrix = normal(rng, 200, 150) / np.arange(1, 151) ** 2
tensor = np.einsum("ia,ja,ka->ijk", *normal(rng, 3, 4, 2))
samples = normal(rng, 400, 3) + 8 * np.eye(3)[np.arange(400) % 2]
symmetric = np.kron(np.eye(2), np.ones((2, 2))) * (operators + operators.mT)


def decomposed(b):
    out = rv.decompose(b, dims=(2, 2))
    errors = rv.error_estimate(b, out), rv.match_blocks(out, truth.u).squared
    return out.u_projectors, out.v_subspaces(), out.sizes, out.noise, errors


def stages(b):
    split = rv.eigen_split(rv.null_space(rv.adjoint_operator(b), 2, solver="iterative"))
    return rv.refine(b, split).u_basis


def distances(a):
    measures = rv.principal_angles, rv.subspace_distance, rv.squared_distance
    return [measure(a[:, :2], square[:, :2]) for measure in measures]


def models(x):
    made = rv.planted(jax.random.key(0), (1, 2), kappa=x.sum(), noise=1e-3)
    smooth = rv.smoothed(jax.random.key(0), (2, 2), smoothing=x.mean())
    return made.operators, rv.cramer_rao_error(made), smooth.operators


def certificates(b):
    return [bound(b, (truth.u, truth.v), 1e-6) for bound in (rv.certify, rv.a_priori_bound)]


def subspace_problem(x):
    made = rv.planted_subspaces(jax.random.key(0), (1, 2), 3, 4, smoothing=x.sum()).instance()
    return made.domain, made.u_basis


def components(x):
    out = rv.pca(x, 2)
    return out.loadings, out.inverse_transform(out.scores)


def mixture(x, **options):
    out = rv.gaussian_mixture(x, 2, **options)
    return out.means, out.log_densities(x), out.predict(x), None if options else out.uncertainty


def measured_tensor(t):
    out = rv.cp(t, 2, mask=tensor > -1, nonnegative=True)
    return out.approximation, out.uncertainty, out.core_consistency, out.leverages


def planted_data(x):
    terms = rv.planted_tensor(jax.random.key(0), (3, 3, 2), 2, smoothing=x[0])
    mixed = rv.planted_mixture(jax.random.key(0), 2, 3, 50, smoothing=x[1])
    return terms.instance().clean, mixed.instance().clean


CALLS = {
    "decompose": Call(decomposed, operators),
    "large": Call(lambda b: rv.decompose(b, 2, method="spectral").u_projectors, large.operators),
    "stages": Call(stages, operators),
    "distances": Call(distances, normal(rng, 4, 4)),
    "models": Call(models, np.ones(2)),
    "certificates": Call(certificates, operators),
    "spectral_gap": Call(lambda b: rv.spectral_gap(b, 2), operators),
    "error_bound": Call(lambda b: rv.error_bound(operators, b, 2).bound, operators),
    "eigenvector_bound": Call(lambda a: rv.eigenvector_bound(a, 1e-6 * a).kappa, square),
    "null_space_bound": Call(lambda a: rv.null_space_bound(a, 2 * a, 1).sigma, square),
    "sensitivity": Call(lambda b: rv.sensitivity(b, 2, method="published").relative, operators),
    "sensitivity_map": Call(
        lambda b: rv.sensitivity_map(b, 2, method="published"), operators, False
    ),
    "worst_perturbation": Call(
        lambda b: rv.worst_perturbation(b, 2, noise=1e-3, method="published", steps=2).distance,
        operators,
        False,
    ),
    "block_diagonalize": Call(
        lambda b: rv.block_diagonalize(b, sizes=(2, 2)).transform(b), symmetric
    ),
    "separate_sources": Call(
        lambda x: rv.separate_sources(x, (2, 1), statistic="lags", count=6).mixing,
        samples + np.roll(samples, 1, axis=0) * [1, 0, -1],
    ),
    "cluster_subspaces": Call(
        lambda x: rv.cluster_subspaces(x, dims=(1, 2)).bases, subspaces(0, (1, 2), 4)[0]
    ),
    "planted_subspaces": Call(subspace_problem, np.ones(2)),
    "cp": Call(lambda t: rv.cp(t, 2).approximation, tensor),
    "cp_with_gaps": Call(measured_tensor, tensor),
    "block_terms": Call(lambda t: rv.block_terms(t, (1, 1)).approximation, tensor),
    "planted_data": Call(planted_data, np.ones(2)),
    "gaussian_mixture": Call(mixture, samples),
    "algebraic_mixture": Call(lambda x: mixture(x, model="spherical", polish=False), samples),
    "svd": Call(lambda a: rv.svd(a, 2, solver="krylov").approximation, matrix),
    "latent_factors": Call(lambda a: rv.latent_factors(a, 2), square),
    "pca": Call(components, samples),
    "cur": Call(lambda a: rv.cur(a, 2).approximation, square),
    "effective_rank": Call(rv.effective_rank, square, False),
}
