import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.cli import main
from hypdist.plots import disk
from tests.small_run import config, snapshot

LABELS = ["$5 to $10", r"$\broken{$", "_first", "a<b&c\x1b", "東京"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plot")
    rows = "".join(f"{label}\tword{i}\n" for i, label in enumerate(LABELS))
    (folder / "rows.tsv").write_text("label\ttext\n" + 4 * rows, encoding="utf-8")
    edges = "".join(f"{label}\troot\n" for label in LABELS)
    (folder / "tree.tsv").write_text("child\tparent\n" + edges, encoding="utf-8")
    files = {"train": folder / "rows.tsv", "valid": folder / "rows.tsv", "hierarchy": folder / "tree.tsv"}
    hypdist.train(config(folder, dim=2, mesh="1x2", **files))
    return folder / "run"


def texts(path):
    return ["".join(node.itertext()) for node in ElementTree.parse(path).iterfind(".//{*}text")]


def plot(run, *options):
    main(["plot", *map(str, (run, *options))])


@pytest.mark.slow
def test_labels_are_drawn_as_text(run, tmp_path):
    before = snapshot(run)
    plot(run, "--out", tmp_path, "--format", "svg")
    drawn = texts(tmp_path / "classes.svg")
    assert {f"{label} (1)".replace("\x1b", " ") for label in LABELS} <= set(drawn)
    assert set(LABELS) & set(drawn) and "exact" in " ".join(drawn)
    assert {"Training loss", "valid/p@1", "Gradient norm"} <= set(texts(tmp_path / "curves.svg"))
    assert snapshot(run) == before


def test_the_pictures_go_in_the_run_folder(run, tmp_path, capsys):
    plot(copy := shutil.copytree(run, tmp_path / "run"))
    out, err = capsys.readouterr()
    assert out.split() == [str(copy / "plots" / name) for name in ("curves.png", "classes.png")]
    assert all(matplotlib.image.imread(path).std() > 0.02 for path in out.split())
    assert err == "warning: the font lacks some of the labels' characters; --format svg keeps them\n"


def test_a_run_without_a_checkpoint_has_curves(run, tmp_path, capsys):
    plot(copy := shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")))
    assert [path.name for path in (copy / "plots").iterdir()] == ["curves.png"]
    assert "no checkpoint yet" in capsys.readouterr().err


def test_an_export_has_classes_and_a_large_one_is_sampled(run, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "MOST_CLASSES", 3)
    hypdist.load(run).export(tmp_path / "model")
    (tmp_path / "other.tsv").write_text("child\tparent\nelse\twhere\n")
    with pytest.raises(SystemExit, match="2"):  # It has none of the classes.
        plot(tmp_path / "model", "--format", "svg", "--hierarchy", tmp_path / "other.tsv")
    plot(tmp_path / "model", "--format", "svg")
    (picture,) = (tmp_path / "model/plots").iterdir()
    assert "3 of 5 classes" in " ".join(texts(picture))


def test_a_folder_that_cannot_be_written_is_named(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        plot(run, "--out", run / "config.json")
    assert "choose another --out" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("head, dim", [("poincare", 3), ("cosine", 1)])
def test_a_run_with_the_users_own_encoder_is_drawn_without_it(tmp_path, head, dim):
    settings = config(tmp_path, head=head, dim=dim, steps=2, learn_curvature=head != "cosine")
    own = {"encoder": nnx.Linear(1, dim, rngs=nnx.Rngs(0)), "featurize": lambda t: np.ones((len(t), 1), "f")}
    hypdist.train(settings, **own)
    plot(settings.out, "--format", "svg")
    assert f"10 classes: {head} head, dim {dim}" in texts(Path(settings.out, "plots/classes.svg"))
