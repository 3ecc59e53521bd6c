"""Rows that are unlike the rest: other scripts, very many labels, and Grain data sets that vary."""

import dataclasses
import subprocess
import sys

import grain
import numpy as np
import pytest

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data import batches, elements
from hypdist.data.cache import Cache
from hypdist.data.rows import Reading
from hypdist.sharding.processes import BatchShare
from tests.cases import assert_close
from tests.small_run import config, logged, weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "first, letters, length", [(0x4E00, 3000, 2), (0x0E01, 46, 5)], ids=["Chinese", "Thai"]
)
@pytest.mark.sweep_beyond(1)
def test_a_script_without_spaces_is_learned(tmp_path, first, letters, length):
    rng = np.random.default_rng(0)
    words, labels = rng.integers(letters, size=(20, length)), np.arange(1200) % 20
    rows = rng.integers(letters, size=(1200, 100))
    for row, label, at in zip(rows, labels, rng.integers(95, size=1200), strict=True):
        row[at : at + length] = words[label]
    texts = ["".join(map(chr, row + first)) for row in rows]
    lines = (f"__label__{label} {text}\n" for label, text in zip(labels[:1000], texts, strict=False))
    (tmp_path / "rows").write_text("".join(lines), encoding="utf-8")
    classifier = hypdist.train(hypdist.Config(train=tmp_path / "rows", out=tmp_path / "run", mesh="1x1"))
    assert classifier.evaluate(texts[1000:], labels[1000:])["p@1"] > 0.9


def write_uneven(path, most, rows=100):
    lines = [f"__label__{i % 10} key{i % 10}\n" for i in range(rows)]
    for at, count in (3, most), (4, 40):
        lines[at] = "".join(f"__label__{i} " for i in range(count)) + "many\n"
    path.write_text("".join(lines))
    return path


def test_a_batch_holds_about_as_many_numbers_as_it_has_labels(tmp_path):
    data = job_of(config(tmp_path, train=write_uneven(tmp_path / "rows", 20_000, 512))).training_data()
    whole = data.batch(np.arange(512), 512, BatchShare())
    assert whole.labels.size + whole.overflow.labels.size < 6 * len(data.labels.values)
    found = np.concatenate([whole.labels[3], *whole.overflow.labels[whole.overflow.owners == 3]])
    assert sorted(found[found >= 0]) == list(range(20_000))
    halves = [data.batch(np.arange(512), 512, BatchShare((part,), 2)).overflow.labels for part in (0, 1)]
    assert np.array_equal(np.concatenate(halves)[:257], whole.overflow.labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    # With a logit scale of 1, the binary loss's inputs would lie so far out that rounding shows.
    [{"label_smoothing": 0.1}, {"negatives": 16}, {"loss": "binary", "logit_scale": 3.0}],
    ids=str,
)
@pytest.mark.sweep_beyond(1)
def test_labels_that_overflow_train_as_if_they_fitted(tmp_path, monkeypatch, options):
    rows = write_uneven(tmp_path / "rows", 150)
    settings = config(tmp_path, train=rows, batch_size=100, steps=3, mesh="2x2", optimizer="sgd", **options)
    settings = dataclasses.replace(settings, learning_rate=0.005)  # A larger one blows rounding up.
    parts = weights(hypdist.train(settings))
    monkeypatch.setattr(batches, "power_of_two", lambda _: 256)
    assert_close(parts, weights(hypdist.train(dataclasses.replace(settings, out=tmp_path / "wide"))), 1e-4)
    np.testing.assert_allclose(logged(settings.out, "loss"), logged(tmp_path / "wide", "loss"), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.sweep
def test_one_row_with_very_many_labels_costs_little_memory(tmp_path):
    def peak(most):
        labels = [",".join(map(str, range(most))), *map(str, range(511))]
        (rows := tmp_path / f"{most}.txt").write_text(
            "512 2 20000\n" + "".join(f"{one} 1:1\n" for one in labels)
        )
        options = ["train", rows, "--valid", rows, "--out", tmp_path / str(most)]
        options += ["--steps", "1", "--batch-size", "512", "--dim", "32"]
        code = "import resource, hypdist.cli; hypdist.cli.main(); print(resource.getrusage(0).ru_maxrss)"
        return int(
            subprocess.run([sys.executable, "-c", code, *options], check=True, capture_output=True).stdout
        )

    assert peak(20_000) < 1.5 * peak(1)


def test_an_iterable_whose_arrays_change_is_refused(tmp_path):
    for change in (
        lambda i: np.ones(2 + i // 256),
        lambda i: np.ones(2 + i % 2),
        lambda i: np.array([i / 2 if i > 255 else i]),
    ):
        dataset = grain.MapDataset.range(512).map(lambda i, change=change: (change(i), 0)).to_iter_dataset()
        with pytest.raises(ValueError, match="one shape and type"):
            elements.scan(Cache(tmp_path), dataset, Reading())


def epochs_of(dataset):
    features, labels, names = elements.scan(Cache(), dataset, Reading())
    rows = np.arange(len(labels))
    return [names[i] for i in labels.values], [
        features.read(rows, len(rows), BatchShare(), epoch) for epoch in range(3)
    ]


NOISY = grain.MapDataset.range(20).seed(0).random_map(lambda i, rng: (i + rng.random(1) / 2, i))


def test_a_filtered_data_set_is_augmented_anew_each_epoch():
    labels, epochs = epochs_of(NOISY.filter(lambda element: element[1] % 2))
    assert labels == list(range(1, 20, 2)) and len(np.unique(epochs)) == 30
    assert all(epoch.astype(int).ravel().tolist() == labels for epoch in epochs)


def test_features_keep_their_labels_when_epochs_differ(capsys):
    for dataset in (NOISY.filter(lambda element: element[0] % 1 < 0.25), NOISY.shuffle()):
        labels, epochs = epochs_of(dataset)
        assert all(epoch.astype(int).ravel().tolist() == labels for epoch in epochs)
    assert "leave the shuffling to the trainer" in capsys.readouterr().err


def test_one_hot_and_padded_elements(tmp_path):
    for rows in (np.eye(3)[[2, 0]], np.array([[2, -1], [0, -1]])):
        assert epochs_of(grain.MapDataset.source([(np.ones(1), row) for row in rows]))[0] == [2, 0]
