"""Labels and features mean the same in every format and in Python."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import hypdist
from hypdist.cli import main
from hypdist.config.jobs import job_of
from hypdist.data.classes import Classes
from hypdist.data.values import label_lists
from tests.small_run import pretend_saved

PETS = Classes(["bird", "cat", "dog"])
MARKS = np.array([[0, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    "labels",
    [
        MARKS,
        MARKS.tolist(),
        MARKS.astype(bool),
        MARKS.astype(float),
        scipy.sparse.coo_matrix(MARKS),
        scipy.sparse.csr_array(MARKS),
        pd.DataFrame(MARKS),
        pd.DataFrame(MARKS[:, [1, 2, 0]], columns=["cat", "dog", "bird"]),
        pd.Series([["cat", "dog"], "bird"], index=[5, 0]),
        [("cat", "dog"), ["bird", None, pd.NA, np.nan]],
    ],
)
def test_the_shapes_of_labels(labels):
    assert label_lists(labels, PETS) == [["cat", "dog"], ["bird"]]


def test_padding_and_what_is_not_certain():
    assert label_lists(np.array([[4, -1], [0, 1], [-1, -1]]), Classes(range(5))) == [[4], [0, 1], []]
    assert label_lists([[1, -1], -1], Classes([-1, 1])) == [[1, -1], [-1]]
    assert label_lists(MARKS, Classes([1, 2])) == [[1, 2], [0]]
    assert label_lists([[0, 1]], Classes(range(5))) == [[0, 1]]
    with pytest.raises(ValueError, match="may also be a matrix of two classes"):
        label_lists(np.eye(2), Classes(range(2)))
    with pytest.raises(ValueError, match="matrix of 4 columns, and the model has 3 classes"):
        label_lists(np.eye(4), PETS)


def job(folder, train, valid, name="txt"):
    for role, content in ("train", train), ("valid", valid):
        (folder / f"{role}.{name}").write_text(content)
    return job_of(
        hypdist.Config(train=folder / f"train.{name}", valid=folder / f"valid.{name}", out=folder / "run")
    )


def test_a_number_is_one_class_where_the_format_is_numeric(tmp_path):
    found = job(tmp_path, "+1 1:1\n1 2:1\n-1,-1.0 1:1\n", "1.0 1:1\n-1 2:1\n")
    assert (found.record.classes.labels, found.record.classes.counts.tolist()) == ([-1, "+1"], [1, 2])
    assert found.validation_data().class_ids.tolist() == [1, 0]


def test_a_run_of_an_earlier_release_reads_its_rows_as_it_did(tmp_path):
    (path := tmp_path / "rows.tsv").write_text("label\ttext\n['a', 'b']\tone\n1::2.0\ttwo\n")
    (plain := tmp_path / "plain.tsv").write_text("label\ttext\na\tone\nb\ttwo\n")
    pretend_saved(hypdist.Config(train=plain, out=tmp_path / "run"))
    header = json.loads((tmp_path / "run/config.json").read_text())
    header["hypdist_format"], header["origin"]["reading"] = 3, {"literal": True}
    header["spec"]["data"]["digest"] = hashlib.sha256(
        b"['a', 'b']|one|1::2.0|two|".replace(b"|", bytes(1))
    ).hexdigest()
    (tmp_path / "run/config.json").write_text(json.dumps(header))
    assert job_of(hypdist.Config(train=path, out=tmp_path / "run")).record.classes.labels == [
        "1::2.0",
        "['a', 'b']",
    ]


@pytest.fixture(scope="module")
def numeric(tmp_path_factory):
    """A model of a LIBSVM file whose ids go from 1 to 4, with scikit-learn's matrix of it."""
    folder, y = tmp_path_factory.mktemp("numeric"), np.arange(40) % 4
    x = np.eye(4)[y] + np.random.default_rng(0).random((40, 4)) / 10
    lines = (
        f"+{n + 1} " + " ".join(f"{i + 1}:{v}" for i, v in enumerate(row))
        for n, row in zip(y, x, strict=True)
    )
    (folder / "rows.svm").write_text("\n".join(lines))
    settings = {"dim": 4, "steps": 40, "learning_rate": 0.1, "mesh": "1x1"}
    classifier = hypdist.train(hypdist.Config(train=folder / "rows.svm", out=folder / "run", **settings))
    return classifier, folder, x, y + 1.0


def test_scikit_learns_matrix_of_a_file_gives_the_files_results(numeric, capsys):
    classifier, folder, x, y = numeric
    main(["eval", str(folder / "run"), str(folder / "rows.svm"), "--json", "--mesh", "1x1"])
    expected = json.loads(capsys.readouterr().out)
    assert expected["p@1"] == 1
    for matrix in (
        scipy.sparse.csr_matrix(x),
        scipy.sparse.coo_array(x),
        pd.DataFrame(x),
        np.pad(x, [(0, 0), (1, 0)]),
    ):
        assert classifier.evaluate(matrix, y) == expected
    for matrix in (x[:, :3], np.pad(x, [(0, 0), (0, 1)]), np.pad(x, [(0, 0), (1, 1)])):
        with pytest.raises(ValueError, match="ids go from 1 to 4; give it 5 columns"):
            classifier.predict(scipy.sparse.csr_matrix(matrix))


def test_a_fill_value_gives_finite_scores(numeric):
    classifier, *_ = numeric
    (prediction,) = classifier.predict(np.array([[9.97e36, -3e38, 0, 1]]))
    assert sum(prediction.scores) == pytest.approx(1, abs=1e-3)


def test_named_columns_are_found_in_any_order(tmp_path):
    frame = pd.DataFrame({"a": [0.0, 1.0], "b": [5.0, 3.0], "label": ["x", "y"]})
    frame.to_parquet(tmp_path / "train.parquet")
    frame[["label", "b", "a"]].to_parquet(tmp_path / "valid.parquet")
    found = job_of(
        hypdist.Config(
            train=tmp_path / "train.parquet", valid=tmp_path / "valid.parquet", out=tmp_path / "run"
        )
    )
    (given,) = found.inputs.of_values(frame[["b", "label", "a"]], [[], []])
    for dataset in (found.validation_data(), given):
        np.testing.assert_equal(dataset.features.tree, found.training_data().features.tree)
