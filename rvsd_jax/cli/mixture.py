"""``rvsd mixture``."""

import argparse

import numpy as np

from rvsd_jax.applications.mixtures.mixture import gaussian_mixture
from rvsd_jax.cli import reading, writing


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file], table=True)
    x, names = reading.read_rows(args)
    result = gaussian_mixture(x, args.num_components, model=args.model)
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
