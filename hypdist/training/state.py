"""A run's state: its model, with an optimizer."""

from __future__ import annotations

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from hypdist import optim
from hypdist.errors import UsageError
from hypdist.manifolds.parameters import ManifoldParam
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.optim.transform import RiemannianState
from hypdist.runs.record import Record
from hypdist.runs.spec import RunSpec, Schedule

_PROJECTION_FACTOR = 0.1
"""Multiplies the learning rate of the projection after the encoder's body, whose weights move every logit."""

_SCALARS_FACTOR = 0.05
"""Multiplies the learning rate of each class's scale and bias, if the encoder's output has a fixed radius.

That radius bounds the logits, and at the full learning rate these two would undo the bound.
"""


def training_blueprint(
    record: Record,
    mesh: Mesh,
    own: nnx.Module | None = None,
    rule: optax.GradientTransformation | None = None,
) -> Blueprint:
    """Describes the state that training updates: the model, its optimizer, and any table for class texts.

    `own` is the user's own encoder and `rule` their own optimizer, if they gave them.
    """

    def new_model(own: nnx.Module | None) -> Model:
        _annotate(model := record.new_model(own), record.spec)
        return model

    has_texts = bool(record.spec.data.texts_digest)
    blueprint = Blueprint(new_model, mesh, own, rule or _optimizer(record.spec), texts=has_texts)
    nodes = jax.tree.leaves(blueprint.shapes["model"], is_leaf=lambda node: isinstance(node, nnx.Variable))
    if rule and any(isinstance(node, ManifoldParam) for node in nodes) and not is_riemannian(blueprint):
        raise UsageError(
            "this model has points, which your optimizer would move off their manifold; end its chain with "
            "hypdist.riemannian_adam, or choose a head without points"
        )
    return blueprint


def is_riemannian(blueprint: Blueprint) -> bool:
    state = nnx.merge(blueprint.graph, blueprint.shapes)["optimizer"].opt_state
    parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, RiemannianState))
    return any(isinstance(part, RiemannianState) for part in parts)


def rates(schedule: Schedule) -> optax.Schedule:
    peak, warmup = schedule.learning_rate, schedule.warmup or 0
    rest = max(schedule.steps - warmup, 1)
    falling = {
        "linear": optax.linear_schedule(peak, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(peak, rest),
        "constant": optax.constant_schedule(peak),
    }[schedule.schedule]
    rising = optax.linear_schedule(peak / (warmup + 1), peak, warmup) if warmup else None
    return optax.join_schedules([rising, falling], [warmup]) if rising else falling


def _optimizer(spec: RunSpec) -> optax.GradientTransformation:
    rule = getattr(optim, f"riemannian_{spec.optimizer.optimizer}")(
        rates(spec.schedule),
        weight_decay=spec.optimizer.weight_decay,
        stochastic_rounding=spec.model.head.table_dtype != "float32",
    )
    limit = spec.optimizer.clip_norm
    return optax.chain(optax.clip_by_global_norm(limit), rule) if limit else rule


def _annotate(model: Model, spec: RunSpec) -> None:
    """Notes on each parameter whether it is trained, at what rate, and whether it decays."""
    schedule, frozen = spec.schedule, spec.model.encoder.freeze_encoder
    in_body = {id(node) for _, node in nnx.iter_graph(model.body)}
    if frozen:
        model.body.eval()
    for path, node in nnx.iter_graph(model):
        if not isinstance(node, nnx.Param):
            continue
        if id(node) in in_body and frozen:
            node.set_metadata(frozen=True)
        elif id(node) in in_body and schedule.encoder_rate:
            node.set_metadata(learning_rate_factor=schedule.encoder_rate / schedule.learning_rate)
        elif id(node) not in in_body and path[0] == "encoder":
            node.set_metadata(learning_rate_factor=_PROJECTION_FACTOR)
        elif (
            path[0] == "head" and path[-1] in ("bias", "log_scale") and getattr(model.encoder, "radius", None)
        ):
            node.set_metadata(learning_rate_factor=_SCALARS_FACTOR)
        if (
            spec.optimizer.weight_decay
            and not spec.optimizer.decays_all
            and (node.ndim < 2 or path[-1] == "bias")
        ):
            node.set_metadata(decays=False)
