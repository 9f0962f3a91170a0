"""Runnable studies, examples and benchmarks: ``python -m experiments.NAME``."""
