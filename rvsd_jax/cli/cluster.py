"""``rvsd cluster``."""

import argparse

import numpy as np

from rvsd_jax.applications.clustering.cluster import cluster_subspaces
from rvsd_jax.cli import reading, writing


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file], table=True)
    x, names = reading.read_rows(args)
    result = cluster_subspaces(x, args.num_clusters, dims=args.dims)
    labels, offsets = np.asarray(result.labels), np.asarray(result.offsets)
    bases = {f"basis_{j}": basis for j, basis in enumerate(result.bases)}
    doubts = {name: np.asarray(getattr(result, name)) for name in ("uncertainty", "overlap")}
    arrays = {"labels": labels, "offsets": offsets, "columns": names} | bases | doubts
    writing.save_result(args, arrays, ["cluster"], labels[:, None])
    if args.plot:
        with writing.panels(args, 1) as (axes,):
            writing.draw_points(axes, x, labels)
    sizes, affine = np.bincount(labels).tolist(), [bool(offset.any()) for offset in offsets]
    lines = [
        f"{len(x)} points in {x.shape[1]} dimensions",
        "cluster   points  dimension  kind    uncertainty  overlap",
    ]
    for j, (size, dim) in enumerate(zip(sizes, result.dims, strict=True)):
        kind = "affine" if affine[j] else "linear"
        error, overlap = doubts["uncertainty"][j], doubts["overlap"][j]
        lines.append(f"{j:7}  {size:7}  {dim:9}  {kind}  {error:11.2g}  {overlap:7.1%}")
    summary = {"sizes": sizes, "dims": list(result.dims), "affine": affine, "start": result.start}
    summary |= {name: values.tolist() for name, values in doubts.items()}
    writing.report(args, summary | {"labels": labels.tolist()}, lines)
