import pytest

from hypdist.inference.answers import Prediction
from tests.serving.running import EXPORT, TEXTS
from tools import server_load


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ({"labels": ["a", "b"], "scores": [0.5, 0.2]}, True),
        ({"labels": ["a", "c"], "scores": [0.500001, 0.2]}, True),
        ({"labels": ["b", "a"], "scores": [0.5, 0.2]}, False),
        ({"labels": ["b", "c"], "scores": [0.2, 0.2]}, False),
        ({"labels": ["a", "z"], "scores": [0.5, 0.2]}, False),
        ({"labels": ["a", "b"], "scores": [0.501, 0.2]}, False),
        ({"labels": ["a"], "scores": [0.5]}, False),
        ({"labels": ["a", "b"], "scores": [0.5, 0.2], "decision": "a"}, False),
    ],
)
def test_only_ties_and_rounding_may_differ(answer, is_right):
    case = server_load.Case(b"", 2, Prediction(["a", "b", "c", "d"], [0.5, 0.2, 0.2, 0.1]))
    assert server_load.is_right([answer], case) == is_right


@pytest.mark.slow
@pytest.mark.sweep
def test_no_answer_is_wrong_or_lost_among_many_clients(tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    server_load.main([str(EXPORT), str(tmp_path / "texts.txt"), "--per-turn", "10", "--requests", "1000"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert [row[-1] for row in rows if row[0] in ("1", "32")] == ["0", "0"]
    assert [row[:3] for row in rows[-10:]] == [[f"{100 * part:,}", "0", "0"] for part in range(1, 11)]
