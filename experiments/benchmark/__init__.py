"""Every feature timed beside its peer: ``python -m experiments.benchmark [SECTION ...]``."""
