"""``rvsd blockdiag``."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rvsd_jax.applications.block_diagonal import block_diagonalize
from rvsd_jax.applications.sectors.result import BlockDiagonalization
from rvsd_jax.cli import levels, reading, writing

_MOST_DRAWN = 4e10  # Multiplications; beyond them the picture shows random combinations.
_MOST_PIXELS = 1000  # Beyond this order, single entries no longer show.
_MOST_LISTED = 40


def _for_drawing(matrices: list[Any]) -> np.ndarray:
    unit: list[Any] = [x / (abs(x).max() or 1) for x in matrices]
    most = max(1, int(_MOST_DRAWN / matrices[0].shape[0] ** 3))
    if len(unit) > most:
        weights = np.random.default_rng(0).standard_normal((most, len(unit)))
        unit = [sum(x * w for w, x in zip(row, unit, strict=True)) for row in weights]
    return np.array([x.toarray() if scipy.sparse.issparse(x) else x for x in unit])


def _draw_sizes(axes: Any, result: BlockDiagonalization) -> None:
    sizes = np.array(result.sizes)
    for name, chosen, marker in (
        ("blocks", sizes, "o"),
        ("classes", sizes[[*result.representatives]], "x"),
    ):
        axes.loglog(*np.unique(chosen, return_counts=True), marker, fillstyle="none", label=name)
    axes.set(title="sector sizes", xlabel="size", ylabel="how many")
    axes.set(
        xlim=(0.7, max(1.5 * sizes.max(), 11)), ylim=(0.7, max(3 * np.bincount(sizes).max(), 11))
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter="{x:g}", minor_formatter="")
    axes.legend()


def _draw(args: argparse.Namespace, matrices: list[Any], result: BlockDiagonalization) -> None:
    small = sum(result.sizes) <= _MOST_PIXELS
    title = args.files[0].name + f" and {len(args.files) - 1} more" * (len(args.files) > 1)
    with writing.panels(args, 3 if small else 1, title) as axes:
        _draw_sizes(axes[-1], result)
        if small:
            before, basis = _for_drawing(matrices), np.asarray(result.basis)
            rows = np.linalg.inv(basis) if args.kind == "similarity" else basis.T.conj()
            labels = np.asarray(result.labels)
            writing.draw_blocks(axes[:2], before, rows @ before @ basis, (labels, labels))


def _value(x: complex, scale: float) -> str:
    """To six digits of the operator's largest value."""
    x = np.round(x / scale, 12) * scale + 0
    return "varies" if np.isnan(x) else f"{x if x.imag else x.real:.6g}"


def _class_lines(result: BlockDiagonalization, types: list[str] | None) -> Iterator[str]:
    yield " size  copies  classes" + "  type" * (types is not None)
    sizes = [result.sizes[j] for j in result.representatives]
    rows = zip(sizes, np.bincount(result.classes).tolist(), types or [""] * len(sizes), strict=True)
    for (size, copies, name), times in sorted(Counter(rows).items()):
        yield f"{size:5}  {copies:6}  {times:7}  {name}".rstrip()
    yield f"residual {float(result.residual):.2g}"
    if len(sizes) < len(result.sizes):
        yield "Copies in one class are equivalent: only the sum of their subspaces is unique."
    for j in np.flatnonzero(
        ~np.asarray(True if result.irreducible is None else result.irreducible)
    ):
        yield f"A block of size {result.sizes[j]} is too large to search, so it may split further."


def _value_lines(result: BlockDiagonalization) -> Iterator[str]:
    values = result.block_values
    scales = {k: float(np.abs(x).max()) or 1 for k, x in (result.quantum_numbers or {}).items()}
    yield "block   size" + "".join(f"  {name:>12}" for name in values)
    for j, size in enumerate(result.sizes[:_MOST_LISTED]):
        cells = (f"  {_value(x[j], scales[name]):>12}" for name, x in values.items())
        yield f"{j:5}  {size:5}" + "".join(cells)
    if len(result.sizes) > _MOST_LISTED:
        yield f"... and {len(result.sizes) - _MOST_LISTED} more; --json or --out gives them all."


def run(args: argparse.Namespace) -> None:
    named = dict(args.quantum_number)
    if len(named) < len(args.quantum_number):
        raise ValueError("each --quantum-number needs a name of its own")
    writing.check_outputs(args, [*args.files, *named.values()])
    matrices = reading.read_square_matrices(args)
    result = block_diagonalize(
        matrices,
        args.kind,
        sizes=args.sizes,
        tol=args.tol,
        quantum_numbers={name: reading.read_operator(x) for name, x in named.items()} or None,
        key=jax.random.key(args.seed) if args.seed else None,
        progress=sys.stderr.isatty() if args.progress is None else args.progress,
    )
    summary: dict[str, Any] = {"kind": args.kind, "sizes": list(result.sizes)}
    summary |= {"classes": np.asarray(result.classes).tolist(), "residual": float(result.residual)}
    if result.irreducible is not None:
        summary["irreducible"] = np.asarray(result.irreducible).tolist()
    if args.types:
        summary["types"] = list(result.algebra(matrices).types)
    if args.out:
        arrays = {
            "basis": result.sparse_basis if args.sparse else result.basis,
            "labels": result.labels,
        }
        if numbers := result.quantum_numbers:
            arrays |= {"quantum_numbers": [numbers[x] for x in named], "names": list(named)}
        writing.save_arrays(args.out, summary | arrays, args.force)
    if args.plot:
        _draw(args, matrices, result)
    n, count = sum(result.sizes), len(result.sizes)
    lines = [f"{len(matrices)} matrices of size {n}: {count} block(s), {args.kind}"]
    lines += _class_lines(result, summary.get("types"))
    if named:
        summary["block_values"] = {name: x.tolist() for name, x in result.block_values.items()}
        lines += _value_lines(result)
    writing.report(args, summary | levels.summary(result), lines)
    if not args.json:
        levels.show(levels.summary(result))
