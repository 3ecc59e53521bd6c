"""Follows docs/code.md, on a copy of the package."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.small_run import LABELS, write_rows

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_kind_of_input_a_head_and_a_loss_each_take_one_file_and_one_line(tmp_path):
    shutil.copytree(ROOT / "hypdist", tmp_path / "hypdist")
    page, kinds = (ROOT / "docs/code.md").read_text(encoding="utf-8"), tmp_path / "hypdist/model/kinds.py"
    steps = re.findall(r"`(hypdist/\S+\.py)`:\n\n```py\n(.*?)```\n\nIn `(\w+)`: `(.*?)`", page, re.DOTALL)
    assert [table for _, _, table, _ in steps] == ["ENCODERS", "HEADS", "LOSSES"]
    for path, code, table, line in steps:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(code, encoding="utf-8")
        before, after = re.split(rf"(?<=\n){table}: ", kinds.read_text())
        kinds.write_text(f"{before}{table}: {after.replace('{', '{' + line, 1)}")

    def command(args, text=None):
        program = [sys.executable, "-m", "hypdist", *args.split()]
        return subprocess.run(program, input=text, cwd=tmp_path, capture_output=True, encoding="utf-8")

    write_rows(tmp_path / "rows.tsv")
    train = "train rows.tsv --out run --encoder items --head sphere --loss flat-start --simulate 2 --dim 8"
    train += " --steps 400"
    refused, trained = command(f"{train} --negatives 3"), command(train)
    assert "loss flat-start has no such setting" in refused.stderr
    assert trained.returncode == 0, trained.stderr
    assert json.loads((tmp_path / "run/config.json").read_text())["spec"]["loss"]["logit_scale"] == round(
        1.4 * math.log(20) / 2, 2
    )
    lines = command("predict run - --simulate 3", "".join(f"key{i}\n" for i in range(10))).stdout.splitlines()
    assert [json.loads(line)["labels"][0] for line in lines] == LABELS
