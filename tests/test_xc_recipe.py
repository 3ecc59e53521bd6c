"""On small files in the layout of the Extreme Classification Repository."""

import gzip
import json

import numpy as np
import pytest

from recipes import xc

ROWS = [(i % 6, [i % 6, 6]) for i in range(60)]
"""Each row's word, and its classes. All have class 6."""
TEST = [(0, [0]), (1, [1]), (2, [6]), (3, [])]


def write_texts(folder, split, rows):
    lines = (
        json.dumps({"uid": "B", "title": f"w{word}", "content": "", "target_ind": y}) for word, y in rows
    )
    (folder / f"{split}.json.gz").write_bytes(gzip.compress("\n".join(lines).encode()))


def write_matrices(folder, split, rows):
    for name, columns in ("Xf", [[word] for word, _ in rows]), ("Y", [y for _, y in rows]):
        lines = [f"{len(rows)} 7", *(" ".join(f"{i}:1.0" for i in row) for row in columns)]
        (folder / f"{split}_X_{name}.txt").write_text("\n".join(lines) + "\n")


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_texts, write_matrices])
def test_the_metrics_follow_the_fields_protocol(tmp_path, write):
    (folder := tmp_path / "LF-AmazonTitles-1K").mkdir()
    write(folder, "trn", ROWS)
    write(folder, "tst", TEST)
    (folder / "filter_labels_test.txt").write_text("0 6\n1 1\n2 2\n")
    found = xc.main(
        xc.Recipe(folder=folder, out=tmp_path / "run", dim=8, steps=80, learning_rate=0.05, mesh="1x1")
    )
    # Rows 0 and 2 are right once their other class is barred, row 1's label is barred, and row 3 has none.
    rare, common = (1 + (np.log(60) - 1) * (3.6 / (count + 2.6)) ** 0.6 for count in (10, 60))
    assert (found["p@1"], found["rows"], found["filtered_pairs"]) == (pytest.approx(0.5), 4, 3)
    assert found["psp@1"] == pytest.approx((rare + common) / (2 * rare + common))


def test_a_folder_that_is_not_whole_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"has no trn.json, nor trn_X_Y.txt"):
        xc.main(xc.Recipe(folder=tmp_path, out=tmp_path / "run"))
    (tmp_path / "filter_labels_test.txt").write_text("0 1\n0,2\n")
    with pytest.raises(ValueError, match="line 2: expected a row and a class"):
        xc.main(xc.Recipe(folder=tmp_path, out=tmp_path / "run"))
