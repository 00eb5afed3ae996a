import csv
import io

import numpy as np
import pandas as pd
import pytest
import torch
import zoo
from sklearn.preprocessing import LabelEncoder, StandardScaler
from torch import nn

import graphser
from graphser.cli import main

X = np.array([[1.5, -2.25, 1200.5], [0.125, 3, 15000]])
CLEAN = "a,b,c\n1.5,-2.25,1200.5\n0.125,3,15000\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command on a saved object and an input, and return the status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(saved, content, *options):
        graphser.save(saved, "m.gser", durable=False)
        source = tmp_path / ("in.npy" if isinstance(content, np.ndarray) else "in.csv")
        if isinstance(content, np.ndarray):
            np.save(source, content)
        else:
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["predict", "m.gser", source.name, *options]), *capsys.readouterr()

    return run


def table(text):
    return pd.read_csv(io.StringIO(text))


def own_schedule(step):
    return 1.0


@pytest.mark.parametrize(
    "content, options",
    [
        (CLEAN, []),
        (CLEAN.partition("\n")[2], []),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace(",", "\t"), []),
        ("Export 2024\n\n" + CLEAN + ",,\n\n", []),
        ('a, b, c,\n1.5, \u22122.25, "1,200.5",\n1.25e-1, 3, "15,000",\n', []),
        ("sep=;\na;b;c\n1,5;-2,25;1.200,5\n0,125;3;15\u00a0000\n", []),
        (pd.DataFrame(X, columns=list("abc")).to_csv(), []),
        (pd.DataFrame(X).to_csv(), ["--header"]),
        ("C,id,b,a\n1200.5,x,-2.25,1.5\n15000,y,3,0.125\n", ["--columns", "a,b,c"]),
    ],
)
def test_tables_as_people_write_them(run, content, options):
    status, out, _ = run(nn.Identity(), content, *options)
    assert status == 0
    np.testing.assert_array_equal(table(out), X)


@pytest.mark.parametrize("mark, value", [(",", 1.234), (".", 1234)])
def test_the_decimal_mark_can_be_stated(run, mark, value):
    assert table(run(nn.Identity(), "a;b\n1,234;2\n", "--decimal", mark)[1]).values.tolist() == [[value, 2]]


def test_the_files_column_names_put_the_input_in_order(run):
    saved = {"model": nn.Identity(), "columns": ["c", "a"]}
    np.testing.assert_array_equal(table(run(saved, CLEAN)[1]), X[:, [2, 0]])
    np.testing.assert_array_equal(table(run(saved, "4,5\n")[1]), [[4, 5]])
    assert "in this order; --columns sets it: a,b,c" in run(nn.Identity(), CLEAN)[2]


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("", [], "is empty"),
        ("a,b,c\n1,2,3\n\n4,,6\n", [], "Line 4, column 'b': '' is a missing value"),
        ("1,x,3\n4,5,6\n", [], "Line 1, column '2': 'x' is not a number"),
        ("a;b;c\n1,234;2;3\n", [], "'1,234' is ambiguous"),
        ("a;b;c\n1,5;2.5;3\n", [], "'2.5' is not a number with the decimal mark ','"),
        ("0,1,2\n3,4,5\n", [], "--header or --no-header"),
        ("a,b,c\n1,2,3,4\n", [], "Line 2 has a value in a column that the header"),
        ('a,b,c\n1,"2,3\n', [], "quotation marks"),
        (CLEAN.encode("utf-16"), [], "not UTF-8"),
        ("a,b\n1,2\n", [], "failed on input of shape (1, 2)"),
        (CLEAN, ["--columns", "a,bb"], "no column named 'bb'. Did you mean 'b'?"),
        ("id,text\n1,fine\n2,\n", ["--text", "--columns", "text"], "Line 3 has no text"),
        ("id\n1\n", ["--text", "--columns", "text"], "no column named 'text'"),
        (CLEAN, ["-o", "in.csv"], "overwrite the input"),
        (CLEAN, ["-o", "out.txt"], ".npy or a .csv"),
        (CLEAN, ["--model", "net"], "not a checkpoint"),
        (np.array([{}]), [], "cannot be read as .npy"),
    ],
)
def test_bad_input_is_explained_and_the_old_output_stays(run, tmp_path, content, options, message):
    (tmp_path / "out.csv").write_text("old")
    status, _, err = run(zoo.mlp(), content, "-o", "out.csv", *options)
    assert status == 2
    assert message in err
    assert (tmp_path / "out.csv").read_text() == "old"


def test_labels_come_from_the_file_and_the_rest_needs_no_trust(run):
    model, x = nn.Linear(3, 3), np.random.default_rng(0).normal(size=(9, 3)) * 9
    optimizer = torch.optim.Adam(model.parameters())
    names = ["cat", "dög, large", "eel"]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, own_schedule)
    saved = {"net": model, "opt": optimizer, "lr": scheduler, "le": LabelEncoder().fit(names)}
    scores = model(torch.tensor(x).float()).detach()
    expected = [names[i] for i in scores.argmax(1)]
    run(saved, x, "-o", "out.csv")
    run(saved, x, "-o", "out.npy", "--batch-size", "2")
    assert pd.read_csv("out.csv")["label"].tolist() == np.load("out.npy").tolist() == expected
    probabilities = table(run(saved, x, "--output", "probabilities")[1])
    assert probabilities.columns.tolist() == names
    np.testing.assert_allclose(probabilities, scores.softmax(1), rtol=1e-5)
    assert run(saved, "a,b,c\n")[:2] == (0, "label\n")


def test_labels_cannot_steer_the_terminal(run):
    assert run({"model": nn.Identity(), "labels": ["\x1b[2J", "b"]}, "1.0,0.0\n")[1] == "label\n\\x1b[2J\n"


WRITTEN_AS = {
    "=1+1": "'=1+1",
    "+A1": "'+A1",
    "-2+3": "'-2+3",
    "@SUM(A1)": "'@SUM(A1)",
    " =1": "' =1",
    "\t1": "'\t1",
    "\r=1": "'\r=1",
    "'=1+1": "''=1+1",
    **{text: text for text in ["a\rb", "a\r\nb", 'a,"b"', "a;=1", "", "'tis", "-1", "+2.5e-3", "a=b", "核"]},
}


def written_rows():
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_labels_stay_text_in_cells_and_in_the_header(run, tmp_path):
    saved, x = {"model": nn.Identity(), "labels": list(WRITTEN_AS)}, np.eye(len(WRITTEN_AS))
    run(saved, x, "-o", "out.csv")
    assert written_rows() == [["label"], *([cell] for cell in WRITTEN_AS.values())]
    assert b'\n"a;=1"\n' in (tmp_path / "out.csv").read_bytes()
    assert run(saved, x)[1].startswith("label\n'=1+1\n'+A1\n")
    run(saved, x, "-o", "out.csv", "--output", "probabilities")
    assert written_rows()[0] == list(WRITTEN_AS.values())
    run(saved, x, "-o", "out.npy")
    assert np.load("out.npy").tolist() == list(WRITTEN_AS)


class NamesItsResult(nn.Module):
    def forward(self, x):
        return {"=x": x}


def test_numbers_stay_numbers_under_a_name_that_stays_text(run):
    run(NamesItsResult(), np.array([-1.5, -1e-30, -np.inf]), "-o", "out.csv", "--trust", __name__)
    assert written_rows() == [["'=x"], ["-1.5"], ["-1e-30"], ["-inf"]]
    assert run({"model": nn.Identity(), "labels": [-1, 1]}, np.eye(2))[1] == "label\n-1\n1\n"


def test_several_models_need_a_choice(run):
    saved = {"a": nn.Identity(), "b": nn.ReLU()}
    assert "any of 'a', 'b'" in run(saved, X)[2]
    np.testing.assert_array_equal(table(run(saved, X, "--model", "b")[1]), X.clip(0))


def test_a_scaler_is_applied_on_request_and_never_ignored_silently(run):
    saved = {
        "model": nn.Identity(),
        "scaler": StandardScaler().fit(pd.DataFrame(X[:, ::-1], columns=list("cba"))),
    }
    assert "--encoder scaler" in run(saved, CLEAN)[2]
    np.testing.assert_allclose(table(run(saved, CLEAN, "--encoder", "scaler")[1]), [[-1, -1, 1], [1, 1, -1]])


def test_a_gp_writes_mean_and_variance(run):
    model, probe = zoo.exact_gp_after_predicting()
    expected = torch.stack(probe(model)[:2], 1).detach()
    assert "zoo.Exact" in run(model, zoo.TEST.numpy())[2]
    found = table(run(model, zoo.TEST.numpy(), "--trust", "zoo.Exact")[1])
    assert found.columns.tolist() == ["mean", "variance"]
    run(model, zoo.TEST.numpy(), "--trust", "zoo.Exact", "-o", "out.npy")
    for array in found, np.load("out.npy"):
        np.testing.assert_allclose(array, expected, rtol=1e-5)


def test_a_row_of_totals_is_pointed_out(run):
    rows = "id,a\nx,1\ny,2\n"
    assert "Line 4 looks like a total" in run(nn.Identity(), rows + "Total,3\n", "--columns", "a")[2]
    assert run(nn.Identity(), rows, "--columns", "a")[2] == ""
