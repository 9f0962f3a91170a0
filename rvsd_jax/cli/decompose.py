"""``rvsd decompose``."""

import argparse
from typing import Any

import jax
import numpy as np

from rvsd_jax.cli import writing
from rvsd_jax.cli.cache import remembered
from rvsd_jax.cli.reading import ArrayFile, read_operators
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.problem import check_arrays
from rvsd_jax.core.result import Decomposition, checked
from rvsd_jax.core.status import Status
from rvsd_jax.core.uncertainty import error_estimate
from rvsd_jax.core.unknown_count import discover

_MARGINS = ("residual", "floor", "gap", "uncertainty")
_SAVED = ("u_basis", "u_labels", "v_basis", "v_labels", "blocks", "classes", *_MARGINS)


def _solve(
    operators: Any, domain: Any, codomain: Any, seed: Any, **options: Any
) -> tuple[Any, Any]:
    """The result's arrays, and its estimated errors."""
    key = jax.random.key(seed)
    result = decompose(operators, domain=domain, codomain=codomain, key=key, check=False, **options)
    arrays = {name: x for name, x in vars(result).items() if isinstance(x, jax.Array)}
    return arrays, error_estimate(operators, result)


def _decompose(args: argparse.Namespace, *given: Any) -> tuple[Decomposition, list[float]]:
    """The result, and the estimated error of each block; NaN for blocks that are not unique."""
    options = {"dims": args.dims, "method": args.method, "solver": args.solver}
    estimates = []

    def solve(count: int | None) -> Decomposition:
        seed = np.uint32(args.seed)
        arrays, errors = remembered(_solve, options | {"num_blocks": count}, *given, seed)
        estimates.append(errors.tolist())
        return Decomposition(num_blocks=len(errors), dims=args.dims, **arrays)

    if args.num_blocks is not None or args.dims is not None:
        return solve(args.num_blocks), estimates[0]
    arrays = check_arrays(given[0], given[1], given[2], args.method, args.solver)
    result = discover(*arrays, jax.random.key(args.seed) if args.seed else None, solve)
    if result.copies is None:  # It came from ``solve``.
        return result, estimates[0]
    if result.ok and len(set(result.classes.tolist())) == result.num_blocks:
        return result, error_estimate(given[0], result).tolist()
    return result, [np.nan] * result.num_blocks


def _summary(
    operators: np.ndarray, result: Decomposition, errors: list[float], method: str
) -> dict[str, Any]:
    count = result.num_blocks
    classes = list(range(count)) if result.copies is None else result.classes.tolist()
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

    result, errors = _decompose(args, operators, domain, codomain)
    summary = _summary(operators, result, errors, args.method)
    if args.json and not summary["ok"]:
        writing.print_json(summary)
    checked(result)

    if args.out:
        writing.save_arrays(
            args.out,
            {name: getattr(result, name) for name in _SAVED} | {"error_estimate": errors},
            args.force,
        )
    if args.plot:
        after = np.linalg.pinv(result.v_basis) @ operators @ np.asarray(result.u_basis)
        labels = np.asarray(result.u_labels), np.asarray(result.v_labels)
        writing.draw_blocks(args.plot, args.file.name, operators, after, labels, args.force)
    (writing.print_json if args.json else _print_table)(summary)
