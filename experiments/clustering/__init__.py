"""Subspace clustering on labelled data: its peers, and the choice of its constants."""
