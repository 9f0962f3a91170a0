"""``rvsd blockdiag``."""

import argparse
from collections import Counter
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rvsd_jax.applications.block_diagonal import block_diagonalize
from rvsd_jax.cli import levels, reading, writing

_MOST_DRAWN = 4e10  # Multiplications; beyond them the picture shows random combinations.


def _for_drawing(matrices: list[Any]) -> np.ndarray:
    unit = [x / (abs(x).max() or 1) for x in matrices]
    most = max(1, int(_MOST_DRAWN / matrices[0].shape[0] ** 3))
    if len(unit) > most:
        weights = np.random.default_rng(0).standard_normal((most, len(unit)))
        unit = [sum(x * w for w, x in zip(row, unit, strict=True)) for row in weights]
    return np.array([x.toarray() if scipy.sparse.issparse(x) else x for x in unit])


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, args.files)
    matrices = reading.read_square_matrices(args)
    key = jax.random.key(args.seed) if args.seed else None
    result = block_diagonalize(matrices, args.kind, sizes=args.sizes, tol=args.tol, key=key)
    basis, labels, classes = map(np.asarray, (result.basis, result.labels, result.classes))
    summary = {"kind": args.kind, "sizes": list(result.sizes), "classes": classes.tolist()}
    summary["residual"] = float(result.residual)
    if args.out:
        writing.save_arrays(args.out, summary | {"basis": basis, "labels": labels}, args.force)
    if args.plot:
        before = _for_drawing(matrices)
        rows = np.linalg.inv(basis) if args.kind == "similarity" else basis.T.conj()
        title = ", ".join(path.name for path in args.files)[:80]
        writing.draw_blocks(
            args.plot, title, before, rows @ before @ basis, (labels,) * 2, args.force
        )
    if args.json:
        writing.print_json(summary | levels.summary(result))
        return
    print(f"{len(matrices)} matrices of size {len(basis)}: {len(classes)} block(s), {args.kind}")
    print(" size  copies  classes")
    copies = Counter(zip(result.sizes, classes.tolist(), strict=True))
    for (size, count), times in sorted(Counter((x[0], n) for x, n in copies.items()).items()):
        print(f"{size:5}  {count:6}  {times:7}")
    print(f"residual {summary['residual']:.2g}")
    if len(copies) < len(classes):
        print("Copies in one class are equivalent: only the sum of their subspaces is unique.")
    levels.show(levels.summary(result))
