"""The rules for tables: each row comes back as it was written, or the file is refused."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hypdist.data import formats
from hypdist.data.rows import Reading

PURRS, BARKS = "it purrs", "it barks"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.csv"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def labelled(path, **options):
    return [(row.labels, row.content) for row in formats.read(path, Reading(**options))]


def queries(path, **options):
    """What `predict` gets. None is a blank row."""
    return [row.content for row in formats.read(path, Reading(takes="text", **options), labelled=False)]


PIECES = st.sampled_from([*"ab東\"' ,;|\t\n\r#", "\r\n", "text", "Label", "title", "7", "{", "__label__a"])
CELLS = st.lists(PIECES, max_size=4).map("".join)
NAMES = st.sampled_from(["id", "note", "title", "Text", "category", "a b", "x,y", 'a "b"', "two\nlines", ""])


@st.composite
def tables(draw):
    """A file's text, its name, its text column's name, whether it has labels, and its labels and texts."""
    others = draw(st.lists(NAMES, max_size=2, unique=True))
    name, has_labels = draw(st.sampled_from(["text", "Body", "review"])), draw(st.booleans())
    header = draw(st.permutations([name, *["label"] * has_labels, *others]))
    rows = draw(st.lists(st.lists(CELLS, min_size=len(header), max_size=len(header)), min_size=1, max_size=5))
    delimiter, ending = draw(st.sampled_from("\t,;|")), draw(st.sampled_from(["\n", "\r\n"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
    if draw(st.booleans()):
        frame, index = pd.DataFrame(rows, columns=header), draw(st.booleans())
        content = frame.to_csv(sep=delimiter, quoting=quoting, lineterminator=ending, index=index)
    else:
        writer = csv.writer(
            file := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=ending
        )
        writer.writerows([header, *rows])
        content = file.getvalue()
    columns = [[row[header.index(one)] if one in header else "" for row in rows] for one in ("label", name)]
    return (
        content,
        "rows.tsv" if delimiter == "\t" else "rows.csv",
        name,
        has_labels,
        [*zip(*columns, strict=True)],
    )


def test_a_table_comes_back_row_for_row_or_is_refused(saved):
    outcomes = []

    def words(text):
        return (text or "").split()

    @settings(max_examples=400)
    @given(tables())
    def check(table):
        content, file_name, name, has_labels, rows = table
        path = saved(content, file_name)
        try:
            texts = queries(path, trained_content=[name])
            pairs = (
                labelled(path, text_column=name, label_column="label", exact_labels=True)
                if has_labels
                else []
            )
        except ValueError as error:
            outcomes.append(False)
            assert file_name in str(error)
            return
        outcomes.append(True)
        assert [*map(words, texts)] == [words(text) for _, text in rows]
        if has_labels:
            found = [(words("".join(labels)), words(text)) for labels, text in pairs if labels]
            assert found == [(words(label), words(text)) for label, text in rows if label.strip()]

    check()
    assert sum(outcomes) > 0.7 * len(outcomes), "refusing every table would pass the rest"


@pytest.mark.parametrize("name", ["rows.csv", "rows.txt"])
@pytest.mark.parametrize("header", ["id;review", "id,review", "id\treview", "id, review"])
def test_a_table_that_lacks_the_column_is_refused_with_its_own(saved, name, header):
    rows = [header.replace("id", "1").replace("review", text) for text in (PURRS, BARKS)]
    with pytest.raises(ValueError, match=r"needs 'text'.*starts with 'id.*review.*--format lines"):
        queries(saved("\n".join([header, *rows]), name))
    assert queries(saved("\n".join([header, *rows]), name), text_column="review") == [PURRS, BARKS]


def test_a_cell_is_never_taken_for_the_header(saved):
    assert queries(saved(f"id,title\n1,{PURRS}\n3,Text\n4,{BARKS}\n")) == [PURRS, "Text", BARKS]
    assert queries(saved(f'text\n{PURRS}\n""\ntext\none, two\n')) == [PURRS, None, "text", "one, two"]
    for content in (
        f"review\n{PURRS}\nText\n",
        f"key,review\na,{PURRS}\nb,Text\n",
        f",review\n0,Text\n1,{PURRS}\n",
    ):
        with pytest.raises(ValueError, match=r"needs 'text'.*review"):
            queries(saved(content))


@pytest.mark.parametrize(
    "title", ["Pets", "Pets,", "Made on Friday, 3 May", "Description", "Made by:,me\n", "sep=,"]
)
def test_title_rows_are_told_by_their_shape(saved, title):
    path = saved(f"{title}\nlabel,text\ncat,{PURRS}\n")
    assert labelled(path) == [(["cat"], PURRS)] and queries(path) == [PURRS]


def test_the_columns_of_training_hold_for_later_files(saved):
    run = {"trained_label": "category", "trained_content": ["description"]}
    assert labelled(saved(f"label,title,category,description\nx,y,cat,{PURRS}\n"), **run) == [
        (["cat"], PURRS)
    ]
    for content, name in (
        (f"label,title\ncat,{PURRS}\n", "rows.csv"),
        ('{"label": "cat", "title": "a"}', "rows.jsonl"),
    ):
        with pytest.raises(ValueError, match=r"needs 'category' and 'description'.*label.*title"):
            labelled(saved(content, name), **run)
    with pytest.raises(ValueError, match="line 2 needs 'label' and 'title'"):
        labelled(saved('{"label": "a", "title": "b"}\n{"label": "a", "text": "b"}', "rows.jsonl"))


@pytest.mark.parametrize(
    "content, name",
    [
        ("a\n\nb\n", "rows.txt"),
        ("text\na\n\nb\n\n\n", "rows.csv"),
        ("id,text\n1,a\n,\n3,b\n", "rows.csv"),
        ("id,text\r\n1,a\r\n2, \r\n3,b\r\n", "rows.csv"),
        ('{"text": "a"}\n\n{"text": "b"}\n', "rows.jsonl"),
        ("a\r\rb\n", "rows.txt"),
        ("text\ra\r\rb\n", "rows.csv"),
    ],
)
def test_a_blank_row_is_a_row(saved, content, name):
    assert queries(saved(content, name)) == ["a", None, "b"]
    assert queries(saved(content, name), keep_blank=True) == ["a", "", "b"]


@pytest.mark.parametrize(
    "content, message",
    [
        ("label,text,extra\ncat,well, it purrs,\n", "line 2: expected 3 comma-separated fields and found 4"),
        ("label,text,extra\ncat,a,b\ndog,b\n", "line 3: expected 3 comma-separated fields and found 2"),
        ("label,text\ncat,a\ntext,label\nb,dog\n", "line 3: this seems to be a second header"),
        ("label,text\ncat,a\ncategory,title\ndog,b\n", "line 3: this seems to be a second header"),
        ("id,label,text\n1,cat,a\nText,ID,Label\nb,2,dog\n", "line 3: this seems to be a second header"),
        ("label,text\ncat,a\n".encode("utf-16-le"), "line 1: this has a NUL character, as UTF-16 does"),
        ("label,text\ncat,a\n".encode("utf-16-be"), "line 1: this has a NUL character"),
    ],
)
def test_a_row_that_does_not_fit_is_refused(saved, content, message):
    for read in (labelled, queries):
        with pytest.raises(ValueError, match=f"rows.csv, {message}"):
            read(saved(content))


def test_a_run_that_resumes_keeps_the_rows_that_its_release_accepted(saved):
    path = saved("label,text,extra\ncat,a\ntext,label,extra\n")
    assert labelled(path, vetted=True) == [(["cat"], "a"), (["text"], "label")]


def test_lines_that_may_be_rows_are_never_joined(saved):
    content = 'text\n"it purrs\nit barks\nit hoots"\n'
    with pytest.raises(ValueError, match=r"line 2: a quotation mark opens a field.*--format csv"):
        queries(saved(content, "rows.tsv"))
    assert queries(saved(content, "rows.tsv"), format="csv") == ["it purrs\nit barks\nit hoots"]
    assert queries(saved(content.replace('it hoots"', '"it hoots'), "rows.tsv")) == [
        '"it purrs',
        BARKS,
        '"it hoots',
    ]
    with pytest.raises(ValueError, match="line 2: a carriage return may end a row"):
        queries(saved("text\nit purrs\rit barks\n"))


@pytest.mark.parametrize(
    "header", ["category,description", "Topic,Review Text", "animal,sound", "0,1", "Pets,"]
)
def test_a_header_above_numbered_columns_is_refused(saved, header):
    rows = "".join(f"cat,{PURRS}\ndog,{BARKS}\n" for _ in range(3))
    assert len(labelled(saved(rows), label_column="1", text_column="2")) == 6
    with pytest.raises(ValueError, match=r"line 1: .* seems to be a header"):
        labelled(saved(f"{header}\n{rows}"), label_column="1", text_column="2")


def test_the_runs_column_numbers_hold_for_a_table_alone(saved):
    run = {"label_column": "1", "text_column": "2", "inherited": True}
    for content, name in [
        ("cat,it purrs\ndog,it barks\n", "rows.txt"),
        ("cat, it purrs\ndog, it barks\n", "rows.csv"),
        ("it purrs\nit barks\n", "rows.txt"),
        ('{"a": 1, "text": "it purrs"}\n{"a": 1, "text": "it barks"}\n', "rows.txt"),
    ]:
        assert queries(saved(content, name), **run) == [PURRS, BARKS]
    assert queries(saved("it purrs, often\n", "rows.txt"), **run) == ["it purrs, often"]
    for content, message in (
        ("it purrs\n", "expected 2 columns.*--format lines"),
        ("text,id\na,1\nb,2\n", "header"),
    ):
        with pytest.raises(ValueError, match=message):
            queries(saved(content), **run)


@pytest.mark.parametrize(
    "first",
    [
        "call, text, or email",
        "it\tpurrs",
        "call,text,email",
        "class, title, and rank",
        "title",
        "1 2 3",
        "4 5:6",
    ],
)
def test_a_plain_line_is_never_taken_for_a_header(saved, first):
    for lines in ([first, PURRS, BARKS], [PURRS, first, BARKS], [PURRS, first]):
        assert queries(saved("\n".join(lines) + "\n", "rows.txt")) == lines


@pytest.mark.parametrize(
    "content", ["call, text, or email\none, two, or three\n", "text\nit purrs\n", "label\na\n"]
)
def test_what_may_be_a_header_or_a_text_is_refused(saved, content):
    with pytest.raises(ValueError, match="line 1: this may be a header or a text; pass --format"):
        queries(saved(content, "rows.txt"))
    assert queries(saved(content, "rows.txt"), format="lines") == content.splitlines()


def test_what_a_fasttext_line_says_does_not_make_it_a_table(saved):
    lines = ["__label__a one, class, title, two", "class,title __label__b"]
    for order in (lines, lines[::-1]):
        assert len(labelled(saved("\n".join(order), "rows.txt"))) == 2


def test_several_id_columns_give_a_list(saved):
    for content, name in (
        ("a,text,b\n1,x,2\n", "rows.csv"),
        ('{"a": "1", "text": "x", "b": "2"}', "rows.jsonl"),
    ):
        (row,) = formats.read(saved(content, name), Reading(id_column="b,a"), labelled=False)
        assert row.id == ["2", "1"]
