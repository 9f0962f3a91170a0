"""``rvsd cp``."""

import argparse

import numpy as np

from rvsd_jax.applications.tensors.cp import cp
from rvsd_jax.cli import reading, writing


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file])
    tensor = reading.read_array(args.file, args.variable, range(3, 64))
    result = cp(tensor, args.rank, symmetric=args.symmetric)
    weights, residual = result.weights.tolist(), float(result.residual)
    summary = {"shape": list(tensor.shape), "weights": weights, "residual": residual}
    factors = {f"factor_{mode}": factor for mode, factor in enumerate(result.factors)}
    if args.out:
        writing.save_arrays(args.out, summary | factors, args.force)
    if args.plot:
        with writing.panels(args, tensor.ndim) as panels:
            result.plot_factors(panels)
    lines = [
        f"shape {tensor.shape}, {np.isnan(tensor).mean():.1%} missing: rank {len(weights)}",
        "weights " + ", ".join(f"{weight:.4g}" for weight in weights),
        f"relative error {residual:.6g}",
    ]
    writing.report(args, summary, lines)
