"""An export's index, against the exact ranking of the same export."""

import concurrent.futures
import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from flax import nnx

import hypdist
from hypdist.cli import main
from hypdist.config.jobs import job_of
from hypdist.data.cache import Cache
from hypdist.data.classes import Classes
from hypdist.data.hierarchy import Hierarchy
from hypdist.encoders.custom.code import OwnCode
from hypdist.errors import UsageError
from hypdist.inference.classifier import Classifier
from hypdist.inference.index import building, files, host, ranking
from hypdist.inference.index.search import Effort, Kind
from hypdist.inference.ranker import Ranker
from hypdist.kernels import links
from hypdist.runs import checksums
from hypdist.runs.folder import RunFolder
from hypdist.sharding.mesh import with_auto_axes
from tests import pictures
from tests.cases import ALL, swept
from tests.pictures import pixels, write_folder
from tests.processes import HYPDIST, PIPES, succeed
from tests.small_run import config
from tests.tiny_model import write_model
from tools import launch
from tools.index import agreement, card_of

CLASSES, DIM = 6001, 12
WORDS = [f"{kind}{i}" for kind in ("key", "noise") for i in range(9)]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 3)) for seed in range(400)]


def untrained(folder, classes=CLASSES, mesh=(1, 1), own=None, **changes):
    """A classifier with a made-up table: clusters of directions, with biases and scales that differ."""
    settings = config(folder, **{"dim": DIM, "logit_scale": None} | changes)
    own = own or OwnCode()
    labels = [f"c{i:05}" for i in range(classes)]
    record = job_of(settings, own).record
    # The default logit scale suits the file's ten classes. Among thousands, all scores would be near 0.
    loss = dataclasses.replace(record.spec.model.loss, logit_scale=6 * record.spec.model.loss.logit_scale)
    record = dataclasses.replace(
        record,
        spec=dataclasses.replace(record.spec, model=dataclasses.replace(record.spec.model, loss=loss)),
        classes=Classes(labels, np.ones(classes, int), classes),
        hierarchy=Hierarchy.of([(label, f"group{i % 7}") for i, label in enumerate(labels)]),
    )
    rng, mesh = np.random.default_rng(0), with_auto_axes(hypdist.make_mesh(*mesh))
    with jax.set_mesh(mesh):
        model = record.new_model(own.encoder)
    dim = model.head.dim
    vectors = rng.normal(size=(60, dim))[rng.integers(60, size=classes)] + rng.normal(size=(classes, dim))
    vectors *= rng.uniform(0.9, 1.1, (classes, 1)) / np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = model.spec.head.rows_of_vectors(model.head, vectors.astype(np.float32), model.c())
    weights = {name: 0.02 * rng.normal(size=old.shape) for name, old in model.head.get_weights().items()}
    weights |= {name: np.moveaxis(one, 0, model.head.class_dims[name]) for name, one in rows.items()}
    model.head.set_weights(weights)
    if dim <= 3:  # The bag's output then has no fixed length. Untrained, it is too short to favour any class.
        model.encoder.embedding[...] *= 1000
    return Classifier(Ranker(model, record, record.inputs(own.featurize, Cache()), mesh))


def both(export, mesh="1x1", **options):
    """With the index, and without."""
    indexed = hypdist.load(export, mesh=mesh, **options)
    assert indexed._ranker.index is not None
    return indexed, hypdist.load(export, mesh=mesh, exact=True, **options)


def assert_near(indexed, exact, examples):
    same_best, recall, score_difference = agreement(indexed, exact, examples)
    assert same_best >= 0.99 and recall >= 0.98 and score_difference <= 0.01
    assert np.mean([one.scores[0] for one in exact.predict(examples)]) > 0.05  # Or any scores would be near.


def assert_same(found, expected, tolerance=1e-4):
    assert [one.labels for one in found] == [one.labels for one in expected]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.scores, other.scores, atol=tolerance)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    untrained(folder).export(folder / "model", index=True)
    return folder / "model"


@pytest.fixture(scope="module")
def pair(export):
    return both(export)


def test_it_gives_the_exact_ranking_from_a_shortlist_and_the_card_says_how_well(export, pair):
    assert_near(*pair, TEXTS)
    card = card_of(export)
    assert card["kind"] == "IVF77,PQ16x4fsr" and card["shortlist"] < 500 and card["probes"] < 77
    assert card["recall@5"] >= 0.99 and card["made-up queries"] == 1024
    assert 0 < card["mean difference of the best score"] <= 0.01


def test_the_sum_counts_the_classes_that_are_left_out(pair):
    """So flat a softmax has nearly all of its sum outside the shortlist."""
    (dataset,) = pair[0]._datasets(TEXTS[:16], [[]] * 16, None)
    found, expected = (next(one._ranker.rank(dataset, 5, sharpness=0.01))[1] for one in pair)
    assert np.exp(expected.log_p[:, 0]).max() < 0.001
    np.testing.assert_allclose(found.logsumexp, expected.logsumexp, atol=0.03)


def test_a_bag_is_answered_without_a_call_into_jax(pair, monkeypatch):
    expected = pair[0].predict(TEXTS[:3])
    monkeypatch.setattr(jax, "set_mesh", lambda _: pytest.fail("a program was about to run"))
    assert pair[0].predict(TEXTS[:3]) == expected
    with pytest.raises(pytest.fail.Exception):
        pair[1].predict(TEXTS[:3])


def test_an_answer_depends_on_neither_its_batch_nor_other_threads(pair):
    together = pair[0].predict(TEXTS)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        alone = [one for (one,) in pool.map(pair[0].predict, ([text] for text in TEXTS))]
    assert_same(alone, together, tolerance=1e-3)


def test_faiss_gets_the_same_bits_for_a_row_in_any_batch(pair):
    """It rounds its scores coarsely, so a last bit can change a shortlist, and with it the softmax's sum."""
    search, space = pair[0]._ranker.index.search, np.random.default_rng(0).normal(size=(20, DIM))
    coordinates = np.column_stack([space, np.sqrt(1 + np.square(space).sum(axis=1))]).astype(np.float32)
    points = host.HostPoints(coordinates, np.full((20, 1), 1e-6, np.float32))
    alone = zip(*(search._promising(points.take([row]), 9) for row in range(20)), strict=True)
    for together, parts in zip(search._promising(points, 9), alone, strict=True):
        np.testing.assert_array_equal(together, np.concatenate(parts))


def test_a_text_with_no_known_term_gets_the_exact_classes(pair):
    texts = ["unknown", "", "unknown too"]
    assert_same(*(one.predict(texts) for one in pair))


def test_too_few_classes_in_the_lists_that_are_read_widen_the_search(pair):
    ranker = pair[0]._ranker
    narrow = dataclasses.replace(ranker, index=dataclasses.replace(ranker.index, effort=Effort(2000, 1)))
    for one in Classifier(narrow).predict(TEXTS[:20], 400):
        assert len(set(one.labels)) == 400


@pytest.mark.slow
@pytest.mark.parametrize("k", [60, 400, ranking.MOST_RANKED + 1])
def test_any_k(pair, k):
    pairs = list(zip(*(one.predict(TEXTS[:16], k) for one in pair), strict=True))
    assert all(len(set(one.labels)) == k and one.scores == sorted(one.scores)[::-1] for one, _ in pairs)
    assert np.mean([len({*one.labels} & {*other.labels}) for one, other in pairs]) >= 0.98 * k


@pytest.mark.slow
def test_excluded_classes_leave_the_ranking_and_the_sum(pair):
    texts = [*TEXTS[:15], "unknown"]
    exclude = [one.labels[: 20 * row] for row, one in enumerate(pair[0].predict(texts, 300))]
    found, expected = (one.predict(texts, exclude=exclude) for one in pair)
    assert not any({*one.labels} & {*left_out} for one, left_out in zip(found, exclude, strict=True))
    assert_same(found, expected, tolerance=0.02)
    alone = [pair[0].predict([text], exclude=[one])[0] for text, one in zip(texts, exclude, strict=True)]
    assert_same(alone, found)


@pytest.mark.slow
def test_added_classes_are_ranked_with_the_others(export, tmp_path):
    pair = both(export)
    for classifier in pair:
        classifier.add_classes({"new": "key1"})
        classifier.add_classes({"also new": "key2 noise3"})
    assert pair[0]._ranker.index.scorer.indexed == CLASSES
    texts = ["key1", "key2 noise3"]
    assert [one.labels[0] for one in pair[0].predict(texts)] == ["new", "also new"]
    assert_same(*(one.predict(texts, exclude=[["new"], []]) for one in pair), tolerance=0.02)
    pair[0].export(tmp_path / "grown", index=True)
    assert hypdist.load(tmp_path / "grown")._ranker.index.scorer.indexed == CLASSES + 2


@pytest.mark.slow
def test_calibrate_and_eval_use_it_and_back_off_works(export, pair, tmp_path, capsys):
    def printed(*arguments):
        main([*map(str, arguments), "--mesh", "1x1"])
        return [*map(json.loads, capsys.readouterr().out.splitlines())]

    # Two labels in three are the best class, and the rest are other classes of its group.
    best = [int(one.labels[0][1:]) for one in pair[1].predict(TEXTS)]
    labels = [f"c{(one if row % 3 else abs(one - 7 * (one > 6))):05}" for row, one in enumerate(best)]
    rows, copy = tmp_path / "rows.tsv", shutil.copytree(export, tmp_path / "model")
    rows.write_text("label\ttext\n" + "".join(map("{}\t{}\n".format, labels, TEXTS)))
    printed("calibrate", copy, rows, "--back-off", "--target-precision", 0.6, "--json")
    assert card_of(copy) == card_of(export)

    found, expected = printed("predict", copy, rows), printed("predict", copy, rows, "--exact")
    assert found != expected and [one["scores"] for one in found] == [
        one.scores for one in hypdist.load(copy, mesh="1x1").predict(TEXTS)
    ]
    decisions = [[one["decision"] for one in lines] for lines in (found, expected)]
    assert np.mean(np.equal(*decisions)) > 0.95 and any(decisions[0])
    (found,), (expected,) = (printed("eval", copy, rows, "--json", *more) for more in ([], ["--exact"]))
    assert found != expected and found == pytest.approx(expected, abs=0.03)

    # With a threshold that no class reaches, an ancestor answers.
    decisions = []
    for classifier in both(copy):
        calibration = classifier._ranker.record.calibration
        rule = dataclasses.replace(calibration.rule, threshold=0.7)
        ranker = classifier._ranker.with_calibration(dataclasses.replace(calibration, rule=rule))
        decisions.append([str(one.decision) for one in Classifier(ranker).predict(TEXTS)])
    assert np.mean(np.equal(*decisions)) > 0.95 and any(one.startswith("group") for one in decisions[0])


def test_new_weights_are_not_ranked_by_the_old_index(export, capsys):
    classifier = hypdist.load(export, mesh="1x1")
    head = classifier.model.head
    head.set_weights(head.get_weights() | {"bias": 50.0 * (np.arange(CLASSES) == 4)})
    assert {one.labels[0] for one in classifier.predict(TEXTS[:3])} == {"c00004"}
    assert "its index is not used" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "head", swept([pytest.param(name, marks=pytest.mark.slow) for name in ALL], ["distance"])
)
def test_every_head(tmp_path, head):
    options = {
        "pv": {"loss": "binary"},
        "fgg": {"curvature": 0.5, "table_dtype": "bfloat16"},
        "hyperboloid": {"clamping_factor": 0.1},
        "distance": {"input_scale": 0.7, "learn_curvature": True},
        "poincare-busemann": {"dim": 64},
        "linear": {"dim": 3},
    }
    mesh = (2, 3) if head in ("distance", "fgg") else (1, 1)
    untrained(tmp_path, head=head, mesh=mesh, **options.get(head, {})).export(tmp_path / "model", index=True)
    assert_near(*both(tmp_path / "model", hypdist.make_mesh(*mesh)), [*TEXTS, "unknown"])


class Doubling(nnx.Module):
    def __call__(self, x):
        return 2 * x


def _numbers(folder, sparse):
    x = np.random.default_rng(0).normal(size=(200, 30)).astype(np.float32)
    if sparse:
        scipy.sparse.save_npz(folder / "rows.npz", x := scipy.sparse.csr_array(x * (x > 1)))
        np.save(folder / "rows.labels.npy", np.arange(200) % 10)
    else:
        np.savez(folder / "rows.npz", x=x, y=np.arange(200) % 10)
    return {"train": folder / "rows.npz"}, x


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["transformer", "dense", "sparse", "images", "own"])
@pytest.mark.sweep_beyond(1)
def test_every_encoder(tmp_path, encoder):
    changes, examples, own = {}, TEXTS[:200], {}
    if encoder == "transformer":
        changes = {"encoder": str(write_model(tmp_path / "bert"))}
    elif encoder == "images":
        changes = {"train": write_folder(tmp_path / "images", 4)}
        examples = [pixels(pictures.CLASSES[seed % 4], seed) for seed in range(20)]
    elif encoder == "own":
        table = dict(zip(TEXTS, np.random.default_rng(0).normal(0, 0.2, (len(TEXTS), DIM)), strict=True))
        own = {
            "encoder": Doubling(),
            "featurize": lambda texts: np.float32([table.get(t, [0] * DIM) for t in texts]),
        }
    else:
        changes, examples = _numbers(tmp_path, sparse=encoder == "sparse")
    unset = dict.fromkeys(("ngrams", "char_ngrams", "feature_dropout"))
    classifier, rng = untrained(tmp_path, own=OwnCode(**own), **unset | changes), np.random.default_rng(0)
    if encoder == "transformer":  # Its weights are zeros until training reads the pretrained ones.
        weights = nnx.state(classifier.model.body, nnx.Param)
        noise = jax.tree.map(lambda one: one + rng.normal(size=one.shape).astype(one.dtype), weights)
        nnx.update(classifier.model.body, noise)
    classifier.export(tmp_path / "model", index=True)
    assert_near(*both(tmp_path / "model", **own), examples)


@pytest.mark.slow
def test_a_table_smaller_than_a_shortlist_is_ranked_exactly(tmp_path):
    untrained(tmp_path, classes=3).export(tmp_path / "model", index=True)
    indexed, exact = both(tmp_path / "model")
    exclude = [[], ["c00001"], indexed.labels, []]
    assert_same(*(one.predict([*TEXTS[:3], ""], exclude=exclude) for one in (indexed, exact)))


@pytest.mark.parametrize(
    "link", [links.Identity(), links.Logarithm(), links.Acosh(), links.Asinh(), links.Asinh(0.2, 5.0)]
)
def test_the_links_on_the_host_are_those_of_the_kernels(link):
    products, floor = np.float32([[-30, -3.3, 0, 0.5, 1.2, 3.3, 3.4, 30]]), np.float32([[1.1]])
    expected, _ = jax.jit(link.__call__)(products, floor)
    np.testing.assert_allclose(host.host_link(link)(products, floor), expected, rtol=1e-5)


def test_the_kind_follows_the_table():
    sizes = (4096, 128), (10**5, 4), (10**7, 32), (225_997, 128)
    kinds = ["IVF1,Flat", "IVF316,Flat", "IVF3162,PQ36x4fsr", "IVF475,PQ66x4fsr"]
    assert [Kind.suited_to(*size).name for size in sizes] == kinds


@pytest.mark.slow
def test_an_index_that_misses_its_target_is_not_written(pair, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(building, "_least_effort", lambda *_: Effort(128, 1))
    pair[0].export(out := tmp_path / "model", index=True)
    assert "warning: no index is written" in capsys.readouterr().err
    assert not list(out.glob("index.*")) and "## Index" not in (out / "README.md").read_text()
    assert hypdist.load(out).predict(TEXTS[:1])[0].labels == pair[1].predict(TEXTS[:1])[0].labels


@pytest.mark.slow
def test_given_queries_tune_and_measure_it(export, tmp_path, capsys):
    def run(texts):
        (tmp_path / "queries.txt").write_text("\n".join(texts))
        options = ["--index", "--queries", tmp_path / "queries.txt", "--mesh", "1x1"]
        main([*map(str, ["export", export, tmp_path / "model", *options])])

    with pytest.raises(SystemExit):
        run(TEXTS[:199] + ["unknown"] * 9)
    assert "at least 200 queries" in capsys.readouterr().err and not (tmp_path / "model").exists()
    run([*TEXTS, "", "unknown"])
    assert card_of(tmp_path / "model")["given queries"] == 200
    assert_near(*both(tmp_path / "model"), TEXTS)


@pytest.mark.parametrize(
    "options, message",
    [({"index": True, "to": "onnx"}, "cannot have an index"), ({"queries": TEXTS}, "no effect")],
)
def test_options_that_do_not_go_together(pair, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        pair[0].export(tmp_path / "model", **options)


@pytest.mark.parametrize("name", ["index.safetensors", "index.json"])
def test_a_damaged_index_is_refused(export, tmp_path, name):
    copy = shutil.copytree(export, tmp_path / "model")
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(UsageError, match=f"{name} is not what was exported"):
        hypdist.load(copy, mesh="1x1")
    checksums.write(copy)
    with pytest.raises(UsageError, match=r"cannot read the index.*--exact"):
        hypdist.load(copy, mesh="1x1")


@pytest.mark.parametrize(
    "name, change",
    [
        ("entries", lambda entries: entries | 128),  # Lists that do not exist.
        ("entries", lambda entries: entries[:, 1:]),
        ("entries", lambda entries: entries[1:]),
        ("codebook", lambda codebook: codebook[:, 1:]),
        ("projection", lambda projection: projection[:, 1:]),
        ("reaches", lambda reaches: reaches[1:]),
        ("sample", lambda sample: sample + CLASSES),
    ],
)
def test_arrays_that_do_not_fit_are_refused(export, pair, tmp_path, name, change):
    copy = shutil.copytree(export, tmp_path / "model")
    arrays = safetensors.numpy.load_file(export / "index.safetensors")
    arrays[name] = np.ascontiguousarray(change(arrays[name]))
    safetensors.numpy.save_file(arrays, copy / "index.safetensors")
    with pytest.raises(UsageError, match=r"cannot read the index.*--exact"):
        files.read(RunFolder(copy), pair[1].model, pair[1]._ranker.mesh)


def test_an_index_of_other_weights_is_refused(export, tmp_path):
    other = hypdist.load(export, mesh="1x1", exact=True)
    other.model.head.set_weights({name: -one for name, one in other.model.head.get_weights().items()})
    other.export(tmp_path / "model")
    for path in export.glob("index.*"):
        shutil.copy(path, tmp_path / "model")
    with pytest.raises(UsageError, match="made for other weights"):
        hypdist.load(tmp_path / "model", mesh="1x1")


def test_without_faiss_the_error_names_the_extra(export, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(UsageError, match=r"\[index\].*--exact"):
        hypdist.load(export, mesh="1x1")
    with pytest.raises(UsageError, match=r"\[index\]"):
        hypdist.load(export, mesh="1x1", exact=True).export(tmp_path / "model", index=True)
    assert not (tmp_path / "model").exists()


def test_a_point_that_is_not_finite_is_reported(pair):
    (dataset,) = pair[0]._datasets(TEXTS[:2], [[]] * 2, None)
    dataset.features.weights.values[0] = np.nan
    with pytest.raises(UsageError, match="not finite"):
        list(pair[0]._ranker.predict([dataset], 5))


@pytest.mark.slow
@pytest.mark.sweep
def test_several_processes_rank_exactly_and_build_none(export, pair, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("\n".join(TEXTS[:5]))
    launcher = [sys.executable, launch.__file__, "2", *HYPDIST]
    ((_, output, errors),) = succeed([subprocess.Popen([*launcher, "predict", export, texts], **PIPES)])
    assert "do not use the index" in errors
    scores = [json.loads(line)["scores"] for line in output.splitlines()]
    np.testing.assert_allclose(scores, [one.scores for one in pair[1].predict(TEXTS[:5])], atol=1e-5)
    refused = subprocess.run([*launcher, "export", export, tmp_path / "model", "--index"], **PIPES)
    assert refused.returncode and "one process must build an index" in refused.stderr
