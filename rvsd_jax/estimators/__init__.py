"""scikit-learn estimators. They need the extra: ``pip install 'rvsd-jax[sklearn]'``.

They take and return NumPy arrays, and compute in float64 whatever JAX's setting is.
"""

from rvsd_jax.estimators.grouping import SubspaceClustering
from rvsd_jax.estimators.mixture import GaussianMixture
from rvsd_jax.estimators.reduction import CUR, PCA
from rvsd_jax.estimators.separation import SourceSeparation

__all__ = ["CUR", "PCA", "GaussianMixture", "SourceSeparation", "SubspaceClustering"]
