"""``rvsd cp``."""

import argparse
from typing import Any

import numpy as np

from rvsd_jax.applications.tensors.cp import CP, choose_rank, cp
from rvsd_jax.applications.tensors.slices import CAUSES, check_tensor
from rvsd_jax.cli import reading, writing
from rvsd_jax.cli.cache import remembered
from rvsd_jax.core.result import checked


def _fit(tensor: Any, known: Any, **options: Any) -> dict[str, Any]:
    return vars(cp(tensor, mask=known, check=False, **options)) | {"decomposition": None}


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file])
    tensor = reading.read_array(args.file, args.variable, range(3, 64))
    array, known = check_tensor(tensor, None)
    rank = choose_rank(array, known) if args.rank is None else args.rank
    found = remembered(_fit, {"rank": rank, "symmetric": args.symmetric}, array, known)
    result = checked(CP(**found), causes=CAUSES)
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
