import re

import pytest

from tests.small_run import write_rows
from tests.tiny_model import write_model
from tools import fine_tuning


@pytest.mark.slow
@pytest.mark.torch
def test_both_train_and_are_compared(tmp_path, capsys):
    pytest.importorskip("transformers")
    files = [
        "--data",
        str(write_rows(tmp_path / "rows.tsv")),
        "--encoder",
        str(write_model(tmp_path / "model")),
    ]
    fine_tuning.main([*files, "--batch", "8", "--rounds", "2"])
    (ours, ratio), (theirs, one), _ = re.findall(r"\| ([\d.]+) \| ([\d.]+) \|", capsys.readouterr().out)
    assert one == "1.00" and float(ratio) == pytest.approx(float(ours) / float(theirs), rel=0.02, abs=0.01)
