"""``rvsd decompose``."""

import argparse
from typing import Any

import jax
import numpy as np

from rvsd_jax.backend import cpu
from rvsd_jax.backend.threads import serial_blas
from rvsd_jax.cli import certificate, levels, writing
from rvsd_jax.cli.cache import remembered
from rvsd_jax.cli.reading import ArrayFile, read_operators
from rvsd_jax.core.options import check_tol
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.plan import check_arrays
from rvsd_jax.core.result import Decomposition, DecompositionError, checked
from rvsd_jax.core.status import Status
from rvsd_jax.core.uncertainty import error_estimate
from rvsd_jax.core.unknown_count import discover, search_failure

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
    solved = []

    def solve(count: int | None, *arrays: Any) -> Decomposition:
        seed = np.uint32(args.seed)
        with serial_blas(cpu.DENSE_UP_TO < arrays[0].shape[-1] < cpu.THREADED_BLAS_FROM):
            found = remembered(_solve, options | {"num_blocks": count}, *arrays, seed)
            fields, errors = jax.block_until_ready(found)
        solved.append((Decomposition(num_blocks=len(errors), dims=args.dims, **fields), errors))
        return solved[-1][0]

    if args.num_blocks is not None or args.dims is not None:
        options["tol"] = args.tol
        return solve(args.num_blocks, *given), solved[0][1].tolist()
    operators, domain, codomain = given
    check_arrays(operators, domain, codomain, args.method, args.solver)
    key = jax.random.key(args.seed) if args.seed else None
    result = discover(operators, domain, codomain, check_tol(args.tol), key, solve)
    if solved and result.u_basis is solved[-1][0].u_basis:
        return result, solved[-1][1].tolist()
    if result.ok and 1 < len(set(result.classes.tolist())) == result.num_blocks:
        return result, error_estimate(operators, result).tolist()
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
        "method": method if result.copies is None else "search",
        "num_blocks": result.num_blocks,
        "u_sizes": np.bincount(np.asarray(result.u_labels), minlength=count).tolist(),
        "v_sizes": np.bincount(np.asarray(result.v_labels), minlength=count).tolist(),
        "classes": classes,
        "error_estimate": errors,
        **{name: float(getattr(result, name)) for name in _MARGINS},
        **levels.summary(result),
    }


def _print_table(summary: dict[str, Any]) -> None:
    m, rows, columns = summary["shape"]
    source = "the search" if summary["method"] == "search" else f"the {summary['method']} method"
    found = f"{summary['num_blocks']} block(s) by {source}"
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
    levels.show(summary)
    if "certificate" in summary:
        certificate.show(summary["certificate"], summary["residual"])


def run(args: argparse.Namespace) -> None:
    writing.check_outputs(args, [args.file])
    certificate.check_flags(args)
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
    if cause := search_failure(result):
        raise DecompositionError(result, cause)
    checked(result)

    saved = {name: getattr(result, name) for name in _SAVED} | {"error_estimate": errors}
    if args.noise is not None:
        summary["certificate"] = certificate.summary(args, operators, result)
        saved["certified_bound"] = summary["certificate"]["bound"]
    if args.out:
        writing.save_arrays(args.out, saved, args.force)
    if args.plot:
        after = np.linalg.pinv(result.v_basis) @ operators @ np.asarray(result.u_basis)
        labels = np.asarray(result.u_labels), np.asarray(result.v_labels)
        with writing.panels(args, 2) as axes:
            writing.draw_blocks(axes, operators, after, labels)
    (writing.print_json if args.json else _print_table)(summary)
