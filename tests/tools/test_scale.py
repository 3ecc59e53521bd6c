import itertools
import re
import types

import pytest

from tools import pipeline, scale

pytestmark = pytest.mark.slow


def figures(printed, row):
    (line,) = [line for line in printed.splitlines() if line.startswith(f"| {row} |")]
    return [float(cell.replace(",", "")) for cell in re.findall(r"\| ([\d.,]+) ", line)]


@pytest.fixture
def clock(monkeypatch):
    """Stands still unless a test moves it."""
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    for tool in (scale, pipeline):
        monkeypatch.setattr(tool, "time", clock)
    return clock


@pytest.mark.sweep
def test_each_step_is_timed_at_its_own_class_count_and_the_peak_holds_the_table(capsys, monkeypatch, clock):
    compiled_step = scale.compiled_step

    def charged(blueprint, spec):
        step, classes = compiled_step(blueprint, spec), blueprint.row_axes["model.head.kernel"].length

        def run(*arguments):
            clock.now += 0.001 + 1e-8 * classes
            return step(*arguments)

        return run

    monkeypatch.setattr(scale, "compiled_step", charged)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # The peak is of the programs that users run.
    scale.main(["--classes", "1000000", "--heads", "linear", "--rounds", "3"])
    printed = capsys.readouterr().out
    assert figures(printed, "linear") == [1.1, 11.0, 10.0]
    held = 1e6 * 33 * 4 * 3 / 2**30
    assert f"{held:.2f} GiB of weights" in printed
    # Python, its libraries and the compiler take from 0.3 to 1 GiB.
    assert held + 0.3 < figures(printed, "resumed on 1×3")[0] < 1.5 * held + 1


def test_the_pipeline_counts_examples_and_not_the_rows_that_fill_a_batch(tmp_path, monkeypatch, clock):
    ticks = itertools.count(step=2)
    clock.perf_counter = lambda: next(ticks)
    monkeypatch.setattr(pipeline, "STEPS", 4)
    pipeline.write_rows(tmp_path / "rows.txt", 1100)
    seconds, _, rate = pipeline.measure(tmp_path / "rows.txt")
    assert (seconds, rate) == ("2.0", "1,100")  # Two epochs of two batches, in two seconds.
