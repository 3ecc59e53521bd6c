import pytest

from hypdist.data.tsv import read_examples
from recipes import icd10


def test_the_split_is_the_published_one():
    rows = icd10.diagnoses()
    train, held_out = icd10.split(rows, tune=False)
    assert (len(train), len(held_out), len({row.label for row in rows})) == (42_185, 4_696, 10_823)
    assert sorted(row for part in icd10.split(rows, tune=True) for row in part) == sorted(train)


@pytest.mark.slow
def test_the_recipe_runs_sharded_and_shows_predictions(tmp_path, capsys):
    icd10.main(icd10.Recipe(out=tmp_path / "run", steps=2, dim=4, mesh="2x4", ngrams=1))
    printed = capsys.readouterr().out
    assert "on 4,696 unseen rows" in printed and printed.count("(under ") >= 3
    train = icd10.split(icd10.diagnoses(), tune=False)[0]
    assert read_examples(tmp_path / "icd10-data/train.tsv").texts == [row.text.strip() for row in train]
