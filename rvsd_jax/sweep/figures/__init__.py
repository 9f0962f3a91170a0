"""Figures of a sweep: one module for each kind of panel, and one that lays them out."""
