"""``rvsd mixture``."""

import argparse
from typing import Any

import numpy as np

from rvsd_jax.applications.mixtures.mixture import CAUSES, Mixture, gaussian_mixture
from rvsd_jax.cli import reading, writing
from rvsd_jax.cli.cache import remembered
from rvsd_jax.core.result import checked


def _fit(samples: Any, **options: Any) -> dict[str, Any]:
    result = gaussian_mixture(samples, check=False, **options)
    return vars(result) | {"decomposition": None, "fixed_point": None}


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file], table=True)
    x, names = reading.read_rows(args)
    options = {"num_components": args.num_components, "model": args.model}
    # The clustering that starts a low-rank model cannot be traced.
    found = _fit(x, **options) if args.model == "low_rank" else remembered(_fit, options, x)
    result = checked(Mixture(**found), causes=CAUSES)
    fields = "weights", "means", "covariances", "log_likelihood"
    arrays = {name: np.asarray(getattr(result, name)) for name in fields}
    if args.out or args.plot:
        labels = np.asarray(result.predict(x))
        saved = arrays | {"labels": labels, "columns": names}
        writing.save_result(args, saved, ["component"], labels[:, None])
    if args.plot:
        with writing.panels(args, 1) as (axes,):
            writing.draw_points(axes, x, labels)
    lines = [f"{len(x)} samples in {x.shape[1]} dimensions", "component  weight  mean"]
    for j, (weight, mean) in enumerate(zip(arrays["weights"], arrays["means"], strict=True)):
        shown = ", ".join(
            f"{name} {value:.3g}" for name, value in zip(names[:4], mean, strict=False)
        )
        lines.append(f"{j:9}  {weight:6.3f}  {shown}{', ...' * (len(mean) > 4)}")
    lines.append(f"mean log-likelihood {arrays['log_likelihood']:.6g}")
    writing.report(args, {"columns": names} | {k: v.tolist() for k, v in arrays.items()}, lines)
