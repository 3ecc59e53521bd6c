import re

import pytest

from tests.small_run import write_rows


@pytest.mark.slow
def test_the_panel_scores_a_task_and_keeps_its_results(tmp_path, capsys):
    pytest.importorskip("sklearn")
    from tools.panel.__main__ import main

    files = write_rows(tmp_path / "a.tsv"), write_rows(tmp_path / "b.tsv", 20, seed=1)
    options = "--tasks --heads cosine --peers centroid linear-svc logistic --seeds 0 --dims 8 --data keys"
    for _ in range(2):
        main(["--out", str(tmp_path), *options.split(), *map(str, files)])
        assert re.search(
            r"keys \| 100 \| 10 \| 20 \| 100.0 \| 100.0 \| 100.0 \| 100.0", capsys.readouterr().out
        )
        files[0].unlink(missing_ok=True)
