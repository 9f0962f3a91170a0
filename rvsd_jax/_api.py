"""The public names."""

from rvsd_jax.applications.block_diagonal import BlockDiagonalization, block_diagonalize
from rvsd_jax.core.adjoint import AdjointOperator, adjoint_operator
from rvsd_jax.core.distance import (
    Matching,
    match_blocks,
    principal_angles,
    squared_distance,
    subspace_distance,
)
from rvsd_jax.core.eigen_split import Split, eigen_split
from rvsd_jax.core.null_space import NullSpace, null_space
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition, DecompositionError
from rvsd_jax.core.status import Status
from rvsd_jax.core.uncertainty import error_estimate
from rvsd_jax.sweep.run import run_sweep
from rvsd_jax.sweep.store import load_sweep
from rvsd_jax.sweep.trial import rebuild_trial
from rvsd_jax.theory.bounds import ErrorBound, error_bound
from rvsd_jax.theory.lemmas import eigenvector_bound, null_space_bound
from rvsd_jax.theory.models import Instance, cramer_rao_error, planted, smoothed
from rvsd_jax.theory.sensitivity import sensitivity, sensitivity_map, worst_perturbation

__all__ = [
    "AdjointOperator",
    "BlockDiagonalization",
    "Decomposition",
    "DecompositionError",
    "ErrorBound",
    "Instance",
    "Matching",
    "NullSpace",
    "Split",
    "Status",
    "adjoint_operator",
    "block_diagonalize",
    "cramer_rao_error",
    "decompose",
    "eigen_split",
    "eigenvector_bound",
    "error_bound",
    "error_estimate",
    "load_sweep",
    "match_blocks",
    "null_space",
    "null_space_bound",
    "planted",
    "principal_angles",
    "rebuild_trial",
    "run_sweep",
    "sensitivity",
    "sensitivity_map",
    "smoothed",
    "squared_distance",
    "subspace_distance",
    "worst_perturbation",
]
