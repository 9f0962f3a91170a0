"""``rvsd pca``."""

import argparse

import numpy as np

from rvsd_jax.cli import reading, writing
from rvsd_jax.lowrank.pca import pca


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file], table=True)
    x, names = reading.read_rows(args, large=True)
    result = pca(x, min(10, *x.shape) if args.rank is None else args.rank, mode=args.mode)
    components, shares = np.asarray(result.components), np.asarray(result.explained_variance_ratio)
    fields = "explained_variance", "explained_variance_ratio", "components", "mean"
    arrays = {name: np.asarray(getattr(result, name)) for name in fields}
    if args.out:
        scores = result.transform(x, whiten=args.whiten)
        saved = arrays | {"scores": scores, "loadings": result.loadings, "columns": names}
        writing.save_result(args, saved, [f"PC{k + 1}" for k in range(len(shares))], scores)
    if args.plot:
        with writing.panels(args, 2) as (left, right):
            result.scree_plot(left)
            top = np.sort(np.argsort(-np.abs(components[:2]).max(axis=0))[:15])
            for k, row in enumerate(components[:2].real):
                right.barh(np.arange(len(top)) + 0.4 * k - 0.2, row[top], 0.4, label=f"PC{k + 1}")
            right.set_yticks(range(len(top)), [names[k][:30] for k in top])
            right.invert_yaxis()
            right.legend(frameon=False)
    lines = [
        f"{x.shape[0]} rows, {x.shape[1]} columns",
        "component   variance   share  largest weights",
    ]
    for k, (row, variance) in enumerate(zip(components, arrays[fields[0]], strict=True)):
        largest = ", ".join(f"{names[j]} {row[j]:+.2f}" for j in np.argsort(-np.abs(row))[:3])
        lines.append(f"{k + 1:9}  {variance:9.4g}  {shares[k]:6.1%}  {largest}")
    writing.report(args, {"columns": names} | {k: v.tolist() for k, v in arrays.items()}, lines)
