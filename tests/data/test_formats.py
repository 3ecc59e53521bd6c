import csv
import gzip
import json
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import scipy.sparse

from hypdist.data import files, formats
from hypdist.data.rows import MAX_LINE, Reading

CLEAN = 'label\ttext\n007\tCafé "noir"\nNA\t=1+1, really\n'
ROWS = [(["007"], 'Café "noir"'), (["NA"], "=1+1, really")]
XC = "3 5 4\n0,2 1:0.5\n 3:1.0\n1\n"
SPARSE = [([0, 2], {1: 0.5}), ([], {3: 1.0}), ([1], {})]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.txt"):
        content = content if isinstance(content, bytes) else content.encode()
        (path := tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return path

    return save


def read(path, **options):
    def plain(content):
        return (
            dict(zip(*map(np.ndarray.tolist, content), strict=True))
            if isinstance(content, tuple)
            else content
        )

    return [(row.labels, plain(row.content)) for row in formats.read(path, Reading(**options))]


def texts(path, **options):
    return [row.content for row in formats.read(path, Reading(**{"takes": "text"} | options), labelled=False)]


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
        'id\ttext\tlabel\tnote\n1\tCafé "noir"\t007\t\n2\t=1+1, really\tNA\tx\n',
        'label,text\n007,"Café ""noir"""\nNA, "=1+1, really"\n,\n',
        "sep=;\n" + CLEAN.replace("\t", ";"),
        CLEAN.replace("label", "Category").replace("text", "Title"),
        '__label__007 Café "noir"\r\n\r\n=1+1, really __label__NA',
        '\ufeff{"Label": "007", "text": "Café \\"noir\\""}\n\n{"text": "=1+1, really", "label": ["NA"]}\n',
    ],
)
@pytest.mark.parametrize("name", ["rows.txt", "rows.gz"])
def test_files_as_people_save_them(saved, content, name):
    assert read(saved(content, name)) == ROWS
    assert [*filter(None, texts(saved(content, name)))] == [text for _, text in ROWS]


def test_quotation_marks_in_a_plain_dump_are_text(saved):
    given = ['"Weird Al" Yankovic', '5" nail', '"unclosed', '"another', "last"]
    assert texts(saved("label\ttext\n" + "".join(f"a\t{text}\n" for text in given))) == given


def test_options_name_the_columns_and_split_the_labels(saved):
    path = saved("Head,Body,Topics\nTea,is hot,a|A02.10\nIce,,\n")
    options = {"label_column": "topics", "text_column": "head,body", "label_separator": "|"}
    assert read(path, **options) == [(["a", "A02.10"], "Tea is hot"), ([], "Ice ")]
    assert read(saved("x;one, two\ny;three\n"), label_column="1", text_column="2") == [
        (["x"], "one, two"),
        (["y"], "three"),
    ]
    assert read(saved('{"a": 1}\n'), format="fasttext") == [([], '{"a": 1}')]


def test_typed_labels_keep_their_type(saved, tmp_path):
    records = [{"uid": "B0", "title": "a", "content": "b", "target_ind": [3, 0]}, {"title": None}]
    assert read(saved("\n".join(map(json.dumps, records)), "trn.json.gz")) == [([3, 0], "a"), ([], "")]
    for labels in (["007", None], [7, None], [7.0, float("nan")], [["007", "NA"], []]):
        table = pyarrow.table({"Text": ["東京", "b"], "label": labels})
        pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
        expected = labels[0] if isinstance(labels[0], list) else [{7.0: 7}.get(labels[0], labels[0])]
        assert repr(read(tmp_path / "rows.parquet")) == repr([(expected, "東京"), ([], "b")])


@pytest.mark.parametrize(
    "content", [XC, XC.replace("\n", "\r\n"), "\ufeff" + XC.replace("\n", "\n\n"), XC.replace("0,2", "0, 2")]
)
def test_the_repositorys_sparse_format(saved, content):
    assert read(saved(content)) == SPARSE
    assert {row.classes for row in formats.read(saved(content), Reading())} == {4}


def test_a_blank_line_is_a_row_where_the_header_counts_it(saved):
    assert read(saved("3 5 4\n1 0:1\n\n2 4:1\n\n")) == [([1], {0: 1}), ([], {}), ([2], {4: 1})]


def test_libsvm(saved):
    assert read(saved(XC.partition("\n")[2])) == SPARSE
    content = "# made today\n+1 qid:3 1:-.5 13:1e2 # a note\n007,2\t2:1\n"
    assert read(saved(content)) == [(["+1"], {1: -0.5, 13: 100}), (["007", 2], {2: 1})]


def test_npz(tmp_path):
    x = np.arange(4.0).reshape(2, 2)
    for y, expected in [
        (["007", "NA"], [["007"], ["NA"]]),
        ([[5], [9]], [[5], [9]]),
        ([[1, 0, 1], [0] * 3], [[0, 2], []]),
    ]:
        np.savez_compressed(tmp_path / "rows.npz", X=np.asfortranarray(x), y=y)
        labels, vectors = zip(*read(tmp_path / "rows.npz"), strict=True)
        assert list(labels) == expected and np.array_equal(vectors, x)
    for arrays, message in [
        ({"x": x, "y": np.array([{}, {}])}, "archive of number or string arrays"),
        ({"x": x, "y": [1]}, "y must be 2 labels"),
        ({"x": x, "y": [0.5, 1]}, "row 1: a label must be a string or an integer"),
        ({"x": [[0], [np.nan]], "y": [0, 1]}, "row 2: x holds a value that is not finite"),
        ({"features": x}, "needs 'x' and 'y'.*it has features"),
    ]:
        np.savez(tmp_path / "rows.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            read(tmp_path / "rows.npz")


def test_a_glob_reads_files_in_order_and_of_one_kind(saved, tmp_path):
    saved("__label__b two\n", "part-2.gz")
    saved("label,text\na,one\n", "part-1.csv")
    assert read(tmp_path / "part-*") == [(["a"], "one"), (["b"], "two")]
    assert read(saved(CLEAN, "[1].tsv")) == ROWS
    saved(XC, "part-3.txt")
    with pytest.raises(
        ValueError, match=r"part-3.txt holds sparse for 4 classes, but .*part-1.csv holds text"
    ):
        read(tmp_path / "part-*")


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "it is empty"),
        ("a\tfirst text\n", "needs 'label' and 'text', or --label-column.*starts with 'a"),
        ("label\ttext\ttext\na\tb\tc\n", "2 columns named 'text'"),
        ("label\ttext\na\tb\n\nc\n", "line 4: expected 2 tab-separated fields and found 1"),
        ('label\ttext\na\t"b\nb"\nc\td\te\n', "line 4: expected 2"),
        ("label,text\na,b, c\n", "line 2: expected 2 comma-separated fields and found 3"),
        ('label\ttext\na\t"b\nc\t5"\n', "line 2: a quotation mark"),
        ("labels,text\na;b,c\n", "line 2: 'a;b' may be one label or several"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        ((CLEAN + "a\tb\n" * 9000).encode() + b"\xe9\tb\n", "line 9004: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        ('{"label": 1, "text": "a"}\n{"label": 1,\n', "line 2: expected one whole JSON object"),
        ('[{"label": 1, "text": "a"}]', "line 1: expected one JSON object a line, not a list"),
        ('{"label": true, "text": "a"}', "line 1: a label must be a string or an integer"),
        ("__label__a b\n__label__ c\n", "line 2: __label__ needs a name"),
        (XC.replace("3 5 4", "4 5 4"), "line 1: expected 4 rows, as this header says, and found 3"),
        (XC.replace("3 5 4", "2 5 4"), "line 4: expected the file to end"),
        (XC.replace("3 5 4", "3 3 4"), "line 3: expected feature ids below 3, not 3"),
        (XC.replace("0,2", "0,4"), "line 2: expected labels from 0 to 3, as the header counts 4, not 4"),
        (XC.replace("3 5 4", "3 5 99999999999"), "line 1: expected the counts .* up to 2,000,000,000"),
        ("1 1:0,5\n", "line 1: expected a feature such as 12:0.5, not '1:0,5'"),
        ("1 1:1\n1 2:nan\n", "line 2: expected a feature"),
        ("1 1:1e99\n", "line 1: expected values that fit float32"),
        ("1 99999999999:1\n", "line 1: expected feature ids below 2,000,000,000"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_unusable_file_names_its_fault(saved, content, message):
    with pytest.raises(ValueError, match=f"rows.txt.*{message}"):
        read(saved(content))


def test_what_is_beyond_the_limits_or_cut_short_is_refused(saved):
    for content, message in [
        ("x" * (MAX_LINE + 1), "line 1: a line may have"),
        ("1 " + "1:1 " * (2**20 + 1), "line 1: a row may have 1,048,576 features"),
        ("__label__a " * (2**16 + 1), "row 1: a row may have 65,536 labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(saved(content))
    (path := saved(CLEAN, "rows.gz")).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot read .*rows.gz"):
        read(path)
    with pytest.raises(ValueError, match=r"cannot read .*rows.parquet as Parquet"):
        read(saved(CLEAN, "rows.parquet"))


def test_a_source_that_pauses_or_fails_gives_what_it_has_first():
    resume = threading.Event()

    def source():
        yield from "abc"
        resume.wait()
        yield "d"
        raise OSError("cut off")

    groups = files.as_available(source(), 5)
    seen = ""
    while len(seen) < 3:
        seen += "".join(next(groups))
    resume.set()
    assert (seen, next(groups)) == ("abc", ["d"])
    with pytest.raises(OSError, match="cut off"):
        next(groups)


def test_the_delimiter_of_a_table_with_no_header(saved):
    numbers = {"label_column": "1", "text_column": "2"}
    assert read(saved("fruit|food,apple pear\n"), label_separator="|", **numbers) == [
        (["fruit", "food"], "apple pear")
    ]
    assert read(saved("cat,it purrs; often\n"), **numbers) == [(["cat"], "it purrs; often")]
    for above in ("", "sep=;\n", "Label;Text\n"):
        assert read(saved(above + 'cat;"it\npurrs, often"\n'), **numbers) == [(["cat"], "it\npurrs, often")]
    assert read(saved('cat,"a;b, c"\n'), **numbers) == [(["cat"], "a;b, c")]
    for content, message in [
        ("fruit|food,apple pear\n", "line 1: the columns may be split at the comma or at the bar"),
        ("cat,it purrs, often\n", "line 1: the text seems to go on after a comma"),
        ("cat,it purrs,often\ndog,it barks\n", "line 2: expected 3 comma-separated fields and found 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(saved(content), **numbers)


def test_a_carriage_return_inside_a_text(saved):
    for content in (
        "label,text\ncat,it\rpurrs\n",
        "label\ttext\r\ncat\tit\rpurrs\r\n",
        "__label__cat it\rpurrs\n",
    ):
        assert read(saved(content)) == [(["cat"], "it\rpurrs")]
    assert read(saved('label,text\rcat,"it\npurrs"\rdog,b\r')) == [(["cat"], "it\npurrs"), (["dog"], "b")]
    with pytest.raises(ValueError, match="line 1: a carriage return seems to end a row"):
        read(saved("__label__a one\r__label__b two\n"))


@pytest.mark.parametrize(
    "cell, labels",
    [
        (str(["fruit", "it's, é"]), ["fruit", "it's, é"]),
        (json.dumps(["東", "😀"]), ["東", "😀"]),
        (str(np.array(["a b", "c"])), ["a b", "c"]),
        (str([np.str_("a"), np.int64(4)]), ["a", 4]),
        (str(np.array([3, 14, -1])), [3, 14]),
        (str(("a",)), ["a"]),
        ("[]", []),
        *((text, [text]) for text in ("[bold]", "(0, 10]", "(1)", "[1.5]")),
    ],
)
def test_a_list_that_a_data_frame_wrote_into_a_cell(tmp_path, cell, labels):
    with (path := tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("label", "text"), (cell, "a")])
    assert read(path) == [(labels, "a")]


def test_lists_that_are_a_label_matrix_or_padded(tmp_path):
    def labels(column):
        table = pyarrow.table({"text": ["a"] * len(column), "labels": column})
        pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
        return [(row.labels, row.classes) for row in formats.read(path, Reading())]

    assert labels([[0, 0, 1], [1, 1, 0]]) == labels([[0.0, 0, 1], [1, 1, 0]]) == [([2], 3), ([0, 1], 3)]
    assert labels([[False, True], [True, False]]) == [([1], 2), ([0], 2)]
    assert labels([[0, 1], [5, -1], [-1, -1], [-1]]) == [
        ([0, 1], None),
        ([5], None),
        ([], None),
        ([-1], None),
    ]
    with pytest.raises(ValueError, match="may also be a matrix of two classes"):
        labels([[0, 1], [1, 0]])


def test_numbers_in_parquet_and_in_numpys_and_scipys_files(tmp_path):
    x, y = np.float32([[0, 1.5], [2, 0]]), ["a", "b"]
    for columns in ({"emb": x.tolist(), "id": [7, 8]}, {"id": [7, 8], "f": [0, 2], "g": x[:, 1]}):
        pyarrow.parquet.write_table(pyarrow.table(columns | {"label": y}), tmp_path / "rows.parquet")
        np.testing.assert_equal(read(tmp_path / "rows.parquet"), [(["a"], x[0]), (["b"], x[1])])
    np.testing.assert_equal(read(tmp_path / "rows.parquet", feature_columns=["g", "f"])[0][1], [1.5, 0])

    np.save(tmp_path / "dense.npy", x)
    np.testing.assert_equal(texts(tmp_path / "dense.npy", takes="dense"), x)
    with pytest.raises(ValueError, match=r"no labels; save them beside it as dense.labels.npy"):
        read(tmp_path / "dense.npy")
    np.save(tmp_path / "dense.labels.npy", y)
    np.testing.assert_equal(read(tmp_path / "*.npy"), [(["a"], x[0]), (["b"], x[1])])

    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.coo_array(x))
    scipy.sparse.save_npz(tmp_path / "sparse.labels.npz", scipy.sparse.csc_matrix([[1, 0, 1], [0, 1, 0]]))
    assert read(tmp_path / "sparse.npz") == [([0, 2], {1: 1.5}), ([1], {0: 2})]


def test_tokens_are_joined_and_other_tools_formats_are_named(saved):
    assert read(saved('{"label": "a", "text": ["it", "purrs"]}')) == [(["a"], "it purrs")]
    for content, message in [
        ('{"label": "a", "text": [101, 2054]}', "line 1: text seems to hold token ids"),
        ("% Made today\n@RELATION pets\n@attribute a numeric\n@data\n1\n", "ARFF"),
        ("1::2.0,3::1.0 4:1\n", "line 1: .* is a label with a weight"),
        ("label\ttext\n1::2.0\ta\n", "row 1: '1::2.0' is a label with a weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(saved(content))
    assert read(saved("label\ttext\nstd::map\ta\n")) == [(["std::map"], "a")]
