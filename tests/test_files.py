import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

from rvsd_jax.cli import reading
from rvsd_jax.cli.arguments import parser
from tests.truth import normal

STACK = normal(np.random.default_rng(0), 4, 4, 4)
MATRIX = np.triu(STACK[0])


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*arguments, large=True):
    return reading.read_rows(parser().parse_args(["pca", *arguments]), large)


def squares(*arguments):
    return reading.read_square_matrices(parser().parse_args(["blockdiag", *arguments]))


def operators(name, variable=None, axis=None):
    return reading.read_operators(reading.ArrayFile(Path(name)), variable, axis)


def cell(items):
    array = np.empty(len(items), object)
    for k, item in enumerate(items):
        array[k] = item
    return array


@pytest.mark.parametrize("stack", [STACK, STACK[:3], STACK[:2, :3]])
def test_a_matlab_stack_lists_its_matrices_last(stack):
    scipy.io.savemat("b.mat", {"B": np.moveaxis(stack, 0, 2), "n": 4})
    np.testing.assert_array_equal(operators("b.mat"), stack)
    np.testing.assert_array_equal(operators("b.mat", axis=0), np.moveaxis(stack, 0, 2))


def test_square_matrices_are_found_along_either_end(capsys):
    scipy.io.savemat("first.mat", {"B": STACK[:3]})
    np.testing.assert_array_equal(operators("first.mat"), STACK[:3])
    assert "--axis 2" in capsys.readouterr().err
    np.save("last.npy", np.moveaxis(STACK[:3], 0, 2))
    np.testing.assert_array_equal(squares("last.npy"), STACK[:3])


@pytest.mark.parametrize(
    ("content", "variable"),
    [
        ({"s": {"B": np.moveaxis(STACK, 0, 2), "name": "x", "empty": {}}}, None),
        ({"s": {"t": {"B": cell(STACK)}, "names": cell(["x", "y"])}}, None),
        ({"s": {"B": cell(STACK)}, "t": {"B": cell(-STACK)}}, "s"),
        ({"s": {"B": cell(STACK), "C": cell(-STACK)}}, "s.B"),
        ({"s": dict(zip("ABCD", STACK, strict=True)), "n": 4}, None),
        ({"s": np.array([(b, 1) for b in STACK], [("B", object), ("weight", object)])}, "s.B"),
        ({"B": cell([scipy.sparse.csc_array(b) for b in STACK]), "names": cell(["x"])}, None),
    ],
)
def test_matlab_structs_and_cells(content, variable):
    scipy.io.savemat("b.mat", content)
    np.testing.assert_array_equal(operators("b.mat", variable), STACK)


def sparse_files():
    matrix = scipy.sparse.csc_array(MATRIX)
    for kind in ("csr", "csc", "coo", "bsr", "dia"):
        scipy.sparse.save_npz(f"{kind}.npz", matrix.asformat(kind))
    scipy.io.savemat("plain.mat", {"A": matrix, "b": np.ones(4)})
    scipy.io.savemat("suite.mat", {"Problem": {"A": matrix, "Zeros": 0 * matrix, "id": 1}})
    scipy.io.mmwrite("a.mtx", matrix)
    Path("a.MTX.GZ").write_bytes(gzip.compress(Path("a.mtx").read_bytes()))
    return sorted(path.name for path in Path().iterdir())


def test_sparse_files_stay_sparse():
    for name in sparse_files():
        for found in (rows(name)[0], *squares(name)):
            np.testing.assert_array_equal(found.toarray(), MATRIX)
        np.testing.assert_array_equal(rows(name, large=False)[0], MATRIX)
    huge = scipy.sparse.eye_array(10**6, dtype=bool, format="csc")
    scipy.io.savemat("huge.mat", {"A": huge})
    assert rows("huge.mat")[0].nnz == 10**6
    with pytest.raises(ValueError, match="GiB"):
        rows("huge.mat", large=False)


def test_a_sparse_stack():
    scipy.sparse.save_npz("b.npz", scipy.sparse.coo_array(STACK[:3]))
    np.testing.assert_array_equal([b.toarray() for b in squares("b.npz")], STACK[:3])
    np.testing.assert_array_equal(operators("b.npz", axis=1), STACK[:3].swapaxes(0, 1))
    np.testing.assert_array_equal(reading.read_array(Path("b.npz"), None, range(3, 9)), STACK[:3])


def test_damaged_files_are_named():
    names = sparse_files()
    pq.write_table(pa.table({"a": [1.0]}), "a.parquet")
    for path in map(Path, [*names, "a.parquet"]):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    parts = {"data": [1.0], "indices": [10**9], "indptr": [0, 1, 1]}
    np.savez("outside.npz", format="csr", shape=(2, 2), **parts)
    for name in [*names, "a.parquet", "outside.npz"]:
        with pytest.raises(ValueError, match=name):
            rows(name)


def test_parquet_leaves_out_text_and_a_saved_index():
    columns = {"a": pa.array([1.5, 3], pa.float32()), "b": [2, 4], "c": ["x", "y"], "t": [7, 9]}
    index = {"pandas": json.dumps({"index_columns": ["t"]})}
    pq.write_table(pa.table(columns | {"gaps": [1, None]}, metadata=index), "x.parquet")
    x, names = rows("x.parquet", "--drop", "gaps")
    assert (x.tolist(), names) == ([[1.5, 2], [3, 4]], ["a", "b"])
    with pytest.raises(ValueError, match="'gaps' in data row 2"):
        rows("x.parquet")


@pytest.mark.parametrize("dtype", ["float32", ">f8", "int8"])
def test_a_mapped_file_is_computed_in_double_precision(monkeypatch, dtype):
    monkeypatch.setattr(reading, "_MAPPED_FROM", 0)
    np.save("x.npy", np.asfortranarray(10 * MATRIX, dtype))
    x, _ = rows("x.npy")
    assert isinstance(x, np.memmap) and x.dtype == np.float64
    np.testing.assert_array_equal(x, np.load("x.npy"))


def test_the_faces_in_a_struct(data):
    path = data / "faces" / "yaleb10.mat"
    np.testing.assert_array_equal(rows(str(path))[0], scipy.io.loadmat(path)["obj"]["X"].item())
