import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from rvsd_jax.cli.delimited import read_delimited
from tests.truth import misclassified, normal, subspaces


def read(folder, text, **options):
    (folder / "x.csv").write_bytes(text.encode())
    return read_delimited(folder / "x.csv", **options)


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
        "a b\n1,5 2 \n# a remark 7\n3 4\n",
        "tag,a,b\n#1,1.5,2\n# 2,3,4\n",
        "a,b\n1.5,2\n# 7,7\n3,4\n",
        'a,b,note\n1.5,2,"x\n\n#9,9,y"\n3,4,p;q|r\n',
        "a,b,street\n1.5,2,12 34 56 78 High St\n3,4,1 2 3 4 Low St\n",
        "a,b,note\n1.5,2\n3,4,late\n",
        "#,a,b\n1,1.5,2\n2,3,4\n",
        "Sample_ID,a,b\n17,1.5,2\n5,3,4\n",
        ",Unnamed: 0,a,b\n0,4,1.5,2\n1,9,3,4\n",
        '"a" "b"\n"3" 1.5 2\n"7" 3 4\n',
        '"X","a","b"\n1,1.5,2\n2,3,4\n',
        '"","X.1","X","a","b"\n"1",1,1,1.5,2\n"2",2,2,3,4\n',
        "run,a,b\n1_0,1.5,2\n2_0,3,4\n",
        "sep=;\nday;a;b\n01.02.2024;1,5;2\n02.02.2024;3;4\n",
        "Author,Me\nYear,2026\n\na,b\n1.5,2\n3,4\n",
    ],
)
def test_ordinary_ways_of_saving_give_the_same_table(tmp_path, text):
    table = read(tmp_path, text)
    assert (table.names, table.values.tolist()) == (["a", "b"], [[1.5, 2], [3, 4]])


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("a;b\n2.500;0,25\n31;1\n", [2500, 31]),
        ('a,b\n"2,500.5",1\n31,1\n', [2500.5, 31]),
        ("a;b\n2 500,5;1\n31;1\n", [2500.5, 31]),
        ("a;b\n2.500;1\n3.125;1\n", [2.5, 3.125]),
        ("a;b\n0,125;1\n3,125;1\n", [0.125, 3.125]),
        (" (1.0e+00+2.0e+00j)\n (3.0e+00-1.0e+00j)\n", [1 + 2j, 3 - 1j]),
        ("1+2i,1\n3,1\n", [1 + 2j, 3]),
        ("a,grade\n1,good\n2,good\n9,Average\n", [1, 2, 9]),
        ("X,Y\n7,1\n3,4\n", [7, 3]),
        ("X,a\n1.5,1\n2,4\n", [1.5, 2]),
        ("Results 2026\n1\n2\n", [1, 2]),
    ],
)
def test_numbers_keep_their_values(tmp_path, text, column):
    assert read(tmp_path, text).values[:, 0].tolist() == column


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("0,1,2", None),
        ("1100,1102,1104", None),
        (",0,1,2", range(5)),
        (",0,1,2", [3, 4, 9, 11, 40]),
        ("id,10,20,50", range(1, 6)),
        ("specimen,350.5,352.1,353.9", [f"A-{k}" for k in range(5)]),
        ("Country,2019,2020,2021", ["Chad", "Peru", "Iran", "Fiji", "Cuba"]),
        (",0.5,1.5,4", "pqrst"),
    ],
)
def test_numbers_that_name_columns_are_not_data(tmp_path, header, labels):
    x = normal(np.random.default_rng(0), 5, 3)
    rows = x.tolist() if labels is None else [[a, *b] for a, b in zip(labels, x, strict=True)]
    text = "\n".join([header, *(",".join(map(str, row)) for row in rows)])
    table = read(tmp_path, text)
    assert (table.names, table.values.tolist()) == (header.split(",")[-3:], x.tolist())
    assert "line 1" in table.notes[0]


def test_options_settle_what_is_ambiguous(tmp_path):
    text = "age,2019,2020\n30,1,5\n40,2,7\n"
    assert read(tmp_path, text, header=1).values.tolist() == [[30, 1, 5], [40, 2, 7]]
    assert read(tmp_path, "0,1,2\n5,3,9\n", header=0).values.shape == (2, 3)
    assert read(tmp_path, "0,1,2\n1,0,1\n2,1,0\n", square=True).values.shape == (3, 3)
    assert read(tmp_path, "room,a\n12,1\n12b,2\n", drop=["ROOM"]).values.tolist() == [[1], [2]]


@settings(max_examples=200)
@given(
    seed=st.integers(0, 99),
    separator=st.sampled_from("\t;|, "),
    labels=st.lists(st.text('ab#"\n ;|,', max_size=4).map("{}z".format), min_size=2, max_size=6),
    place=st.integers(0, 3),
    header=st.booleans(),
)
def test_no_label_loses_a_row_in_silence(tmp_path_factory, seed, separator, labels, place, header):
    x = normal(np.random.default_rng(seed), len(labels), 3)
    rows = [["a", "b", "c", "d"]] * header
    rows += [[*a[:place], b, *a[place:]] for a, b in zip(x.tolist(), labels, strict=True)]
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    try:
        assert read_delimited(path).values.tolist() == x.tolist()
    except ValueError as error:
        assert not header and "may be a header" in str(error)


@pytest.mark.parametrize("labels", [("z", ";z"), (";z", ";z"), ("z;", "z"), ("z", "|z")])
def test_marks_in_the_labels_of_a_table_with_spaces(tmp_path, labels):
    text = "0.5 {} 7.5 2.5\n0.25 {} 3.5 9.5\n".format(*labels)
    assert read(tmp_path, text).values.tolist() == [[0.5, 7.5, 2.5], [0.25, 3.5, 9.5]]


def test_ten_thousand_columns(tmp_path):
    x = normal(np.random.default_rng(0), 3, 10_000)
    np.savetxt(tmp_path / "x.csv", x, delimiter=",")
    np.testing.assert_array_equal(read_delimited(tmp_path / "x.csv").values, x)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3\n4,5\n", "line 3 has 1 cells"),
        (b"a,b\n1,2\n3,oops\n4,5\n", "oops"),
        (b"1,oops\n3,4\n4,5\n", "oops"),
        (b"a,b\n1,2\n3,4\nTotal,6\n", "Total"),
        (b"x,a\np,1\nq,3\nTotal,4\n", "summary"),
        (b"a,b\n1,2\n3,(4)\n4,5\n", "(4)"),
        (b"a;b\n1,234;2\n3;4\n", "thousands"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
        (b"\n\n", "empty"),
        (b"a,b\n1,2\n3,\n4,5\n", "line 3 has '' for 'b'"),
        (b"a,b\n1,2\n#2,5\n4,5\n", "'#2'"),
        (b"a,b\n#N/A,#N/A\n1,2\n4,5\n", "line 2 has '#N/A'"),
        (b"a,b,c\n?,?,3\n1,2,3\n4,5,7\n", "line 2 has '?'"),
        (b"x,a,b\np,,\nq,1,2\nr,4,5\n", "line 2 has ''"),
        (b"a,b\n<0.1,error\n1,2\n4,5\n", "line 2 has '<0.1'"),
        (b"a,b,c\n1,2,3\n4,5,7\n#N/A,5\n", "line 4 has 2 cells"),
        (b"x,a\np,1\nq,3\nSum,4\nSD,1\n", "line 4 is a summary"),
        (b"NA,NA\n1,2\n4,5\n", "line 1 has 'NA'"),
        (b",2,3\n4,5,6\n7,8,9\n", "line 1"),
        (b"1,2\n3,4,5\n6,7,8\n", "line 1 has 2 cells"),
        (b'a,b,c\n1,2,"x\n3,4,y\n5,6,z\n', "line 2 has a stray quote"),
        (b"a,b\n$1.50,2\n$3.00,4\n", "'$1.50'"),
        (b"a;b\n1.234;2\n31;4\n", "thousands"),
        (b"a;b\n0.5;2,5\n31;4\n", "decimals"),
        (b"x\n1,5\n0,25\n", "decimal comma"),
        (b"x,a\np,1\np,3\nMean,2\n", "summary"),
        (b"X,a\n2,1.5\n7,3\n", "R's row numbers"),
        (b"X,Y\n1,1.5\n2,3\n", "R's row numbers"),
        (b"0,1,2\n5,3,9\n4,8,1\n", "--header 1"),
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
