"""``rvsd decompose``."""

import argparse
from typing import Any

import jax
import numpy as np

from rvsd_jax.cli import writing
from rvsd_jax.cli.reading import ArrayFile, read_operators
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition, checked
from rvsd_jax.core.status import Status
from rvsd_jax.core.uncertainty import error_estimate

_MARGINS = ("residual", "floor", "gap", "uncertainty")
_SAVED = ("u_basis", "u_labels", "v_basis", "v_labels", "blocks", "classes", *_MARGINS)


def _summary(operators: np.ndarray, result: Decomposition, method: str) -> dict[str, Any]:
    count, errors = result.num_blocks, [float("nan")] * result.num_blocks
    classes = list(range(count)) if result.copies is None else result.classes.tolist()
    # Only blocks that are unique have an error to estimate.
    if not int(result.status) and len(set(classes)) == count:
        errors = error_estimate(operators, result).tolist()
    return {
        "ok": int(result.status) == Status.OK,
        "status": Status(int(result.status)).name.lower(),
        "shape": list(operators.shape),
        "method": method,
        "num_blocks": result.num_blocks,
        "u_sizes": np.bincount(np.asarray(result.u_labels), minlength=count).tolist(),
        "v_sizes": np.bincount(np.asarray(result.v_labels), minlength=count).tolist(),
        "classes": classes,
        "error_estimate": errors,
        **{name: float(getattr(result, name)) for name in _MARGINS},
    }


def _print_table(summary: dict[str, Any]) -> None:
    m, rows, columns = summary["shape"]
    found = f"{summary['num_blocks']} block(s) by the {summary['method']} method"
    print(f"{m} operators of size {rows} x {columns}: {found}")
    print("block  dim U  dim V  class  estimated error")
    rows = zip(
        *(summary[x] for x in ("u_sizes", "v_sizes", "classes", "error_estimate")), strict=True
    )
    for number, (dim_u, dim_v, group, error) in enumerate(rows):
        print(f"{number:5}  {dim_u:5}  {dim_v:5}  {group:5}  {error:15.1e}".replace("nan", "  -"))
    if len(set(summary["classes"])) < summary["num_blocks"]:
        print("Blocks of one class are equivalent: only the sum of their subspaces is unique.")
    print(", ".join(f"{name} {summary[name]:.2g}" for name in _MARGINS))


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file])
    file = ArrayFile(args.file)
    spaces = (args.domain, args.codomain)
    operators = read_operators(file, args.variable, args.axis, reserved=spaces)
    domain, codomain = (None if name is None else file.load(name) for name in spaces)
    if args.add_identity:
        if operators.shape[1] != operators.shape[2]:
            raise ValueError(f"--add-identity needs square operators, not shape {operators.shape}")
        # The operators' own size keeps the answer independent of their units.
        size = np.abs(operators).max(initial=0) * np.eye(operators.shape[1])
        operators = np.concatenate([operators, size[None]])

    result = decompose(
        operators,
        args.num_blocks,
        dims=args.dims,
        domain=domain,
        codomain=codomain,
        method=args.method,
        solver=args.solver,
        key=jax.random.key(args.seed),
        check=False,
    )
    summary = _summary(operators, result, args.method)
    if args.json and not summary["ok"]:
        writing.print_json(summary)
    checked(result)

    if args.out:
        writing.save_arrays(args.out, {name: getattr(result, name) for name in _SAVED}, args.force)
    if args.plot:
        after = np.linalg.pinv(result.v_basis) @ operators @ np.asarray(result.u_basis)
        labels = np.asarray(result.u_labels), np.asarray(result.v_labels)
        writing.draw_blocks(args.plot, args.file.name, operators, after, labels, args.force)
    (writing.print_json if args.json else _print_table)(summary)
