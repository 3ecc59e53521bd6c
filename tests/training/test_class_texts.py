import dataclasses
import json

import numpy as np
import optax
import pytest
from flax import nnx

import hypdist
from hypdist.cli import main
from hypdist.config.jobs import job_of
from hypdist.data.class_texts import WithTexts
from hypdist.model.kinds import HEADS
from hypdist.sharding.processes import BatchShare
from hypdist.training import class_texts
from tests.cases import assert_close, swept
from tests.small_run import LABELS, config, logged
from tests.tiny_model import write_model

TEXTS = {label: f"key{i}" for i, label in enumerate(LABELS)}


def write_texts(path, texts):
    path.write_text(
        "label\ttext\n" + "".join(f"{label}\t{text}\n" for label, text in texts), encoding="utf-8"
    )
    return path


def named(folder, texts=None, **changes):
    given = write_texts(folder / "texts.tsv", (texts or TEXTS | {"new": "fresh words"}).items())
    return config(folder, **{"class_texts": given, "dim": 16, "steps": 8} | changes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = named(tmp_path_factory.mktemp("named"), exclude_own_class=True, steps=20, logit_scale=4.0)
    return settings, hypdist.train(settings)


def test_a_class_with_no_row_is_predicted_from_its_text_and_reported_apart(trained):
    found = trained[1].evaluate(["fresh", "key1 noise2", "key2 noise1"], ["new", "001", "absent"])
    assert (found["accuracy/0"], found["accuracy/10-99"], found["p@1"]) == (1, 1, pytest.approx(2 / 3))
    assert (found["labels_without_rows"], found["unseen_labels"], found["excluded_pairs"]) == (1, 1, 0)


def test_an_export_holds_plain_rows_and_still_leaves_out_a_rows_own_class(trained, tmp_path):
    trained[1].export(tmp_path / "export")
    loaded = hypdist.load(tmp_path / "export", mesh=hypdist.make_mesh(1, 1))
    assert b'"texts' not in (tmp_path / "export/model.safetensors").read_bytes()
    own, other = loaded.predict([" key3 ", "key3 noise1"], top_k=11)
    assert (len(own.labels), "003" in own.labels, other.labels[0]) == (10, False, "003")
    assert sum(own.scores) == pytest.approx(1, abs=1e-5)
    assert trained[1].predict([" key3 ", "key3 noise1"], top_k=11) == [own, other]


def test_a_filter_file_takes_pairs_out_of_the_ranking(trained, tmp_path, capsys):
    rows = write_texts(
        tmp_path / "rows.tsv", [("001", "key1 noise1"), ("002", "key2 noise1"), ("003", "key3")]
    )
    command = [
        "eval",
        str(trained[0].out),
        str(rows),
        "--json",
        "--mesh",
        "1x1",
        "--filter",
        str(tmp_path / "f"),
    ]
    (tmp_path / "f").write_text("1 002\n0 005\n\n0\t005\n2 what\n")
    main(command)
    printed = capsys.readouterr()
    assert [json.loads(printed.out)[name] for name in ("p@1", "excluded_pairs")] == [pytest.approx(1 / 3), 3]
    (tmp_path / "f").write_text("1 002\n0 who\n2 what\n")
    with pytest.raises(SystemExit):
        main(command)
    assert "2 of its 3 pairs name no class" in capsys.readouterr().err
    assert trained[1].predict(["key1 noise1"], exclude=[["001"]])[0].labels[0] != "001"
    (tmp_path / "f").write_text("3 001\n")
    with pytest.raises(SystemExit):
        main(command)
    assert "names row 3, and the rows go from 0 to 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("head", ["hyperboloid-busemann", "fgg", "distance", "poincare"])
@pytest.mark.sweep_beyond(2)
def test_classes_are_added_without_training(tmp_path, head):
    classifier = hypdist.train(config(tmp_path, head=head, dim=32, steps=30, mesh="2x2", logit_scale=4.0))
    before = classifier.model.head.get_weights()
    classifier.add_classes({"b": "noise1 noise2", 70: "noise3", "a": "noise4 noise5"})
    assert classifier.labels[10:] == [70, "a", "b"]
    for name, dim in classifier.model.head.class_dims.items():
        np.testing.assert_array_equal(
            classifier.model.head.get_weights()[name].take(range(10), dim), before[name]
        )
    classifier.export(tmp_path / "export")
    found = hypdist.load(tmp_path / "export").predict(["noise1 noise2", "noise3", "key4 noise3"], top_k=1)
    assert [one.labels for one in found] == [["b"], [70], ["004"]]
    with pytest.raises(ValueError, match="has 1 of these classes already, such as 70"):
        classifier.add_classes({"70": "again", "c": "other"})
    with pytest.raises(ValueError, match="has 1 of these classes already, such as 007"):
        classifier.add_classes({7: "as a spreadsheet saves it"})


@pytest.mark.parametrize(
    "texts, message",
    [
        ([("001", "a"), ("002", "b"), ("001", "c")], "gives 001 two texts, 'a' and 'c'"),
        ([("x", "a"), ("y", "b")], "has none of the training labels: it has 'x' where they have '000'"),
        ([("001", "a"), ("", "b")], "row 2: expected one label and its text"),
        ([("001", " ")], "no class with a text"),
    ],
)
def test_a_file_that_cannot_be_right_is_refused(tmp_path, texts, message):
    with pytest.raises(ValueError, match=message):
        job_of(config(tmp_path, class_texts=write_texts(tmp_path / "texts.tsv", texts)))


def test_texts_go_by_label_whatever_the_file_lacks_or_repeats(tmp_path, capsys):
    texts = [("zz", "z"), ("005", "five"), ("003", ""), ("001", "one"), ("005", "five")]
    classes = job_of(config(tmp_path, class_texts=write_texts(tmp_path / "texts.tsv", texts))).record.classes
    found = {label: text for label, text in zip(classes.labels, classes.texts, strict=True) if text}
    assert found == {"001": "one", "005": "five", "zz": "z"} and classes.untrained.tolist() == [10]
    assert "empty texts are left out: 1, the first for the label 003" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no --class-texts to find it by"):
        job_of(config(tmp_path, exclude_own_class=True))


def test_other_texts_do_not_resume_a_run(trained, tmp_path):
    other = write_texts(tmp_path / "texts.tsv", TEXTS.items())
    with pytest.raises(ValueError, match="holds a run with other --class-texts"):
        job_of(dataclasses.replace(trained[0], class_texts=other))


@pytest.mark.parametrize("frequencies", [None, hypdist.Frequencies([4, 4, 90, *[3, 5] * 4], 3)])
def test_a_sample_stands_for_all_classes(tmp_path, frequencies):
    job = job_of(named(tmp_path))
    source = WithTexts(
        job.training_data(), job.record.classes, job.class_texts().features, 3, 0, 2, frequencies
    )
    totals = np.zeros(11)
    for epoch in range(600):
        ids, log_weights, *_ = source.batch(np.array([0, 4]), 2, BatchShare(), epoch).classes
        assert frequencies is None or log_weights[ids == 2].tolist() == [0]  # It is due a draw of its own.
        totals[ids[ids < 11]] += np.exp(log_weights[ids < 11]) / 600
    np.testing.assert_allclose(totals, 1, atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("negatives", [None, 11])
@pytest.mark.sweep_beyond(1)
def test_training_equals_that_of_the_definition(tmp_path, monkeypatch, negatives):
    """With few classes each step encodes them all, so the rows are exactly their text's plus their own."""
    options = {"optimizer": "sgd", "learning_rate": 0.5, "schedule": "constant", "feature_dropout": 0.0}
    settings = named(tmp_path, TEXTS, head="linear", batch_size=100, steps=4, negatives=negatives, **options)
    monkeypatch.setattr(class_texts, "TEXTS_WORTH", 0)
    job, head = job_of(settings), hypdist.train(settings).model.head
    batch, texts = job.training_data().batch(np.arange(100), 100, BatchShare()), job.class_texts().features
    model = hypdist.train(dataclasses.replace(settings, out=tmp_path / "start", learning_rate=1e-12)).model
    model.encoder.class_axis = None  # So that it runs outside a mesh.
    model.head.kernel[...] -= model.activations(texts.read(np.arange(10), 10, BatchShare()))

    def rows(model):
        return model.head.kernel[...] + model.activations(texts.read(np.arange(10), 10, BatchShare()))

    def loss(model):
        logits = model.lifted(model.activations(batch.features)).x @ rows(model).T + model.head.bias[...]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels[:, 0]).mean()

    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    for _, found in logged(settings.out, "loss"):
        expected, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        assert found == pytest.approx(float(expected), rel=1e-4)
    assert_close(head.get_weights()["kernel"], rows(model), 1e-4)


KINDS = [
    {"negatives": 3, "exclude_own_class": True},
    {"negatives": 3, "clip_norm": 0.1, "head": "distance"},
    {"loss": "binary", "head": "fgg", "batch_size": 6},
    {"encoder": "model", "batch_size": 6},
    {"encoder": "model", "batch_size": 6, "negatives": 3},
    {"encoder": "model", "freeze_encoder": True, "negatives": 3},
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", swept(KINDS, kept=[KINDS[0], KINDS[3]]), ids=str)
@pytest.mark.sweep_beyond(1)
def test_the_losses_are_the_same_on_another_mesh_and_across_a_resume(tmp_path, kind):
    if "encoder" in kind:
        kind = kind | {"encoder": str(write_model(tmp_path / "model"))}
    whole = named(tmp_path, dict([*TEXTS.items()][2:]) | {"new": "noise1"}, **kind)
    other = dataclasses.replace(whole, out=tmp_path / "other", mesh="2x2")

    def interrupt(line):
        if line["step"] == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hypdist.train(other, callbacks=[interrupt])
    heads = [hypdist.train(one).model.head for one in (whole, dataclasses.replace(other, mesh="1x3"))]
    np.testing.assert_allclose(logged(other.out, "loss"), logged(whole.out, "loss"), atol=2e-4)
    assert_close(heads[1].get_weights(), heads[0].get_weights(), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", swept(HEADS))
@pytest.mark.sweep_beyond(1)
def test_each_head_learns_with_texts_and_places_a_class_that_has_only_one(tmp_path, head):
    narrow = {} if head == "distance" else {"table_dtype": "bfloat16"}
    classifier = hypdist.train(named(tmp_path, head=head, dim=64, steps=4, **narrow))
    assert classifier.evaluate([*TEXTS.values(), "fresh"], [*LABELS, "new"])["p@1"] == 1


@pytest.mark.slow
def test_at_the_end_a_row_leans_toward_its_text_by_how_few_examples_it_has(tmp_path):
    options = {"encoder": str(write_model(tmp_path / "model")), "head": "linear", "steps": 2}
    plain = hypdist.train(config(tmp_path, out=tmp_path / "plain", dim=16, **options))
    classifier = hypdist.train(settings := named(tmp_path, TEXTS, **options))
    texts = classifier.model.activations(
        job_of(settings).class_texts().features.read(np.arange(10), 10, BatchShare())
    )
    rows = plain.model.head.get_weights()["kernel"]
    leaning = rows / (length := np.linalg.norm(rows, axis=1, keepdims=True)) + 5 / 12 * texts
    expected = length * leaning / np.linalg.norm(leaning, axis=1, keepdims=True)
    assert_close(classifier.model.head.get_weights()["kernel"], expected, 1e-4)
