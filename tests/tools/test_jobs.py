import sys

import pytest

from tests.small_run import write_rows
from tools import jobs
from tools.usage import measured


def test_a_commands_memory_and_output_are_its_own(tmp_path):
    program = "import os, time; held = b'x' * 2**28; time.sleep(0.5); print(os.environ['WORD'])"
    usage = measured([sys.executable, "-c", program], tmp_path, {"WORD": "yes"})
    assert 256 < usage.mebibytes < 300 and usage.output == "yes\n"
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        measured([sys.executable, "-c", "1 / 0"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hypdist", *jobs.PEERS])
def test_a_job_is_scored_on_other_rows_and_drawn(tmp_path, name):
    data = jobs.Data(write_rows(tmp_path / "train.tsv"), write_rows(tmp_path / "valid.tsv", 19, seed=1))
    with data.valid.open("a") as file:
        file.write("000\tkey1\n")
    if name == "hypdist":
        result = data.hypdist(jobs.ROOT, "--dim 8 --steps 100")
    else:
        pytest.importorskip(name), pytest.importorskip("sklearn")
        result = data.peer(name)
    assert result.precision == pytest.approx(0.95)
    jobs.plot({"$rows": {name: result}}, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.sweep
def test_the_races_give_ratios(tmp_path, capsys):
    texts = jobs.write_made_up_texts(tmp_path / "texts.tsv", words=20, rows=200, classes=10)
    _, narrow, wide, ratio = (
        float(cell.replace(",", "")) for cell in jobs.race_dims(texts, jobs.ROOT, 1, 20)
    )
    assert ratio == pytest.approx(narrow / wide, abs=0.02)
    jobs.race_checkouts(jobs.Data(texts, texts), {"only": jobs.ROOT}, "--dim 8 --steps 5", turns=1)
    seconds, ratio, outside = map(float, capsys.readouterr().out.splitlines()[-1].split("|")[2:5])
    assert ratio == 1 and 0 < outside <= seconds
