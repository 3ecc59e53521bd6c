import dataclasses
import json

import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.config.jobs import job_of
from hypdist.config.open_settings import NEUTRAL
from hypdist.encoders import schedules
from hypdist.encoders.custom.code import OwnCode
from hypdist.model.kinds import HEADS, PARTS, build_head
from hypdist.runs.spec import RunSpec, joined
from tests.cases import ALL, each, swept
from tests.small_run import logged, pretend_saved, write_rows


@pytest.fixture
def plain(tmp_path):
    return hypdist.Config(train=write_rows(tmp_path / "rows.tsv"), out=tmp_path / "run")


def spec_of(config, own=None, **changes):
    return job_of(dataclasses.replace(config, **changes), own).record.spec


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 512])
@pytest.mark.parametrize("head", swept(ALL))
@pytest.mark.sweep_beyond(2)
def test_every_head_learns_with_its_defaults(tmp_path, head, dim):
    files = {"train": write_rows(tmp_path / "a.tsv", 500), "valid": write_rows(tmp_path / "b.tsv", seed=1)}
    hypdist.train(hypdist.Config(**files, out=tmp_path / "run", head=head, dim=dim, mesh="1x1"))
    assert np.isfinite(logged(tmp_path / "run", "gradient_norm")).all()
    assert logged(tmp_path / "run", "valid/p@1")[-1][1] >= 0.95


def test_defaults_follow_the_head_that_a_run_inherits(plain, tmp_path):
    parent = pretend_saved(dataclasses.replace(plain, head="fgg", dim=8, out=tmp_path / "parent"))
    assert spec_of(plain).model.names["head"] == "hyperboloid-busemann"
    assert spec_of(plain).schedule.learning_rate != parent.spec.schedule.learning_rate
    assert spec_of(plain, init_from=tmp_path / "parent") == parent.spec


@pytest.mark.parametrize("given", [{}, {"dim": 64}, {"dim": 32, "learning_rate": 0.02, "head": "fgg"}])
def test_a_config_that_went_through_json_trains_the_same(plain, given):
    config = dataclasses.replace(plain, **given)
    fields = json.loads(json.dumps(dataclasses.asdict(config), default=str))
    assert spec_of(hypdist.Config(**fields)) == spec_of(config)
    assert hypdist.Config(**fields | {"train": plain.train, "out": plain.out}) == config
    assert spec_of(config).model.head.dim == given.get("dim", 128)
    assert spec_of(hypdist.Config(**fields | {"dim": 5})).model.head.dim == 5


def test_configs_that_train_differently_are_not_equal(plain):
    assert plain.dim is None and dataclasses.replace(plain, dim=64) != plain
    assert hash(plain) == hash(dataclasses.replace(plain))


def test_a_spec_holds_plain_values_and_goes_through_json(plain):
    spec = spec_of(plain, dim=np.int64(8), learning_rate=np.float32(0.5), max_norm=None)
    assert {type(value) for value in spec.settings().values()} <= {int, float, str, bool, type(None)}
    assert RunSpec.of(joined(json.loads(json.dumps(spec.sections())))) == spec


def test_a_spec_and_the_config_show_the_same_defaults():
    fields = [field for kinds in PARTS for spec in kinds.values() for field in dataclasses.fields(spec)]
    assert {field.name: field.default for field in fields if field.name in NEUTRAL}.items() <= NEUTRAL.items()
    assert {field.name for field in fields} - NEUTRAL.keys() == {"padded", "radius", "source"}


def test_an_open_setting_keeps_its_value_and_a_given_one_must_be_repeated(plain):
    began = pretend_saved(dataclasses.replace(plain, dim=8)).spec
    pretend_saved(dataclasses.replace(plain, dim=8, learning_rate=0.5))
    assert spec_of(plain, dim=8).schedule == dataclasses.replace(began.schedule, learning_rate=0.5)
    with pytest.raises(ValueError, match="dim 8, not 128"):
        spec_of(plain)


@pytest.mark.parametrize(
    "file, options, reason",
    [
        (
            "rows.tsv",
            {"clamping_factor": 1.0},
            "no such setting, which is for poincare, poincare-pp, hyperboloid, pv",
        ),
        ("rows.tsv", {"curvature": 2.0, "head": "linear"}, "head linear has no such setting"),
        ("rows.tsv", {"learn_curvature": True, "head": "cosine"}, "head cosine has no such setting"),
        ("rows.tsv", {"max_norm": 2.0, "head": "cosine"}, "ignores its input's length"),
        ("rows.tsv", {"sampler": "popularity"}, "there are no --negatives"),
        ("rows.tsv", {"negatives": 5, "loss": "binary"}, "loss binary has no such setting"),
        ("rows.tsv", {"label_smoothing": 0.1, "loss": "binary"}, "which is for softmax"),
        ("rows.tsv", {"profile": "13:14", "steps": 12}, "the run ends at step 12"),
        ("dense.npz", {"ngrams": 2}, "the rows are not texts"),
        ("dense.npz", {"max_features": 2}, "features are kept"),
        ("sparse.txt", {"char_ngrams": 3}, "the rows are not texts"),
        ("sparse.txt", {"label_column": "topic"}, "without columns"),
    ],
)
def test_an_option_without_effect_is_refused_with_the_reason(plain, tmp_path, file, options, reason):
    np.savez(tmp_path / "dense.npz", x=np.eye(3), y=np.arange(3))
    (tmp_path / "sparse.txt").write_text("0 1:1\n1 2:1\n2 3:1\n")
    name, *others = options
    with pytest.raises(ValueError, match=f"{name} .* has no effect: .*{reason}"):
        hypdist.train(dataclasses.replace(plain, train=tmp_path / file, **options))
    assert not plain.out.exists()
    rest = {"train": tmp_path / file} | {other: options[other] for other in others}
    assert spec_of(plain, **rest, **{name: NEUTRAL[name]}) == spec_of(plain, **rest)


def test_so_is_one_that_a_users_encoder_would_not_see(plain):
    with pytest.raises(ValueError, match=r"feature_dropout 0\.5 has no effect"):
        spec_of(plain, OwnCode(nnx.Module()), feature_dropout=0.5)
    with pytest.raises(ValueError, match="ngrams 2 has no effect"):
        spec_of(plain, OwnCode(nnx.Module(), len), ngrams=2)
    assert spec_of(plain, OwnCode(nnx.Module()), ngrams=2).model.head.dim == 64


@pytest.mark.parametrize("name", ["hyperboloid-busemann", "fgg", "distance"])
def test_init_scale_shrinks_the_class_rows(name):
    drawn, shrunk = (build_head(name, 3, 5, rngs=nnx.Rngs(0), init_scale=s).get_weights() for s in (1, 0.1))
    for parameter, value in drawn.items():
        part = np.s_[:, 1:] if name == "distance" else ...
        factor = 1 if parameter == "log_scale" else 0.1
        np.testing.assert_allclose(shrunk[parameter][part], factor * value[part], rtol=1e-5)


@pytest.mark.parametrize("dim", [8, 128])
def test_the_steps_grow_smoothly_with_the_rows(dim):
    counts = [int(rows) for rows in 10 * 1.1 ** np.arange(170)]
    steps = np.array([schedules.steps(rows, dim, schedules.batch_size(rows)) for rows in counts])
    growth = steps[1:] / steps[:-1]
    assert growth.min() >= 1 and growth.max() < 1.12 and steps[-1] > 1000 * steps[0]


def test_a_batch_size_of_ones_own_keeps_the_epochs():
    batch = schedules.batch_size(51_200)
    steps, more = (schedules.steps(51_200, 128, size) for size in (batch, batch // 4))
    assert more == pytest.approx(4 * steps, abs=2)


@pytest.mark.parametrize("head", each("hyperboloid-busemann", "distance"))
def test_a_heads_logit_gap_is_that_of_its_logits(head):
    spec = HEADS.spec({"head": head, "dim": 2, "curvature": 0.5})
    built = spec.build(1, c := spec.new_curvature(), nnx.Rngs(0))
    rows = spec.rows_pointing_at(built, np.float32([[spec.row_length(1.3), 0]]), c)
    built.set_weights({name: np.moveaxis(rows[name], 0, dim) for name, dim in built.class_dims.items()})
    along, across = built(hypdist.lift(built, 1.3 * np.eye(2), c=c), c)[:, 0]
    assert along - across == pytest.approx(spec.logit_gap(1.3), rel=5e-3)


@pytest.mark.parametrize("labels, factor", [(1, 1), (2, 2**0.5), (9, 2)])
def test_the_binary_losss_logit_scale_grows_with_the_labels_of_a_row(plain, labels, factor):
    def scale(count):
        rows = [(f"word{i}", [(i + j) % 20 for j in range(count)]) for i in range(20)]
        return spec_of(plain, train=rows, loss="binary").model.loss.logit_scale

    assert scale(labels) / scale(1) == pytest.approx(factor, rel=0.01)


def test_a_given_logit_scale_gets_the_radius_that_suits_it(plain):
    def logit_gap(**given):
        model = spec_of(plain, **given).model
        return model.loss.logit_scale * model.head.logit_gap(model.encoder.radius * model.head.input_scale)

    for given in {"logit_scale": 1.0}, {"logit_scale": 20.0, "head": "pv"}, {"input_scale": 3.0}:
        assert logit_gap(**given) == pytest.approx(logit_gap(), rel=0.05)
