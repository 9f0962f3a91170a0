"""``rvsd cp``."""

import argparse
from typing import Any

import numpy as np

from rvsd_jax.applications.tensors.cp import CP, cp, judged
from rvsd_jax.applications.tensors.rank import Choice, choose_rank
from rvsd_jax.applications.tensors.slices import check_tensor
from rvsd_jax.cli import reading, writing
from rvsd_jax.cli.cache import remembered

_FIT = "weights", "factors", "residual", "status"
_DIAGNOSTICS = "uncertainty", "core_consistency", "leverages", "slice_residuals"


def _fit(tensor: Any, known: Any, **options: Any) -> dict[str, Any]:
    result = cp(tensor, mask=known, check=False, **options)
    return {name: getattr(result, name) for name in _FIT + _DIAGNOSTICS}


def _largest(name: str, values: Any) -> str:
    values = np.asarray(values)
    listed = ", ".join(f"{k} ({values[k]:.3g})" for k in np.argsort(-values)[:3])
    return f"slices of mode 0 with the largest {name}: {listed}"


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file])
    tensor = reading.read_array(args.file, args.variable, range(3, 64))
    array, known = check_tensor(tensor, None, args.nonnegative)
    rank, doubt = (
        choose_rank(array, known, args.nonnegative) if args.rank is None else Choice(args.rank)
    )
    options = {"rank": rank, "symmetric": args.symmetric, "nonnegative": args.nonnegative}
    found = remembered(_fit, options, array, known)
    result = judged(CP(*(found[name] for name in _FIT)), doubt)
    summary = {"shape": list(tensor.shape)} | {
        name: found[name].tolist()
        for name in ("weights", "residual", "uncertainty", "core_consistency")
    }
    by_mode = {
        f"{name.removesuffix('s')}_{mode}": values
        for name in ("factors", "leverages", "slice_residuals")
        for mode, values in enumerate(found[name])
    }
    if args.out:
        writing.save_arrays(args.out, summary | by_mode, args.force)
    if args.plot:
        with writing.panels(args, tensor.ndim) as panels:
            result.plot_factors(panels)
    lines = [
        f"shape {tensor.shape}, {np.isnan(tensor).mean():.1%} missing: rank {rank}",
        "weights " + ", ".join(f"{weight:.4g}" for weight in summary["weights"]),
        "uncertainty " + ", ".join(f"{angle:.2g}" for angle in summary["uncertainty"]),
        f"relative error {summary['residual']:.6g}",
        f"core consistency {summary['core_consistency']:.1f}",
        _largest("leverage", found["leverages"][0]),
        _largest("residual", found["slice_residuals"][0]),
    ]
    writing.report(args, summary, lines)
