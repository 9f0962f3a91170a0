"""The public names."""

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
from rvsd_jax.theory.models import Instance, cramer_rao_error, planted

__all__ = [
    "AdjointOperator",
    "Decomposition",
    "DecompositionError",
    "Instance",
    "Matching",
    "NullSpace",
    "Split",
    "Status",
    "adjoint_operator",
    "cramer_rao_error",
    "decompose",
    "eigen_split",
    "error_estimate",
    "match_blocks",
    "null_space",
    "planted",
    "principal_angles",
    "squared_distance",
    "subspace_distance",
]
