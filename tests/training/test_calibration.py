"""A run calibrates its scores by itself."""

import dataclasses

import numpy as np
import pytest
from sklearn.metrics import f1_score

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data.batches import batch_of
from hypdist.runs.folder import RunFolder
from hypdist.sharding.processes import BatchShare
from hypdist.training.calibration import phases, set_aside
from tests.cases import swept
from tests.small_run import config, write_rows


def test_rows_that_are_set_aside_miss_the_first_steps_and_then_make_up_for_it(tmp_path):
    job = job_of(config(tmp_path, train=[(f"w{i}", i) for i in range(400)], steps=100, batch_size=58))
    spec, data = job.record.spec.data, job.training_data()
    aside, seen = set_aside(spec, 400), {}
    for source, steps in phases(spec, data, range(100)):
        labels = np.concatenate([batch_of(source, 58, BatchShare(), step, 0).labels[:, 0] for step in steps])
        seen[steps] = np.bincount(labels[labels >= 0], minlength=400)
    before, after = seen.pop(range(60)), seen.pop(range(60, 100))
    assert len(aside) == 60 and not seen
    assert set(before[aside]) == {0} and set(np.delete(before, aside)) == {10}
    assert set(after[aside]) == {16} and set(np.delete(after, aside)) == {4}


def test_nothing_is_set_aside_where_it_is_not_needed(tmp_path):
    rows = write_rows(tmp_path / "many.tsv", 300)
    for changes in ({"valid": rows}, {"raw_scores": True}, {"steps": 5}, {"train": tmp_path / "train.tsv"}):
        settings = config(tmp_path, **{"train": rows, "steps": 50} | changes)
        assert job_of(settings).record.spec.data.aside_rows == 0


@pytest.mark.slow
def test_a_run_that_resumes_on_another_mesh_gets_the_same_scores(tmp_path):
    rows = [(f"key{i % 10} noise{i % 7}", i % 10 if i % 5 else 0) for i in range(280)]
    rows += [(f"only{i}", 100 + i) for i in range(20)]
    settings = config(tmp_path, train=rows, dim=32, steps=100, checkpoint_every=20, logit_scale=None)
    whole = hypdist.train(settings)
    assert whole.evaluate(*zip(*rows[280:], strict=True))["p@1"] == 1  # Some of those had been set aside.
    expected = whole.predict(["key5", "key1"])
    for step in (80, 40):  # After the fit, and before it.

        def stop(line, step=step):
            if line["step"] == step + 2:
                raise KeyboardInterrupt

        again = dataclasses.replace(settings, out=tmp_path / str(step))
        with pytest.raises(KeyboardInterrupt):
            hypdist.train(again, callbacks=[stop])
        assert RunFolder(again.out).latest_step() == step
        found = hypdist.train(dataclasses.replace(again, mesh="1x2")).predict(["key5", "key1"])
        np.testing.assert_allclose([one.scores for one in found], [one.scores for one in expected], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    swept([("binary", 600), ("softmax", 600), ("binary", 150), ("softmax", 150)], kept=[("binary", 600)]),
    ids=str,
)
def test_labels_that_each_have_a_word_of_their_own_pass_one_half(tmp_path, case):
    (loss, count), rng = case, np.random.default_rng(0)
    marks = np.array([rng.permutation(12) < rng.integers(1, 5) for _ in range(count + 300)])
    labels = [np.flatnonzero(row).tolist() for row in marks]
    texts = [
        " ".join(
            [
                [
                    "apple",
                    "bread",
                    "cheese",
                    "dill",
                    "egg",
                    "flour",
                    "garlic",
                    "honey",
                    "ice",
                    "jam",
                    "kale",
                    "lemon",
                ][i]
                for i in row
            ]
        )
        for row in labels
    ]
    rows = list(zip(texts[:count], labels, strict=False))
    classifier = hypdist.train(
        hypdist.Config(train=rows, out=tmp_path / "run", loss=loss, mesh="1x1", exact_labels=True)
    )
    given = [np.isin(range(12), one.labels) for one in classifier.predict(texts[count:], 12, threshold=0.5)]
    found = classifier.evaluate(texts[count:], marks[count:])
    for average in ("micro", "macro"):
        assert found[f"f1/{average}"] == pytest.approx(f1_score(marks[count:], given, average=average))
    assert found["f1/micro"] > 0.98
