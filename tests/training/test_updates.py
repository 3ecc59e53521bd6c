"""`--init-from` with only the new and corrected rows."""

import dataclasses
import shutil

import numpy as np
import pytest
import scipy.sparse

import hypdist
from hypdist.config.jobs import job_of
from hypdist.runs.folder import RunFolder
from tests.cases import swept
from tests.small_run import LABELS, config, logged, pretend_saved, weights

NEW = [(f"fresh noise{i % 9}", "new") for i in range(10)] + [("key4 twist", LABELS[5])] * 4


def update(folder, **options):
    defaults = {"train": NEW, "init_from": folder / "run", "out": folder / "next", "mesh": "1x1"}
    return hypdist.Config(**defaults | options)


def test_it_takes_over_all_that_shapes_the_answers(tmp_path):
    (tmp_path / "old.csv").write_text("code,note\n" + "cat|pet,it purrs\n7,it barks\n" * 5)
    (tmp_path / "new.csv").write_text("text,code,note\nx,7.0|owl,it hoots\n")
    (tmp_path / "texts.csv").write_text("label,text\ncat,a cat\nfox,a fox\n")
    (tmp_path / "tree.csv").write_text("cat,animal\n7,animal\n")
    files = {"class_texts": tmp_path / "texts.csv", "hierarchy": tmp_path / "tree.csv"}
    options = {"label_column": "code", "text_column": "note", "label_separator": "|", "max_norm": 3.0}
    options |= {"exclude_own_class": True, "loss": "binary", "curvature": 0.5}
    old = pretend_saved(hypdist.Config(train=tmp_path / "old.csv", out=tmp_path / "run", **files, **options))

    settings = update(tmp_path, train=tmp_path / "new.csv")
    new = pretend_saved(settings)
    assert new.classes.labels == ["7", "cat", "pet", "fox", "owl"] and new.classes.counts.tolist() == [
        6,
        5,
        5,
        0,
        1,
    ]
    assert (
        new.classes.texts == ["", "a cat", "", "a fox", ""] and new.hierarchy.edges() == old.hierarchy.edges()
    )
    assert new.spec.model == old.spec.model and new.spec.data.exclude_own_class
    assert (
        new.featurizer.terms[: len(old.featurizer.terms)] == old.featurizer.terms
        and "hoots" in new.featurizer.terms
    )

    other_loss = job_of(update(tmp_path, train=tmp_path / "new.csv", out=tmp_path / "other", loss="softmax"))
    assert other_loss.record.spec.model.names["loss"] == "softmax"

    whole = job_of(update(tmp_path, train=tmp_path / "old.csv", out=tmp_path / "whole")).record
    assert whole.classes.texts == old.classes.texts and not whole.spec.data.is_update
    repeated = hypdist.Config.from_file(tmp_path / "next/repeat.toml", out=tmp_path / "repeated")
    assert job_of(repeated).record.spec == new.spec
    shutil.rmtree(tmp_path / "run")
    assert job_of(settings).record.spec == new.spec  # It resumes without its parent.


def test_classes_are_dropped_only_on_the_users_word(tmp_path):
    pretend_saved(config(tmp_path))
    assert job_of(update(tmp_path)).record.classes.labels == [*sorted(LABELS), "new"]
    assert job_of(update(tmp_path, forget=True)).record.classes.labels == [LABELS[5], "new"]
    with pytest.raises(ValueError, match="forget True has no effect"):
        job_of(config(tmp_path, forget=True, out=tmp_path / "other"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    swept([{}, {"head": "fgg", "negatives": 4}, {"head": "distance"}, {"loss": "binary"}], kept=[{}]),
    ids=str,
)
def test_old_classes_stay_and_new_and_corrected_rows_are_learned(tmp_path, options):
    old = hypdist.train(
        hypdist.Config(train=config(tmp_path).train, out=tmp_path / "run", mesh="1x1", dim=32, **options)
    )
    settings = update(tmp_path, negatives=options.get("negatives"), log_every=1)
    new = hypdist.train(settings)
    texts = [*(f"key{i} noise1" for i in range(10)), "fresh", "key4 twist"]
    assert [one.labels[0] for one in new.predict(texts)] == [*LABELS, "new", LABELS[5]]
    before, after = weights(old), weights(new)
    np.testing.assert_array_equal(after["embedding"][: len(before["embedding"])], before["embedding"])
    for name, dim in old.model.head.class_dims.items():
        np.testing.assert_array_equal(after[name].take(range(5), dim), before[name].take(range(5), dim))
    if not options:
        hypdist.train(dataclasses.replace(settings, out=tmp_path / "mesh", mesh="2x3"))
        np.testing.assert_allclose(
            logged(tmp_path / "mesh", "loss")[:20], logged(settings.out, "loss")[:20], rtol=1e-3
        )


@pytest.mark.slow
def test_sparse_features_are_kept_too(tmp_path):
    def rows(classes):
        return [(scipy.sparse.csr_array(np.eye(12)[[2 * one]]), one) for one in classes]

    hypdist.train(hypdist.Config(train=rows([0, 1, 3, 4] * 10), out=tmp_path / "run", mesh="1x1", dim=16))
    new = hypdist.train(update(tmp_path, train=rows([2] * 5)))
    assert new.evaluate(scipy.sparse.csr_array(np.eye(12)[0:10:2]), range(5))["p@1"] == 1
    assert RunFolder(tmp_path / "next").read().featurizer.added == [2]
