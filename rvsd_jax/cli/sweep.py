"""``rvsd sweep``."""

import argparse
import sys
import warnings

from rvsd_jax.distributed import connect
from rvsd_jax.sweep.run import run_sweep


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"rvsd sweep: {message}", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    cluster = args.coordinator, args.processes, args.process_id
    if None not in cluster:
        connect(*cluster)
    elif cluster != (None, None, None):
        raise ValueError("--coordinator, --processes and --process-id go together")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        sweep = run_sweep(args.config, args.out, chunk=args.chunk, progress=not args.quiet)
    if sweep is not None:
        names = sorted(x.name for x in sweep.folder.iterdir() if not x.name.startswith("."))
        print(f"{sweep.manifest['rows']:,} trials in {sweep.folder}: {', '.join(names)}")
