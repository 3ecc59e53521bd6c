import re

import pytest

from tools import pipeline, scale

pytestmark = pytest.mark.slow


def figures(printed, row):
    (line,) = [line for line in printed.splitlines() if line.startswith(f"| {row} |")]
    return [float(cell.replace(",", "")) for cell in re.findall(r"\| ([\d.,]+) ", line)]


def test_the_sampled_steps_benchmark_runs(capsys):
    scale.main(["--classes", "2000", "--heads", "linear", "--rounds", "3"])
    printed = capsys.readouterr().out
    few, many, ratio = figures(printed, "linear")
    assert ratio == pytest.approx(many / few, rel=0.05) and 0.1 < figures(printed, "resumed on 1×3")[0] < 4


def test_the_pipelines_benchmark_runs(capsys):
    pipeline.main(["--rows", "200"])
    assert len(figures(capsys.readouterr().out, "2,000")) == 4
