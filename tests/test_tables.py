import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.decomposition import PCA

from rvsd_jax.cli.tables import read_table
from tests.truth import misclassified, normal, subspaces


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n3,4\n",
        "\ufeffa;b\r\n1,5;2\r\n;\r\n3;4\r\n",
        "Results 2026\n\n# comment\na\tb\n1.5\t2\n3\t4",
        'Results,,\n"a", "b",\n"1.5", 2,\n3, 4,\n,,\n',
        ",a,b\n0,1.5,2\n1,3,4\n",
        "name|a|b\nx y|1.5|2\nz|3|4\n",
        "a,b\nkg,m\n1.5,2\n3,4\n",
        "a   b\n 1.5  2\n 3  4\n",
    ],
)
def test_ordinary_ways_of_saving_give_the_same_table(tmp_path, text):
    (tmp_path / "x.csv").write_bytes(text.encode())
    table = read_table(tmp_path / "x.csv")
    assert (table.names, table.values.tolist()) == (["a", "b"], [[1.5, 2], [3, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3\n4,5\n", "row 3"),
        (b"a,b\n1,2\n3,oops\n4,5\n", "oops"),
        (b"1,oops\n3,4\n4,5\n", "neither a header"),
        (b"a,b\n1,2\n3,4\nTotal,6\n", "Total"),
        (b"x,a\np,1\nq,3\nTotal,4\n", "summary"),
        (b"a,b\n1,2\n3,(4)\n4,5\n", "(4)"),
        (b"a;b\n1,234;2\n3;4\n", "thousands"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
        (b"\n\n", "empty"),
        (b"a,b\n1,2\n3,\n4,5\n", "'b' in data row 2"),
    ],
)
def test_doubtful_tables_are_refused_with_the_cause(rvsd, content, message):
    Path("x.csv").write_bytes(content)
    status, _, err = rvsd("pca", "x.csv")
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


def test_pca_and_cur_keep_names_as_text(rvsd):
    x, names = normal(np.random.default_rng(0), 30, 3) * [9, 3, 1], ["=1+1", r"$\oops$", "c"]
    np.savetxt(
        "x.csv",
        np.c_[np.arange(30), x],
        delimiter=",",
        header=",".join(["ID", *names]),
        comments="",
    )
    status, out, _ = rvsd(
        "pca", "x.csv", "--drop", "id", "--json", "--out", "s.csv", "--plot", "p.svg"
    )
    assert (status, json.loads(out)["columns"]) == (0, names)
    np.testing.assert_allclose(
        np.loadtxt("s.csv", delimiter=",", skiprows=1), PCA().fit_transform(x)
    )
    assert (
        rvsd("cur", "x.csv", "--drop", "id", "-k", 2, "--out", "c.csv", "--plot", "c.png")[0] == 0
    )
    assert next(csv.reader(Path("c.csv").read_text().splitlines())) == ["'=1+1", names[1]]


def test_cluster_and_mixture_commands(rvsd):
    x, labels, _ = subspaces(0, (1, 2), 4)
    np.savetxt("x.txt", x)
    assert rvsd("cluster", "x.txt", "--out", "a.csv", "--plot", "a.png")[0] == 0
    assert rvsd("mixture", "x.txt", "-s", 2, "--model", "low_rank", "--out", "b.csv")[0] == 0
    for name in ("a.csv", "b.csv"):
        assert misclassified(np.loadtxt(name, int, skiprows=1), labels) == 0
