"""Factorisations, solves and invariant subspaces with correct derivatives."""
