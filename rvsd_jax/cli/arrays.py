"""Reading .npy, .npz, .mat and Matrix Market files. Nothing is ever unpickled."""

import gzip
import math
import tempfile
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse

from rvsd_jax.linalg.limits import require_memory

Shape = tuple[int, ...]
SUFFIXES = (".npy", ".npz", ".mat")
_WORKING_COPIES = 12  # A decomposition holds about this many float64 copies of its input.
_CONVERTED_AT_ONCE = 2**22
_MATLAB_TEXT = ("char", "object", "function", "opaque")
# Their headers do not show what they hold: a logical array may be sparse.
_MATLAB_NESTED = ("struct", "cell", "sparse", "logical")


@contextmanager
def readable(path: Path) -> Generator[None]:
    """Readers report a damaged file through many kinds of exception; give them one form."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NotImplementedError) and path.suffix.lower() == ".mat":
            raise ValueError(
                f"{path} is a MATLAB 7.3 file; save it again with save(..., '-v7')"
            ) from None
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ValueError(f"cannot read {path} as a {path.suffix} file: {reason}") from None


def require_room(entries: int, what: str) -> None:
    """Refuse input with too many entries to compute with."""
    require_memory(_WORKING_COPIES * entries, float, what)


def dense(value: Any, what: str) -> np.ndarray:
    """An array, from one that may be sparse or from a list of matrices."""
    if isinstance(value, list):
        require_room(len(value) * math.prod(value[0].shape), what)
        return np.stack([dense(item, what) for item in value])
    require_room(math.prod(value.shape), what)
    return value.toarray() if scipy.sparse.issparse(value) else value


def _double(value: Any, what: str) -> np.dtype:
    if value.dtype.kind not in "biufc":
        raise ValueError(f"{what} must hold numbers, not {value.dtype}")
    return np.dtype(complex if value.dtype.kind == "c" else float)


def _numbers(value: Any, what: str) -> Any:
    """In double precision. A sparse matrix stays sparse."""
    dtype = _double(value, what)
    if not scipy.sparse.issparse(value):
        require_room(value.size, what)
        return value.astype(dtype, copy=False)
    require_room(value.nnz + sum(value.shape), what)
    if hasattr(value, "check_format"):
        try:
            value.check_format()  # SciPy's kernels trust the indices.
        except ValueError as error:
            raise ValueError(f"{what} is a damaged sparse matrix: {error}") from None
    value = value.astype(dtype)
    return scipy.sparse.csr_array(value) if value.ndim == 2 else value


def _npy_shape(file: IO[bytes]) -> Shape:
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    return read(file)[0]


def _matlab_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numeric arrays inside a variable, by their names in MATLAB.

    A cell array of matrices of one shape is a list, and so is a field of a struct array.
    """
    if value.dtype.names:
        for field in value.dtype.names:
            inside = value[field].item() if value.size == 1 else value[field]
            yield from _matlab_leaves(f"{name}.{field}", inside)
    elif value.dtype.kind in "biufc":
        yield name, value
    elif value.dtype == object:
        items = [x for x in value.ravel(order="F") if hasattr(x, "dtype")]
        kinds = {(x.shape, x.dtype.kind in "biufc") for x in items}
        if items and kinds == {(items[0].shape[:2], True)}:
            yield name, items
        else:
            for number, item in enumerate(items, 1):
                yield from _matlab_leaves(f"{name}{{{number}}}", item)


class ArrayFile:
    """A file's variables and their shapes. Plain arrays are read only when asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.kind = path, path.suffix.lower()
        if self.kind not in SUFFIXES:
            raise ValueError(f"{path} must be a .npy, .npz or .mat file")
        self.shapes: dict[str, Shape] = {}
        self._loaded: dict[str, Any] = {}
        self._sparse = False
        with readable(path), path.open("rb") as file:
            if self.kind == ".npy":
                self.shapes[path.stem] = _npy_shape(file)
            else:
                (self._list_npz if self.kind == ".npz" else self._list_mat)(file)
        self.cells = {name for name, x in self._loaded.items() if isinstance(x, list)}

    def _list_npz(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                if member.endswith(".npy"):
                    self.shapes[member.removesuffix(".npy")] = _npy_shape(archive.open(member))
            # The members that scipy.sparse.save_npz writes for every format.
            self._sparse = self.shapes.get("format") == () and {"shape", "data"} < {*self.shapes}
            if self._sparse:
                require_room(math.prod(self.shapes["data"]), "it")
                shape = np.lib.format.read_array(archive.open("shape.npy"))
                self.shapes = {self.path.stem: tuple(shape.tolist())}

    def _list_mat(self, file: IO[bytes]) -> None:
        import scipy.io

        for name, shape, kind in scipy.io.whosmat(file):
            if kind in _MATLAB_NESTED:
                for leaf, x in _matlab_leaves(name, self._read_mat(file, name)):
                    self._loaded[leaf] = x
                    self.shapes[leaf] = (len(x), *x[0].shape) if isinstance(x, list) else x.shape
            elif kind not in _MATLAB_TEXT and not name.startswith("__"):
                self.shapes[name] = shape

    @staticmethod
    def _read_mat(file: IO[bytes], name: str) -> Any:
        import scipy.io

        return scipy.io.loadmat(file, variable_names=[name], spmatrix=False)[name]

    def listing(self) -> str:
        """The variables, for messages."""
        return ", ".join(f"{name} {shape}" for name, shape in self.shapes.items()) or "no arrays"

    def read(self, name: str) -> Any:
        """One variable in double precision: an array, a sparse array, or a list of matrices."""
        if name not in self.shapes:
            raise ValueError(f"{self.path} has no array {name!r}; it holds {self.listing()}")
        what, value = f"{name} in {self.path}", self._loaded.get(name)
        if name in self.cells:
            return [_numbers(item, what) for item in self._loaded[name]]
        if value is None:
            require_room((sum if self._sparse else math.prod)(self.shapes[name]), what)
            with readable(self.path), self.path.open("rb") as file:
                if self._sparse:
                    value = scipy.sparse.load_npz(file)
                elif self.kind == ".mat":
                    value = self._read_mat(file, name)
                else:
                    value = np.load(file, allow_pickle=False)
                    value = value[name] if self.kind == ".npz" else value
        return _numbers(value, what)

    def load(self, name: str) -> np.ndarray:
        """One variable as a dense array."""
        return dense(self.read(name), f"{name} in {self.path}")


def read_matrix_market(path: Path) -> Any:
    """A .mtx or .mtx.gz file, which stays sparse if it lists coordinates."""
    import scipy.io

    def source() -> Any:
        # SciPy knows .gz only in lower case, and can abort the process if given a plain open file.
        return gzip.open(path) if path.suffix.lower() == ".gz" else path

    with readable(path):
        rows, columns, entries, *_ = scipy.io.mminfo(source())
        require_room(entries + rows + columns, "it")
        matrix = scipy.io.mmread(source(), spmatrix=False)
    return _numbers(matrix, str(path))


def map_matrix(path: Path) -> np.ndarray:
    """A .npy file as a memory map in double precision, through a temporary file if it is not."""
    with readable(path):
        matrix = np.load(path, mmap_mode="r", allow_pickle=False)
    if matrix.ndim != 2:
        raise ValueError(f"{path} must hold a matrix, not shape {matrix.shape}")
    dtype = _double(matrix, str(path))
    if matrix.dtype == dtype:
        return matrix
    step = max(1, _CONVERTED_AT_ONCE // matrix.shape[1])
    try:
        with tempfile.TemporaryFile() as file:
            for start in range(0, len(matrix), step):
                file.write(np.ascontiguousarray(matrix[start : start + step], dtype).data)
            file.flush()
            return np.memmap(file, dtype, "r", shape=matrix.shape)
    except OSError as error:
        raise ValueError(
            f"cannot keep a {dtype} copy of {path} in {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more room"
        ) from None
