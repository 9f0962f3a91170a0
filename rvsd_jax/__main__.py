"""``python -m rvsd_jax`` is the ``rvsd`` command."""

from rvsd_jax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
