import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hypdist.data.tsv import read_examples, read_texts

CLEAN = 'label\ttext\n007\tCafé "noir"\nNA\t=1+1, really\n'
ROWS = (["007", "NA"], ['Café "noir"', "=1+1, really"])


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "rows.tsv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n\t\n"),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("é", "e\u0301"),
        "Exported on Friday\n\n" + CLEAN,
        CLEAN.replace("NA\t", "label\ttext\nNA\t"),
        CLEAN.replace("NA\t", "\ufefflabel\ttext\nNA\t"),
        '"Label"\t"TEXT"\n"007"\t"Café ""noir"""\n"NA"\t"=1+1, really"\n',
        'id\ttext\tlabel\tnote\n1\tCafé "noir"\t007\n2\t=1+1, really\tNA\tx\n',
    ],
)
def test_files_as_people_save_them(saved, content):
    assert read_examples(saved(content)) == ROWS
    assert read_texts(saved(content)) == ROWS[1]


def test_quotation_marks_in_a_plain_dump_are_text(saved):
    texts = ['"Weird Al" Yankovic', '5" nail', '"unclosed', "last"]
    assert read_texts(saved("label\ttext\n" + "".join(f"a\t{text}\n" for text in texts))) == texts


@given(texts=st.lists(st.text('ab" ,\n') | st.text('ab" ,\t'), min_size=1, max_size=5))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts):
    with (path := tmp_path_factory.mktemp("tsv") / "rows.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([("label", "text"), *(("a", text) for text in texts)])
    assert read_examples(path).texts == [text.strip() for text in texts]


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "it is empty"),
        ("label\ttext\n", "no rows"),
        ("label,text\na,b\n", "with tabs between.*'label,text'"),
        ("a\tfirst text\n", "needs a header line"),
        ("label\ttext\ttext\na\tb\tc\n", "2 columns named 'text'"),
        ("label\ttext\na\tb\n\nc\n", "line 4: expected 2 tab-separated fields and found 1"),
        ('label\ttext\na\t"b\nb"\nc\td\te\n', "line 4: expected 2"),
        ("label\ttext\n\tb\n", "line 2: the label is empty"),
        ('label\ttext\na\t"b\nc\t5"\n', "line 2: a quotation mark"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_an_unusable_file_names_its_fault(saved, content, message):
    with pytest.raises(ValueError, match=f"rows.tsv.*{message}"):
        read_examples(saved(content))


def test_texts_to_predict(saved):
    assert read_texts(saved("one, two\n\nthree\n")) == ["one, two", "three"]
    assert read_texts(saved("text\none\n")) == ["one"]
    assert read_texts(saved("label\ttext\n\tone\na\t\n")) == ["one", ""]
    for content in ("label;text\na;one\n", "label\na\n"):
        with pytest.raises(ValueError, match="names 'text', with tabs between"):
            read_texts(saved(content))
