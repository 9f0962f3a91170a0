"""The public names."""

from rvsd_jax.applications.block_diagonal import block_diagonalize
from rvsd_jax.applications.clustering.cluster import Clustering, cluster_subspaces
from rvsd_jax.applications.clustering.operators import ClusteringOperators, clustering_operators
from rvsd_jax.applications.clustering.planted import PlantedSubspaces, planted_subspaces
from rvsd_jax.applications.joint.sources import Separation, separate_sources
from rvsd_jax.applications.mixtures.mixture import Mixture, gaussian_mixture
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.operators import MixtureOperators, mixture_operators
from rvsd_jax.applications.mixtures.planted import PlantedMixture, planted_mixture
from rvsd_jax.applications.sectors.algebra import MatrixAlgebra
from rvsd_jax.applications.sectors.result import BlockDiagonalization
from rvsd_jax.applications.tensors.block_terms import BlockTerms, block_terms
from rvsd_jax.applications.tensors.cp import CP, cp
from rvsd_jax.applications.tensors.operators import TensorOperators, tensor_operators
from rvsd_jax.applications.tensors.planted import PlantedTensor, planted_tensor
from rvsd_jax.core.adjoint import AdjointOperator, adjoint_operator
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.core.distance import (
    Matching,
    match_blocks,
    principal_angles,
    squared_distance,
    subspace_distance,
)
from rvsd_jax.core.eigen_split import Split, eigen_split
from rvsd_jax.core.margins import Margins
from rvsd_jax.core.null_space import FactoredNullSpace, NullSpace, null_space
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.refine import refine
from rvsd_jax.core.result import Decomposition, DecompositionError
from rvsd_jax.core.status import Status
from rvsd_jax.core.uncertainty import error_estimate
from rvsd_jax.discovery.findings import Level
from rvsd_jax.distributed import connect
from rvsd_jax.linalg.whitening import Frame
from rvsd_jax.lowrank.cur import CUR, cur
from rvsd_jax.lowrank.maps import LinearMap
from rvsd_jax.lowrank.pca import PCA, pca
from rvsd_jax.lowrank.rank import effective_rank
from rvsd_jax.lowrank.svd import SVD, latent_factors, svd
from rvsd_jax.sweep.measure import Trial
from rvsd_jax.sweep.noise import Keys
from rvsd_jax.sweep.results import Sweep, load_sweep
from rvsd_jax.sweep.run import run_sweep
from rvsd_jax.sweep.trial import rebuild_trial
from rvsd_jax.theory.bounds import ErrorBound, error_bound
from rvsd_jax.theory.certificate import Certificate, a_priori_bound, certify
from rvsd_jax.theory.gap import spectral_gap
from rvsd_jax.theory.lemmas import (
    EigenvectorBound,
    Link,
    NullSpaceBound,
    eigenvector_bound,
    null_space_bound,
)
from rvsd_jax.theory.models import Instance, cramer_rao_error, planted, smoothed
from rvsd_jax.theory.sensitivity import (
    Sensitivity,
    SensitivityMap,
    WorstPerturbation,
    sensitivity,
    sensitivity_map,
    worst_perturbation,
)

__all__ = [
    "AdjointOperator",
    "BlockDiagonalization",
    "BlockTerms",
    "Blocks",
    "CP",
    "CUR",
    "Certificate",
    "Clustering",
    "ClusteringOperators",
    "Components",
    "Decomposition",
    "DecompositionError",
    "EigenvectorBound",
    "ErrorBound",
    "FactoredNullSpace",
    "Frame",
    "Instance",
    "Keys",
    "Level",
    "LinearMap",
    "Link",
    "Margins",
    "Matching",
    "MatrixAlgebra",
    "Mixture",
    "MixtureOperators",
    "NullSpace",
    "NullSpaceBound",
    "PCA",
    "PlantedMixture",
    "PlantedSubspaces",
    "PlantedTensor",
    "SVD",
    "Sensitivity",
    "SensitivityMap",
    "Separation",
    "Split",
    "Status",
    "Sweep",
    "TensorOperators",
    "Trial",
    "WorstPerturbation",
    "a_priori_bound",
    "adjoint_operator",
    "block_diagonalize",
    "block_terms",
    "certify",
    "cluster_subspaces",
    "clustering_operators",
    "connect",
    "cp",
    "cramer_rao_error",
    "cur",
    "decompose",
    "effective_rank",
    "eigen_split",
    "eigenvector_bound",
    "error_bound",
    "error_estimate",
    "gaussian_mixture",
    "latent_factors",
    "load_sweep",
    "match_blocks",
    "mixture_operators",
    "null_space",
    "null_space_bound",
    "pca",
    "planted",
    "planted_mixture",
    "planted_subspaces",
    "planted_tensor",
    "principal_angles",
    "rebuild_trial",
    "refine",
    "run_sweep",
    "sensitivity",
    "sensitivity_map",
    "separate_sources",
    "smoothed",
    "spectral_gap",
    "squared_distance",
    "subspace_distance",
    "svd",
    "tensor_operators",
    "worst_perturbation",
]
