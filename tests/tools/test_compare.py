import json

import pytest

from hypdist.cli.recipe import Row, Task
from recipes import icd10
from tools.compare import __main__ as compare
from tools.compare import trials
from tools.compare.search import climb
from tools.compare.studies import Study, reported


@pytest.mark.parametrize("peak", [(0, 0), (2, 0), (-1, 0), (0, -2), (-0.5, 0), (0.5, 0)])
def test_the_search_finds_a_near_peak_and_spends_its_whole_budget(peak):
    tried = []

    def score(point):
        tried.append(point)
        return -((point[0] - peak[0]) ** 2) - (point[1] - peak[1]) ** 2

    assert climb(score, 7) == peak
    assert len(tried) == len(set(tried)) == 7


def test_settings_are_chosen_on_the_tuning_rows_alone():
    class Misleading:
        def result(self, trial):
            best = 1 if trial.tune else -1
            return {"p@1": -abs(trial.point[0] - best), "trial": trial}

    found = [one["trial"] for one in reported(Misleading(), Study("icd10", 8, 1, (), 5), "linear")]
    assert [(trial.point, trial.seed, trial.tune) for trial in found] == [
        ((1, 0), n, False) for n in range(3)
    ]


@pytest.mark.slow
def test_the_comparison_reports_and_never_repeats_a_run(tmp_path, monkeypatch, capsys):
    rows = [Row(str(i), f"class{i % 5}", f"word{i % 5} other{i % 3}") for i in range(100)]
    monkeypatch.setattr(icd10, "task", lambda: Task(rows, [(f"class{i}", "top") for i in range(5)], {}))
    monkeypatch.setattr(compare, "STUDIES", [Study("icd10", 4, 30, ("linear",), trials=2, seeds=1)])
    options = ["--out", str(tmp_path), "--plot", str(tmp_path / "plot.png")]
    compare.main(options)
    table = capsys.readouterr().out
    assert "| linear | 100.0 | 100.0 |  | 100 |" in table and (tmp_path / "plot.png").stat().st_size
    results = [json.loads(path.read_text()) for path in tmp_path.glob("results/*tuning.json")]
    assert len({result["logit_scale"] for result in results}) == 2

    monkeypatch.setattr(trials, "job_of", None)
    compare.main(options)
    assert capsys.readouterr().out == table
