"""Entry point: parse, set JAX up, run one command, and turn failures into one line."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from rvsd_jax.cli.arguments import parser

# These commands mix small factorisations with large products.
# XLA's tiled CPU code takes longer to compile, and to run on small matrices. XLA ignores an extra
# option that it does not know.
_UNTILED = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
_SERIAL_BLAS = ("cluster", "cp", "cur", "mixture", "pca")


def configure_jax(args: argparse.Namespace) -> None:
    """Switch on float64, and the compilation cache unless the user has chosen a place for it."""
    import jax

    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_UNTILED}".strip()
    jax.config.update("jax_enable_x64", True)
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in flags
    if args.command == "sweep" and not chosen:  # A sweep shards its trials over one device a core.
        affinity = getattr(os, "sched_getaffinity", None)
        jax.config.update("jax_num_cpu_devices", len(affinity(0)) if affinity else os.cpu_count())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rvsd-jax")
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            return  # Without a cache every run compiles, and nothing else changes.
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 on success, 1 if the result cannot be trusted, 2 for bad input."""
    args = parser().parse_args(argv)
    # Loading JAX makes many objects and no garbage; not scanning them saves a third of a second.
    gc.disable()
    configure_jax(args)
    command = import_module(f"rvsd_jax.cli.{args.command}")
    from rvsd_jax.backend.entry import standard_promotion
    from rvsd_jax.backend.threads import serial_blas

    gc.freeze()
    gc.enable()
    try:
        with serial_blas(args.command in _SERIAL_BLAS):
            standard_promotion(command.run)(args)
    except (RuntimeError, ValueError, OSError, MemoryError) as error:
        print(f"rvsd {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1 if isinstance(error, RuntimeError) else 2
    except KeyboardInterrupt:
        print(f"rvsd {args.command}: interrupted", file=sys.stderr)
        return 130
    return 0
