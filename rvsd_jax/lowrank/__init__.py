"""Dimensionality reduction: SVD, PCA, latent factors and CUR."""
