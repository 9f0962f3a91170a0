"""Reading arrays from .npy, .npz, .mat and Matrix Market files. Nothing is ever unpickled."""

import argparse
import math
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from rvsd_jax.cli import tables
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.text import require_known

Shape = tuple[int, ...]
ARRAY_SUFFIXES = (".npy", ".npz", ".mat")
_WORKING_COPIES = 12  # A decomposition holds about this many float64 copies of its input.
_MAPPED_FROM = 2**26
_MATLAB_TEXT = ("char", "struct", "object", "function", "opaque")


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    """Readers report a damaged file through many kinds of exception; give them one form."""
    try:
        yield
    except NotImplementedError:
        raise ValueError(
            f"{path} is a MATLAB 7.3 file; save it again with save(..., '-v7')"
        ) from None
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ValueError(f"cannot read {path} as a {path.suffix} file: {reason}") from None


def _npy_shape(file: IO[bytes]) -> Shape:
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    return read(file)[0]


class ArrayFile:
    """A file's variables and their shapes, read from its headers before any data."""

    def __init__(self, path: Path) -> None:
        self.path, self.kind = path, path.suffix.lower()
        self.cells: set[str] = set()
        if self.kind not in ARRAY_SUFFIXES:
            raise ValueError(f"{path} must be a .npy, .npz or .mat file")
        with _readable(path):
            self.shapes = dict(self._headers())

    def _headers(self) -> Iterator[tuple[str, Shape]]:
        with self.path.open("rb") as file:
            if self.kind == ".npy":
                yield self.path.stem, _npy_shape(file)
            elif self.kind == ".npz":
                with zipfile.ZipFile(file) as archive:
                    for member in archive.namelist():
                        if member.endswith(".npy"):
                            yield member.removesuffix(".npy"), _npy_shape(archive.open(member))
            else:
                import scipy.io

                for name, shape, kind in scipy.io.whosmat(file):
                    if kind == "cell":
                        self.cells.add(name)
                    if kind not in _MATLAB_TEXT:
                        yield name, shape

    def listing(self) -> str:
        """The variables, for messages."""
        return ", ".join(f"{name} {shape}" for name, shape in self.shapes.items()) or "no arrays"

    def load(self, name: str) -> np.ndarray:
        """One numeric variable in double precision. A cell array of matrices is stacked."""
        if name not in self.shapes:
            raise ValueError(f"{self.path} has no array {name!r}; it holds {self.listing()}")
        what = f"{name} in {self.path}"
        require_memory(_WORKING_COPIES * math.prod(self.shapes[name]), float, what)
        with _readable(self.path), self.path.open("rb") as file:
            if self.kind == ".mat":
                import scipy.io

                value = scipy.io.loadmat(file, variable_names=[name])[name]
            else:
                value = np.load(file, allow_pickle=False)
                value = value[name] if self.kind == ".npz" else value
        if name in self.cells:
            return stack([_numbers(item, what) for item in value.ravel(order="F")], what)
        return _numbers(value, what)


def _numbers(value: Any, what: str) -> np.ndarray:
    if hasattr(value, "toarray"):
        require_memory(_WORKING_COPIES * math.prod(value.shape), float, what)
        value = value.toarray()
    if value.dtype.kind not in "biufc":
        raise ValueError(f"{what} must hold numbers, not {value.dtype}")
    return value.astype(complex if value.dtype.kind == "c" else float)


def stack(matrices: list[np.ndarray], what: str) -> np.ndarray:
    """Matrices of one shape as an array of operators."""
    shapes = sorted({matrix.shape for matrix in matrices})
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise ValueError(f"{what} must be matrices of one shape, not {shapes}")
    return np.stack(matrices)


def _only_candidate(file: ArrayFile, reserved: tuple[str | None, ...]) -> list[str]:
    """The one set of variables that can be the operators."""
    shapes = {name: shape for name, shape in file.shapes.items() if name not in reserved}
    stacks = [name for name, shape in shapes.items() if len(shape) == 3] or sorted(file.cells)
    if len(stacks) == 1:
        return stacks
    if not stacks and len(shapes) > 1 and len(set(shapes.values())) == 1:
        return list(shapes)
    advice = "choose with --variable" if len(shapes) > 1 else "it needs an array with three axes"
    raise ValueError(f"cannot pick the operators from {file.path} ({file.listing()}); {advice}")


def read_operators(
    file: ArrayFile, variable: str | None, axis: int | None, reserved: tuple[str | None, ...] = ()
) -> np.ndarray:
    """The operators, with shape (m, rows, columns); ``reserved`` variables are something else."""
    names = (
        _only_candidate(file, reserved)
        if variable is None
        else [n.strip() for n in variable.split(",")]
    )
    what = f"{', '.join(names)} in {file.path}"
    if len(names) > 1 or names[0] in file.cells:
        if axis not in (None, 0):
            raise ValueError(f"--axis does not apply to {what}, which lists the matrices itself")
        return (
            stack([file.load(name) for name in names], what)
            if len(names) > 1
            else file.load(names[0])
        )
    array = file.load(names[0])
    if array.ndim != 3:
        raise ValueError(f"{what} must have three axes, not shape {array.shape}")
    if axis is None and array.shape[0] == array.shape[1] != array.shape[2]:
        raise ValueError(
            f"{what} has shape {array.shape}: pass --axis 2 if it holds {array.shape[2]} square "
            f"matrices, or --axis 0 for {array.shape[0]} rectangular ones"
        )
    return np.moveaxis(array, axis or 0, 0)


def read_array(path: Path, variable: str | None, axes: range) -> np.ndarray:
    """The named variable, or else the only one with a number of axes in this range."""
    file = ArrayFile(path)
    fitting = [name for name, shape in file.shapes.items() if len(shape) in axes]
    # MATLAB stores scalars and vectors as matrices too.
    fitting = [name for name in fitting if min(file.shapes[name]) > 1] or fitting
    if variable is None and len(fitting) != 1:
        raise ValueError(f"cannot pick the data from {path} ({file.listing()}); use --variable")
    array = file.load(variable or fitting[0])
    if array.ndim not in axes:
        raise ValueError(f"{variable} in {path} has shape {array.shape}; it needs {axes[0]} axes")
    return array


def read_matrix(path: Path, variable: str | None) -> tables.Table:
    """One matrix, from any format. A sparse Matrix Market file stays sparse."""
    suffix = path.suffix.lower()
    if suffix in tables.SUFFIXES:
        return tables.read_table(path)
    if suffix in ARRAY_SUFFIXES:
        return tables.Table(read_array(path, variable, range(2, 3)))
    if suffix != ".mtx":
        known = ", ".join((*ARRAY_SUFFIXES, ".mtx", *tables.SUFFIXES))
        raise ValueError(f"{path} must be a file of one of these types: {known}")
    import scipy.io

    with _readable(path):
        rows, columns, entries, *_ = scipy.io.mminfo(path)
    require_memory(_WORKING_COPIES * (entries + rows + columns), float, str(path))
    with _readable(path):
        matrix = scipy.io.mmread(path, spmatrix=False)
    return tables.Table(matrix.tocsr() if hasattr(matrix, "tocsr") else matrix)


def read_rows(args: argparse.Namespace, large: bool = False) -> tuple[Any, list[str]]:
    """A command's table of observations, and its column names.

    With ``large``, a .npy file is mapped rather than read, and a sparse matrix stays sparse.
    """
    path = args.file
    if large and path.suffix.lower() == ".npy" and path.stat().st_size > _MAPPED_FROM:
        with _readable(path):
            table = tables.Table(np.load(path, mmap_mode="r", allow_pickle=False))
        if table.values.ndim != 2:
            raise ValueError(f"{path} must hold a matrix, not shape {table.values.shape}")
    else:
        table = read_matrix(path, args.variable)
    x = table.values if large else _numbers(table.values, str(path))
    names = table.names or [f"column {k + 1}" for k in range(x.shape[1])]
    if table.skipped:
        print(f"rvsd {args.command}: left out {list(table.skipped)}", file=sys.stderr)
    if args.drop:
        dropped = [name.strip() for name in args.drop.split(",")]
        known = [name.casefold() for name in (*names, *table.skipped)]
        require_known("column", (name.casefold() for name in dropped), known)
        kept = [
            k for k, name in enumerate(names) if name.casefold() not in map(str.casefold, dropped)
        ]
        x, names = x[:, kept], [names[k] for k in kept]
    if type(x) is np.ndarray and not np.isfinite(x).all():
        row, column = np.argwhere(~np.isfinite(x))[0]
        raise ValueError(f"{path} has no finite value for {names[column]!r} in data row {row + 1}")
    return x, names


def _square_matrices(path: Path, args: argparse.Namespace) -> list[Any]:
    if path.suffix.lower() in ARRAY_SUFFIXES:
        file = ArrayFile(path)
        names = [args.variable] if args.variable else list(file.shapes)
        if len(names) > 1 or names[0] in file.cells or len(file.shapes.get(names[0], ())) != 2:
            return list(read_operators(file, args.variable, args.axis))
    matrix = read_matrix(path, args.variable).values
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{path} holds {matrix.shape[0]} x {matrix.shape[1]} numbers, not a square"
        )
    return [matrix]


def read_square_matrices(args: argparse.Namespace) -> list[Any]:
    """The matrices in all of a command's files, each dense or sparse."""
    return [matrix for path in args.files for matrix in _square_matrices(path, args)]
