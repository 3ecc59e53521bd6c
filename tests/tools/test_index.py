import types

import pytest

from hypdist.inference.answers import Prediction
from tools import index


def test_agreement_compares_the_best_class_the_best_five_and_the_best_score():
    def giving(*answers):
        predictions = [Prediction(list(labels), [score]) for labels, score in answers]
        return types.SimpleNamespace(predict=lambda _: predictions)

    found, exact = giving(("abcde", 0.5), ("baxyz", 0.3)), giving(("abcde", 0.4), ("abcde", 0.6))
    assert index.agreement(found, exact, None) == pytest.approx((0.5, 0.7, 0.2))


def test_each_contender_gets_the_median_of_its_own_times():
    clock = types.SimpleNamespace(now=0)

    def spend(seconds):
        clock.now += seconds

    calls = {"steady": lambda _: spend(2), "growing": lambda query: spend(query**2)}
    assert index.seconds_a_query(calls, 7, lambda: clock.now, turn=3) == {"steady": 2, "growing": 9}


@pytest.mark.slow
@pytest.mark.sweep
def test_a_made_up_table_is_indexed_and_compared(tmp_path, capsys):
    index.main(["growth", str(tmp_path), "--classes", "20000", "--rows", "200", "--timed", "5"])
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| 20,000 |")]
    same_best, recall, score_difference = map(float, row.split("|")[4:7])
    assert same_best >= 0.97 and recall >= 0.97 and 0 < score_difference <= 0.01
