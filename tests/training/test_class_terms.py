"""A row's best classes are scored again, with each class's sparse centroid and its size."""

import dataclasses
import importlib.util

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import hypdist
from hypdist.config.jobs import job_of
from hypdist.config.resolution import planned
from hypdist.config.settings import Architecture
from hypdist.data.ragged import Ragged
from hypdist.inference.answers import Ranked
from hypdist.inference.rescoring import RESCORED, Rescorer
from hypdist.inference.shortcut import Shortcut
from hypdist.runs.folder import RunFolder
from hypdist.training.class_terms import fitted_factors
from tests.inference.test_portable import RUNTIMES, bags, run
from tests.small_run import config, pretend_saved, write_rows

CLASSES = 120
TEXTS = [f"key{i} common{i % 3} noise{i % 7}" for i in range(CLASSES)]


def rows_of(count, seed=0, classes=range(CLASSES)):
    """Each class has a word of its own. A head of dim 4 has too little room for them."""
    rng = np.random.default_rng(seed)
    labels = np.append(classes, rng.choice(classes, count - len(classes)))
    return [(f"key{i} common{rng.integers(3)} noise{rng.integers(7)}", f"c{i}") for i in labels]


def settings_of(folder, **changes):
    return config(
        folder, **{"train": rows_of(600), "steps": 30, "logit_scale": None, "class_terms": 4} | changes
    )


def accuracy(classifier, classes=range(CLASSES)):
    return classifier.evaluate(*zip(*rows_of(200, 1, classes), strict=True))["p@1"]


def terms_of(classifier, label):
    """The class's features and their weights."""
    table, at = classifier.model.class_terms.get_weights(), classifier.labels.index(label)
    names = classifier._ranker.record.featurizer.terms
    return {
        names[i]: weight for i, weight in zip(table["ids"][at], table["weights"][at], strict=True) if weight
    }


@pytest.mark.parametrize("depth", [RESCORED, 40])
def test_the_new_ranking_is_that_of_dense_logits_with_the_bonuses(depth):
    rng, factors, sharpness = np.random.default_rng(0), np.float32([9, -0.5]), 1.5
    logits, x = rng.normal(size=(6, 40)), rng.random((6, 30)) * (rng.random((6, 30)) < 0.3)
    logits[0, 5:] = -np.inf  # This row excludes all but five classes.
    terms = np.stack([rng.permutation(30)[:4] for _ in range(40)])
    weights, sizes, centroids = rng.random((40, 4)), 3 * rng.random(40), np.zeros((40, 30))
    np.put_along_axis(centroids, terms, weights, axis=1)
    order = np.argsort(-logits, axis=1)

    expected = logits.copy()
    for row, bonuses in enumerate(9 * x @ centroids.T - 0.5 * sizes):
        best = [i for i in order[row, :RESCORED] if np.isfinite(logits[row, i])]
        expected[row, best] += bonuses[best] - bonuses[best].min()

    def ranked(logits):
        ids = np.argsort(-logits, axis=1)[:, :depth]
        log_p = np.take_along_axis(scipy.special.log_softmax(sharpness * logits, axis=1), ids, axis=1)
        total = scipy.special.logsumexp(sharpness * logits, axis=1, keepdims=True)
        return Ranked(log_p, np.where(np.isfinite(log_p), ids, -1), total, np.zeros(6), np.zeros(6))

    rescorer, sparse = Rescorer.of_arrays([terms, weights, sizes], factors, 30), scipy.sparse.csr_array(x)
    found = rescorer(
        ranked(logits), sharpness, Ragged(sparse.data, sparse.indptr), sparse.indices, np.arange(6)
    )
    assert (found.ids[:, 0] != order[:, 0]).any()
    for one, other in zip(found, ranked(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    "truth, expected",
    [((0.5, 6, -0.3), (12, -0.6)), ((1, -6, 0), (0, 0)), ((1, 6, -3), (None, -1))],
    ids=["an overconfident head", "a misleading cosine", "sizes that give the label away"],
)
def test_the_fit_finds_the_factors_that_made_the_labels_within_bounds(truth, expected):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4000, 8, 3)) * [2, 0.1, 1]
    hits = np.eye(8, dtype=bool)[np.argmax(inputs @ truth + rng.gumbel(size=(4000, 8)), axis=1)]
    cosine, size = fitted_factors(inputs[..., 0], inputs[..., 1:], hits)
    if expected[0] is None:
        assert -2 < size < -1  # The bound holds before the division by the logit's weight, about 0.6.
    else:
        np.testing.assert_allclose([cosine, size], expected, rtol=0.15, atol=0.05)
    assert not fitted_factors(inputs[..., 0], inputs[..., 1:], hits & False).any()


def test_a_run_has_class_terms_if_it_has_sparse_features_and_rows_to_fit_them_on(tmp_path):
    def terms(**changes):
        return job_of(
            settings_of(tmp_path, **{"class_terms": None} | changes)
        ).record.spec.model.encoder.class_terms

    few, vectors = rows_of(150), [(np.array([i, i % 3], np.float32), i % 3) for i in range(300)]
    assert [terms(), terms(class_terms=9), terms(train=few, valid=few)] == [1024, 9, 1024]
    for dim, classes, expected in (8, 4096, 128), (8, 10**6, 8), (512, 10**6, 128), (8, 10**6 + 1, 0):
        assert planned(Architecture(dim=dim), classes=classes).model.encoder.class_terms == expected
    for changes, reason in [
        ({"train": few}, "too small"),
        ({"raw_scores": True}, "raw-scores"),
        ({"train": vectors}, "dense"),
    ]:
        assert terms(**changes) == 0
        with pytest.raises(ValueError, match=f"class_terms 9 has no effect: .*{reason}"):
            terms(class_terms=9, **changes)


def test_a_run_keeps_its_class_terms_when_it_resumes_with_other_validation_rows(tmp_path):
    valid = write_rows(tmp_path / "valid.tsv")
    for name, first, then in ("with", valid, None), ("without", None, valid):
        began = pretend_saved(config(tmp_path, out=tmp_path / name, valid=first))
        assert job_of(config(tmp_path, out=tmp_path / name, valid=then)).record.spec == began.spec


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terms")
    return folder, hypdist.train(settings_of(folder))


@pytest.mark.slow
def test_the_terms_are_the_centroids_of_all_rows_and_mend_a_narrow_head(trained):
    folder, classifier = trained
    features, rows = classifier._ranker.record.featurizer, rows_of(600)
    x = np.array([[term in text.split() for term in features.terms] for text, _ in rows]) * features.idf
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    for label in classifier.labels:
        total = x[[one == label for _, one in rows]].sum(axis=0)
        total *= (total / x.sum(axis=0)) ** 0.25
        heaviest = np.sort(total)[::-1][:4]
        found = terms_of(classifier, label)
        assert next(iter(found)) == f"key{label[1:]}"
        np.testing.assert_allclose(
            [*found.values()], heaviest[: len(found)] / np.linalg.norm(heaviest), atol=1e-5
        )

    plain = hypdist.load(folder / "run")
    plain.model.class_terms.factors.set_value(0 * plain.model.class_terms.factors[...])
    texts, labels = zip(*rows_of(200, 1), strict=True)
    pairs = zip(labels, plain.predict(texts, top_k=RESCORED), strict=True)
    within_reach = np.mean([label in one.labels for label, one in pairs])
    assert accuracy(classifier) > within_reach - 0.05 > accuracy(plain) + 0.2


@pytest.mark.slow
def test_any_depth_mesh_or_export_gives_the_same_answers(trained, tmp_path):
    folder, classifier = trained
    expected = classifier.predict(TEXTS, top_k=3)
    classifier.export(tmp_path / "export")
    others = [
        classifier.predict(TEXTS, top_k=CLASSES),
        hypdist.load(folder / "run", mesh=hypdist.make_mesh(2, 4)).predict(TEXTS, top_k=3),
        hypdist.load(tmp_path / "export").predict(TEXTS, top_k=3),
        list(Shortcut(tmp_path / "export").predict(TEXTS, 3, 0)),
    ]
    if importlib.util.find_spec("faiss"):
        classifier.export(tmp_path / "indexed", index=True)
        others.append(hypdist.load(tmp_path / "indexed").predict(TEXTS, top_k=3))
    for found in others:
        assert [one.labels[:3] for one in found] == [one.labels for one in expected]
        np.testing.assert_allclose(
            [one.scores[:3] for one in found], [one.scores for one in expected], atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_program_for_another_runtime_has_them_too(trained, tmp_path, runtime):
    trained[1].export(tmp_path, to=runtime, top_k=RESCORED + 4)
    scores, ids = map(np.asarray, run(tmp_path, **bags(tmp_path, TEXTS)))
    expected = trained[1].predict(TEXTS, top_k=RESCORED + 4)
    assert [trained[1].labels[i] for i in ids[:, 0]] == [one.labels[0] for one in expected]
    np.testing.assert_allclose(scores, [one.scores for one in expected], rtol=1e-2, atol=1e-7)


@pytest.mark.slow
def test_an_added_class_gets_the_terms_of_its_text(trained):
    classifier = hypdist.load(trained[0] / "run")
    before = terms_of(classifier, "c3")
    classifier.add_classes({"new": "key3 key4 unknown"})
    assert terms_of(classifier, "new").keys() == {"key3", "key4"} and terms_of(classifier, "c3") == before
    assert accuracy(classifier) > accuracy(trained[1]) - 0.03


@pytest.mark.slow
def test_an_update_keeps_the_earlier_terms_and_adds_its_own(trained, tmp_path):
    folder, earlier = trained
    rows = rows_of(20, classes=range(150, 153)) + [("aardvark key7", "c7")] * 5
    settings = settings_of(tmp_path, train=rows, init_from=folder / "run", mesh="1x2", class_terms=None)
    for other in 0, 8:
        with pytest.raises(ValueError, match="keeps the earlier run's class_terms, 4"):
            job_of(dataclasses.replace(settings, class_terms=other))
    updated = hypdist.train(settings)
    assert terms_of(updated, "c3") == terms_of(earlier, "c3")
    assert [*terms_of(updated, "c7")][:2] == ["key7", "aardvark"] and "key151" in terms_of(updated, "c151")
    assert accuracy(updated) > accuracy(earlier) - 0.03 and accuracy(updated, range(150, 153)) > 0.9


@pytest.mark.slow
def test_a_checkpoint_predicts_as_it_was_validated(tmp_path):
    valid = rows_of(200, 1)
    hypdist.train(settings_of(tmp_path, valid=valid, steps=20, checkpoint_every=10, mesh="2x2"))
    earlier = hypdist.load(tmp_path / "run", checkpoint=10)
    assert earlier.model.class_terms.factors[0] > 0
    assert accuracy(earlier) == pytest.approx(RunFolder(tmp_path / "run").validation(10)["p@1"])


@pytest.mark.slow
def test_fitting_them_leaves_the_training_with_class_texts_as_it_was(tmp_path):
    texts = tmp_path / "classes.tsv"
    texts.write_text("label\ttext\n" + "".join(f"c{i}\tkey{i} name{i}\n" for i in range(CLASSES + 1)))
    first, second = (
        hypdist.train(settings_of(tmp_path, out=tmp_path / str(count), class_texts=texts, class_terms=count))
        for count in (0, 8)
    )
    for name, weights in first.model.head.get_weights().items():
        np.testing.assert_allclose(second.model.head.get_weights()[name], weights, atol=1e-6)
    assert terms_of(second, f"c{CLASSES}").keys() == {f"key{CLASSES}", f"name{CLASSES}"}
    assert "name3" in terms_of(second, "c3")


@pytest.mark.slow
@pytest.mark.sweep
def test_a_run_that_was_cut_short_and_extended_fits_on_rows_that_its_terms_lack(tmp_path):
    rows = [(f"word{i} common{i % 2}", i * 7 % 20) for i in range(400)]  # Only memory could tell the label.
    settings = settings_of(tmp_path, train=rows, steps=40, checkpoint_every=4, class_terms=64)

    def stop(line):
        if line["step"] == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hypdist.train(settings, callbacks=[stop])
    hypdist.train(dataclasses.replace(settings, steps=8))
    assert hypdist.train(settings).predict(["common0"])[0].scores[0] < 0.3
