"""Finding in a file what a command needs: operators, a tensor, square matrices or a table."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from rvsd_jax.cli import arrays, delimited
from rvsd_jax.cli.arrays import ArrayFile, Shape, dense
from rvsd_jax.cli.tables import Table, kept_columns, read_parquet

_MAPPED_FROM = 2**26
_MATRIX_MARKET = (".mtx", ".mtx.gz")
_PARQUET = (".parquet", ".pq")


def _note(path: Path, text: str) -> None:
    print(f"rvsd: {path}: {text}", file=sys.stderr)


def _listed(names: str | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if names else []


def _candidates(
    file: ArrayFile, variable: str | None, axes: range, reserved: tuple[str | None, ...] = ()
) -> dict[str, Shape]:
    """The variables that can be the data; if ``variable`` names a struct, those in it."""
    inside = f"{variable}." if variable else ""
    found = {
        name: shape
        for name, shape in file.shapes.items()
        if name.startswith(inside) and name not in reserved and len(shape) in axes
    }
    for is_likelier in (
        # MATLAB stores scalars and vectors as matrices too.
        lambda name: len(file.shapes[name]) > 2 or min(file.shapes[name]) > 1,
        lambda name: name == "Problem.A",  # The matrix of a SuiteSparse file.
        lambda name: file.kind != ".mat" or "." not in name.removeprefix(inside),
    ):
        found = {name: found[name] for name in found if is_likelier(name)} or found
    return found


def _is_chosen(file: ArrayFile, variable: str | None) -> bool:
    return variable is not None and not any(x.startswith(f"{variable}.") for x in file.shapes)


def _operator_names(
    file: ArrayFile, variable: str | None, reserved: tuple[str | None, ...]
) -> list[str]:
    """The variables chosen, or else the one stack, or else matrices of one shape."""
    if _is_chosen(file, variable):
        return _listed(variable)
    found = _candidates(file, variable, range(2, 4), reserved)
    stacks = [name for name, shape in found.items() if len(shape) == 3]
    stacks = [name for name in stacks if name not in file.cells] or stacks
    if len(stacks) == 1 or (not stacks and len(set(found.values())) == 1):
        return stacks or list(found)
    advice = "choose with --variable" if found else "it needs an array with three axes"
    raise ValueError(f"cannot pick the operators from {file.path} ({file.listing()}); {advice}")


def _stack_axis(file: ArrayFile, name: str, square: bool) -> int:
    """The axis that lists the matrices: MATLAB's B(:,:,k), NumPy's B[k], or the one that can."""
    shape = first, middle, last = file.shapes[name]
    if file.kind == ".mat" and first != middle == last:
        _note(file.path, f"read {name} as {first} square matrices; --axis 2 reads {name}(:,:,k)")
        return 0
    if file.kind == ".mat" or (square and first == middle != last):
        return 2
    if first == middle != last:
        raise ValueError(
            f"{name} in {file.path} has shape {shape}: pass --axis 2 if it holds {last} square "
            f"matrices, or --axis 0 for {first} rectangular ones"
        )
    return 0


def _matrices(file: ArrayFile, names: list[str], axis: int | None, square: bool) -> Any:
    """A stack with the matrices along its first axis, or a list of matrices that may be sparse."""
    what, found = f"{', '.join(names)} in {file.path}", [file.read(name) for name in names]
    if len(names) == 1 and names[0] not in file.cells and found[0].ndim == 3:
        axis = _stack_axis(file, names[0], square) if axis is None else axis % 3
        stack = found[0].transpose((axis, *(k for k in range(3) if k != axis)))
        if not scipy.sparse.issparse(stack):
            return stack
        flat = stack.reshape((stack.shape[0], -1)).tocsr()
        return [flat[k : k + 1].reshape(stack.shape[1:]) for k in range(stack.shape[0])]
    matrices = found[0] if len(names) == 1 and names[0] in file.cells else found
    if axis not in (None, 0) and len(matrices) > 1:
        raise ValueError(f"--axis does not apply to {what}, which lists the matrices itself")
    shapes = sorted({np.shape(matrix) for matrix in matrices})
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise ValueError(f"{what} must be matrices of one shape, not {shapes}")
    return matrices


def read_operators(
    file: ArrayFile, variable: str | None, axis: int | None, reserved: tuple[str | None, ...] = ()
) -> np.ndarray:
    """The operators, with shape (m, rows, columns); ``reserved`` variables are something else."""
    names = _operator_names(file, variable, reserved)
    what = f"{', '.join(names)} in {file.path}"
    if len(names) == 1 and len(shape := file.shapes.get(names[0], (0, 0, 0))) != 3:
        raise ValueError(f"{what} must have three axes, not shape {shape}")
    return dense(_matrices(file, names, axis, square=False), what)


def _read_variable(path: Path, variable: str | None, axes: range) -> Any:
    """The named variable, or else the only one with a number of axes in this range."""
    file = ArrayFile(path)
    names = [variable] if _is_chosen(file, variable) else list(_candidates(file, variable, axes))
    names = [name for name in names if name not in file.cells] or names
    if len(names) != 1:
        advice = "use --variable" if names else f"it needs an array with {axes[0]} axes"
        raise ValueError(f"cannot pick the data from {path} ({file.listing()}); {advice}")
    array = file.read(name := str(names[0]))
    if len(shape := file.shapes[name]) not in axes:
        raise ValueError(f"{name} in {path} has shape {shape}; it needs {axes[0]} axes")
    return array


def read_array(path: Path, variable: str | None, axes: range) -> np.ndarray:
    """A dense array with a number of axes in this range."""
    return dense(_read_variable(path, variable, axes), str(path))


def _read_table(
    path: Path, args: argparse.Namespace, drop: Sequence[str], large: bool, square: bool = False
) -> Table:
    """One matrix of finite numbers, from any format."""
    name = path.name.lower()
    if name.endswith(delimited.SUFFIXES):
        table = delimited.read_delimited(path, drop, args.header, square)
    elif name.endswith(_PARQUET):
        table = read_parquet(path, drop)
    else:
        if large and name.endswith(".npy") and path.stat().st_size > _MAPPED_FROM:
            x = arrays.map_matrix(path)
        elif name.endswith(arrays.SUFFIXES):
            x = _read_variable(path, args.variable, range(2, 3))
        elif name.endswith(_MATRIX_MARKET):
            x = arrays.read_matrix_market(path)
        else:
            known = ", ".join((*arrays.SUFFIXES, *_MATRIX_MARKET, *_PARQUET, *delimited.SUFFIXES))
            raise ValueError(f"{path} must be a file of one of these types: {known}")
        names, kept = kept_columns(None, x.shape[1], drop)
        table = Table(x[:, kept] if drop else x, [names[j] for j in kept])
    if type(table.values) is np.ndarray and not np.isfinite(table.values).all():
        row, column = np.argwhere(~np.isfinite(table.values))[0]
        raise ValueError(
            f"{path} has no finite value for {table.names[column]!r} in data row {row + 1}"
        )
    for text in table.notes:
        _note(path, text)
    return table


def read_rows(args: argparse.Namespace, large: bool = False) -> tuple[Any, list[str]]:
    """A command's table of observations, and its column names.

    With ``large``, a .npy file is mapped rather than read, and a sparse matrix stays sparse.
    """
    table = _read_table(args.file, args, _listed(args.drop), large)
    return table.values if large else dense(table.values, str(args.file)), table.names


def read_operator(path: Path) -> Any:
    """The one square matrix in a file, dense or sparse."""
    defaults = argparse.Namespace(variable=None, header=None)
    return _read_table(path, defaults, (), large=False, square=True).values


def read_square_matrices(args: argparse.Namespace) -> list[Any]:
    """The matrices in all of a command's files, each dense or sparse."""
    matrices: list[Any] = []
    for path in args.files:
        if path.suffix.lower() in arrays.SUFFIXES:
            file = ArrayFile(path)
            found = _matrices(file, _operator_names(file, args.variable, ()), args.axis, True)
        else:
            found = [_read_table(path, args, (), large=False, square=True).values]
        if len(found) == 0 or found[0].shape[0] != found[0].shape[1]:
            shape = " x ".join(map(str, found[0].shape)) if len(found) else "no"
            raise ValueError(f"{path} holds {shape} numbers, not a square")
        matrices.extend(found)
    return matrices
