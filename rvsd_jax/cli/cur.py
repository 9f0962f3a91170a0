"""``rvsd cur``."""

import argparse

import jax
import numpy as np
import scipy.sparse

from rvsd_jax.cli import reading, writing
from rvsd_jax.lowrank.cur import cur


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file], table=True)
    a, names = reading.read_rows(args, large=True)
    result = cur(a, args.rank, method=args.method, key=jax.random.key(args.seed))
    c, r = (
        x.toarray() if scipy.sparse.issparse(x) else np.asarray(x) for x in (result.c, result.r)
    )
    rows, columns, right = result.rows.tolist(), result.columns.tolist(), np.asarray(result.u) @ r
    # Each column's squared error and squared norm, without holding the whole approximation.
    sums, step, scale = np.zeros((2, a.shape[1])), max(1, 2**22 // a.shape[1]), abs(a).max() or 1
    for part in (slice(start, start + step) for start in range(0, a.shape[0], step)):
        block = a[part].toarray() if scipy.sparse.issparse(a) else a[part]
        sums += [np.sum(np.abs(x / scale) ** 2, axis=0) for x in (block - c[part] @ right, block)]
    error, chosen = (
        float(np.sqrt(sums[0].sum() / (sums[1].sum() or 1))),
        [names[k] for k in columns],
    )
    summary = {"rows": rows, "columns": columns, "column_names": chosen, "error": error}
    writing.save_result(args, summary | {"c": c, "u": result.u, "r": r}, chosen, c)
    if args.plot:
        with writing.panels(args, 1) as (axes,):
            norms = np.sqrt(sums[::-1]) * scale
            axes.plot(norms.T, label=["norm", "error"])
            axes.plot(columns, norms[0, columns], "o", color="C3", label="chosen")
            for k in columns[:12]:
                axes.annotate(names[k][:30], (k, norms[0, k]), (3, 3), textcoords="offset points")
            axes.set_xlabel("column, from 0")
            axes.legend(frameon=False)
    lines = f"columns: {', '.join(chosen)}", f"rows, from 0: {rows}", f"relative error {error:.3g}"
    writing.report(args, summary, lines)
