"""Why delimited files are not read by pyarrow, and that we read the others as it does."""

import csv

import pyarrow
import pyarrow.csv
import pytest

from hypdist.data import formats
from hypdist.data.rows import Reading

PARSING = [
    pyarrow.csv.ParseOptions(delimiter="\t", quote_char=quote, newlines_in_values=True)
    for quote in ('"', False)
]


def ours(path):
    return [row.content for row in formats.read(path, Reading())]


def pyarrows(path, parsing):
    try:
        return pyarrow.csv.read_csv(path, parse_options=parsing)["text"].to_pylist()
    except pyarrow.ArrowInvalid as error:
        return str(error)


def test_a_spreadsheets_file_reads_as_pyarrow_reads_it(tmp_path):
    texts = ["plain", 'a "quote"', '"opens', "a\ttab", "two\nlines", "é"]
    with (path := tmp_path / "rows.tsv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, "excel-tab").writerows([("label", "text"), *(("a", text) for text in texts)])
    assert ours(path) == pyarrows(path, PARSING[0]) == texts
    assert pyarrows(path, PARSING[1]) != texts  # So quoting cannot simply be turned off.


@pytest.mark.parametrize(
    "rows, texts",
    [
        ('a\t"Jaws" is long\nb\t"Heat\nc\tlast\n', ['"Jaws" is long', '"Heat', "last"]),
        ("a\tone\t\nb\ttwo\n", ["one", "two"]),
    ],
    ids=["marks that are text", "a delimiter at the end"],
)
def test_pyarrow_loses_text_or_rows_of_a_plain_dump(tmp_path, rows, texts):
    (path := tmp_path / "rows.tsv").write_text("label\ttext\n" + rows)
    assert ours(path) == texts
    assert pyarrows(path, PARSING[0]) != texts
