"""Tensor decomposition: CP and block terms."""
