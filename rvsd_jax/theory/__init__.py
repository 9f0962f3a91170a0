"""Random models, error bounds and sensitivity."""
