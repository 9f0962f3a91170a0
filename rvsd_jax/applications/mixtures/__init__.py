"""Gaussian mixtures from their moments."""
