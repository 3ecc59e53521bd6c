"""Training on each kind of data, with few options or none."""

import json

import grain
import numpy as np
import pytest
import scipy.sparse
from flax import nnx

import hypdist
from hypdist.cli import main
from hypdist.runs.folder import RunFolder
from tests.small_run import LABELS, config, logged, weights

CLASSES = np.arange(200) % 4
POINTS = (np.eye(4)[CLASSES] * 5 + np.random.default_rng(0).normal(size=(200, 4)) / 2) * [1, 1000, 1, 0.01]


@pytest.mark.slow
def test_sparse_rows_with_several_labels(tmp_path, capsys):
    rows = [f"{k},{k + 4} {k}:1 {10 + i % 30}:0.5\n" for i, k in enumerate(CLASSES)]
    (tmp_path / "train").write_text("201 50 12\n" + "".join(rows) + " 3:1\n")
    (tmp_path / "valid").write_text("3 50 12\n0,4 0:1\n1,11 1:1 49:1\n 2:1\n")
    (tmp_path / "tree").write_text("".join(f"{k},top\n" for k in range(12)))
    paths = {name: tmp_path / name for name in ("train", "valid")}
    classifier = hypdist.train(
        hypdist.Config(**paths, hierarchy=tmp_path / "tree", out=tmp_path / "run", mesh="1x2")
    )
    assert "200 examples (1 rows without labels left out), 12 classes" in capsys.readouterr().err
    metrics = RunFolder(tmp_path / "run").logged()[-1]
    assert [metrics[f"valid/{name}"] for name in ("r@3", "examples", "unseen_labels", "unlabelled")] == [
        0.75,
        2,
        1,
        1,
    ]
    (prediction,) = classifier.predict(scipy.sparse.csr_matrix(np.eye(50)[[2]]), top_k=12)
    assert sorted(prediction.labels[:2]) == [2, 6]
    assert prediction.scores[1] > 0.5 > sum(prediction.scores[2:])  # Each of the two is probably right.


@pytest.mark.slow
def test_dense_rows_with_the_binary_loss_and_adagrad(tmp_path, capsys):
    np.savez(tmp_path / "train.npz", x=POINTS, y=np.array(["007", "7", "NA", "A02.10"])[CLASSES])
    np.savez(tmp_path / "new.npz", x=POINTS[:4])
    options = ["--loss", "binary", "--optimizer", "adagrad", "--mesh", "2x1"]
    main(["train", str(tmp_path / "train.npz"), "--out", str(tmp_path / "run"), *options])
    main(["predict", str(tmp_path / "run"), str(tmp_path / "new.npz")])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["labels"][0] for line in lines] == ["007", "7", "NA", "A02.10"]
    assert all(line["scores"][0] > 0.5 > line["scores"][1] for line in lines)


class Pixels(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

    def __call__(self, images):
        return self.linear(images.reshape(-1, 4))


def images():
    return grain.MapDataset.range(200).map(
        lambda i: {"image": np.eye(4)[i % 4].reshape(2, 2), "label": i % 4}
    )


@pytest.mark.parametrize(
    "data, classes",
    [
        (images(), None),
        (images(), 4),
        (images().to_iter_dataset(), None),
        (images().filter(lambda one: one["label"] < 3), None),
    ],
    ids=["map", "classes", "iter", "filtered"],
)
@pytest.mark.slow
def test_a_grain_data_set_feeds_the_users_encoder(tmp_path, data, classes):
    settings = config(
        tmp_path, train=data, valid=images()[:3], learning_rate=0.3, steps=24, checkpoint_every=99
    )
    hypdist.train(settings, encoder=Pixels(), classes=classes)
    assert logged(settings.out, "valid/p@1") == [(24, 1)]
    assert hypdist.load(settings.out, encoder=Pixels()).predict([images()[2]["image"]])[0].labels[0] == 2


def test_a_data_set_that_cannot_serve_is_refused(tmp_path):
    for data, options, message in [
        (images().repeat(), {"encoder": Pixels()}, "the trainer does the repeating"),
        (images(), {}, "need your own encoder="),
        (images(), {"encoder": Pixels(), "classes": 2}, "one label from among them"),
        (grain.MapDataset.range(3), {}, r"must be \(features, label\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            hypdist.train(config(tmp_path, train=data), **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("head", ["fgg", "distance"])
@pytest.mark.sweep_beyond(1)
def test_a_new_run_takes_rows_by_label_and_by_feature(tmp_path, capsys, head):
    old = hypdist.train(config(tmp_path, head=head, steps=2))
    data = [("key3 fresh", "003"), ("key9", LABELS[9]), ("key5", "!new")]
    new = hypdist.train(
        hypdist.Config(
            train=data,
            init_from=tmp_path / "run",
            out=tmp_path / "next",
            forget=True,
            mesh="1x2",
            negatives=2,
            steps=1,
            learning_rate=1e-30,
        )
    )
    assert (
        "classes: 2 kept, 1 added, 8 dropped; features: 3 kept, 1 added, 16 dropped"
        in capsys.readouterr().err
    )
    before, after = weights(old), weights(new)
    for name, dim in old.model.head.class_dims.items():
        np.testing.assert_allclose(after[name].take([1, 2], dim), before[name].take([3, 9], dim), rtol=1e-6)
    for term in ("key3", "key5", "key9"):
        was, now = (RunFolder(tmp_path / run).read().featurizer.terms.index(term) for run in ("run", "next"))
        np.testing.assert_array_equal(after["embedding"][now], before["embedding"][was])
    with pytest.raises(ValueError, match="has dim 4, not 5"):
        hypdist.train(config(tmp_path, init_from=tmp_path / "run", out=tmp_path / "wide", dim=5))
    assert not (tmp_path / "wide").exists()
