"""A label that differs from a class only in its spelling is matched, or refused before training."""

import json

import numpy as np
import pytest

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data.classes import Classes
from hypdist.data.exclusions import Pairs
from hypdist.data.rows import Reading


def table(*labels):
    return "label\ttext\n" + "".join(f"{label}\tword{number}\n" for number, label in enumerate(labels))


def job(folder, train, valid=None, texts=None, **options):
    files = {"train": train, "valid": valid, "class_texts": texts}
    for role, content in files.items():
        if content is not None:
            (path := folder / f"{role}.txt").write_text(content, encoding="utf-8")
            options[role] = path
    return job_of(hypdist.Config(out=folder / "run", **options))


def valid_labels(found):
    return [found.record.classes.labels[i] if i >= 0 else None for i in found.validation_data().class_ids]


@pytest.mark.parametrize(
    "known, other", [("7", "7.0"), ("007", "7"), ("7.0", "+7"), ("cat", "Cat"), ("a b", "A  B")]
)
def test_another_spelling_is_the_same_class(tmp_path, known, other):
    found = job(tmp_path, table(known, "dog"), table(other, "dog", "owl"), table(other))
    assert valid_labels(found) == [known, "dog", None] and len(found.record.classes) == 2
    exact = job(tmp_path, table(known, "dog"), table(other, "dog"), exact_labels=True)
    assert valid_labels(exact) == [None, "dog"]


@pytest.mark.parametrize("known, other", [(["1.1"], "1.10"), (["007", "7"], "07"), (["a", "A", "b"], "B")])
def test_it_is_refused_where_spelling_may_matter(tmp_path, known, other):
    with pytest.raises(
        ValueError, match=f"valid.txt has the label '{other}', and the model has .*--exact-labels"
    ):
        job(tmp_path, table(*known), table(other)).validation_data()


def test_a_number_and_its_float_in_one_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"has the labels 7 and 7\.0; .*--exact-labels"):
        job(tmp_path, table("7", "7.0"))
    for labels, options in (
        (("7", "7.0"), {"exact_labels": True}),
        (("A01", "A01.0"), {}),
        (("1.1", "1.10"), {}),
    ):
        assert len(job(tmp_path, table(*labels), **options).record.classes) == 2


def test_labels_are_normalised_in_every_format(tmp_path):
    lines = [
        json.dumps({"label": label, "text": "a"}) for label in ("cafe\u0301", ["café "], " tea", ["tea"])
    ]
    assert job(tmp_path, "\n".join(lines)).record.classes.labels == ["café", "tea"]
    pairs = [("a", "cafe\u0301"), ("b", "café\xa0")]
    assert job_of(hypdist.Config(train=pairs, out=tmp_path / "run")).record.classes.labels == ["café"]
    assert Classes(["cafe\u0301 "]).ids(["café"]).tolist() == [0]  # As a stored run may have it.


@pytest.mark.parametrize(
    "labels, separator",
    [(["cat|pet", "dog"], "|"), (["cat;pet", "dog;pet"], ";"), (["a,b", "b"], ","), (["a, b", "b, c"], ",")],
)
def test_several_labels_in_a_cell_are_refused(tmp_path, labels, separator):
    with pytest.raises(ValueError, match=f"seems to be several; pass --label-separator '[{separator}]'"):
        job(tmp_path, table(*labels))
    assert job(tmp_path, table(*labels), exact_labels=True).record.classes.labels == labels


def test_names_with_a_comma_are_one_label(tmp_path):
    labels = ["Lyon, France", "Paris, France", "|"]
    assert job(tmp_path, table(*labels)).record.classes.labels == labels
    with pytest.raises(ValueError, match=r"valid.txt: the label 'a\|b' seems to be several"):
        job(tmp_path, table("a", "b"), table("a|b")).validation_data()


def test_validation_rows_of_other_classes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no label of .*valid.txt is a class of this model"):
        job(tmp_path, table("a", "b"), table("c", "d")).validation_data()


@pytest.mark.parametrize(
    "header, counts", [("2 9 2", "9 features, and training had 4"), ("2 4 7", "7 labels, and training had 2")]
)
def test_a_header_with_other_counts_is_refused(tmp_path, header, counts):
    with pytest.raises(ValueError, match=f"valid.txt, line 1: the header counts {counts}"):
        job(tmp_path, "2 4 2\n0 0:1\n1 3:1\n", f"{header}\n0 0:1\n1 3:1\n").validation_data()


def test_a_filter_that_names_no_class_is_refused():
    with pytest.raises(ValueError, match="filter: 2 of its 2 pairs name no class"):
        list(Pairs("filter", np.arange(2), ["7", "8"]).applied([], Classes(["cat"]), Reading()))
