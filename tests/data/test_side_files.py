"""Hierarchies and class texts, as people have them."""

import json

import pandas as pd
import pytest

from hypdist.data.classes import Classes
from hypdist.data.rows import Reading
from hypdist.data.side_files import read_class_texts, read_hierarchy

PETS = Classes(["cat", "dog"])
NAMES = {"cat": "a small cat", "dog": "a dog, or hound"}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="side.csv"):
        (path := tmp_path / name).write_bytes(content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        "cat,transparent\ndog,transparent\n",
        *(f"cat,transparent\ndog,transparent\ntransparent,{none}\n" for none in ("NULL", "None", "\\N", "")),
        "Our pets\ncat,transparent\ndog,transparent\n",
        "Our pets;\r\n;\r\ncat;transparent\r\ndog;transparent\r\n",
        "parent_id,id\ntransparent,cat\ntransparent,dog\n",
        "transparent,\nCat,transparent\nDOG ,transparent\n",
    ],
)
def test_a_hierarchy(saved, content):
    edges = read_hierarchy(saved(content), Reading(), PETS).edges()
    assert set(edges) == {("cat", "transparent"), ("dog", "transparent"), ("transparent", "")}


@pytest.mark.parametrize(
    "content, message",
    [
        ("feline,cat\ncanine,dog\n", "seem to be reversed"),
        ("child,parent\npet,cat\npet,dog\n", "seem to be reversed"),
        ("cat,pet\ndog,PET\n", "has the root 'pet' and the node 'PET'"),
        ("oak,tree\nelm,tree\n", "has none of the classes"),
    ],
)
def test_a_hierarchy_that_is_not_the_classes_is_refused(saved, content, message):
    with pytest.raises(ValueError, match=f"side.csv .*{message}"):
        read_hierarchy(saved(content), Reading(), PETS)


def test_a_class_may_have_more_parents_than_there_are_leaves(saved):
    assert len(read_hierarchy(saved("cat,pet\ncat,feline\n"), Reading(), PETS).names) == 3


@pytest.mark.parametrize(
    "header", [["label", "text"], ["code", "note"], ["label", "name"], ["ID", "Name"], False]
)
@pytest.mark.parametrize("name", ["side.csv", "side.tsv", "side.txt"])
def test_class_texts_in_a_table(saved, header, name):
    content = pd.DataFrame(NAMES.items()).to_csv(
        index=False, header=header, sep="," if "csv" in name else "\t"
    )
    run = Reading(label_column="code", text_column="note")
    assert read_class_texts(saved(content, name), run, PETS) == NAMES


def test_class_texts_in_other_formats(saved, tmp_path):
    pd.DataFrame(NAMES.items(), columns=["code", "name"]).to_parquet(tmp_path / "side.parquet")
    for path in (
        tmp_path / "side.parquet",
        saved("".join(f"{label} {text}\n" for label, text in NAMES.items()), "spaced.txt"),
        saved("".join(f"__label__{label.upper()} {text}\n" for label, text in NAMES.items()), "fasttext.txt"),
        saved("\n".join(json.dumps({"id": label, "name": text}) for label, text in NAMES.items()), "a.jsonl"),
    ):
        assert read_class_texts(path, Reading(), PETS) == NAMES


@pytest.mark.parametrize("labels", [range(2), [0, 1], ["0", "1"], [1, 2]])
def test_row_n_names_class_n(saved, labels):
    texts = list(NAMES.values())
    for path in (
        saved(
            "\n".join(json.dumps({"uid": f"B{n}", "title": text}) for n, text in enumerate(texts)), "lbl.json"
        ),
        saved("\r\n".join([*texts, "", ""]), "names.txt"),
        saved("\n".join(["name", *texts]), "names.csv"),
    ):
        assert read_class_texts(path, Reading(), Classes(labels)) == dict(zip(labels, texts, strict=True))


@pytest.mark.parametrize(
    "content, classes, message",
    [
        ("one\ntwo\n", PETS, "only if those are numbers"),
        ("one\ntwo\n", Classes(range(3)), "has 2 rows for the classes 0 to 2"),
        ("first\none\ntwo\n", Classes(range(2)), "has 3 rows for the classes 0 to 1"),
        ("animal,blurb\ncat,one\n", PETS, "needs 'label' and 'text'.*animal,blurb"),
        ("", PETS, "it is empty"),
    ],
)
def test_class_texts_that_may_be_out_of_step_are_refused(saved, content, classes, message):
    with pytest.raises(ValueError, match=f"side.txt.*{message}"):
        read_class_texts(saved(content, "side.txt"), Reading(), classes)
