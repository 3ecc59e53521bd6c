"""The whole prediction as one function of plain arrays, with no loop and no mesh."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.encoders.featurizer import PortableInput
from hypdist.errors import UsageError
from hypdist.heads.prepared import all_planes
from hypdist.inference.ranker import Ranker
from hypdist.inference.rescoring import RESCORED, raised
from hypdist.kernels.tile import Formula, Planes
from hypdist.manifolds.vectors import norm
from hypdist.model.class_terms import ClassTerms
from hypdist.model.module import exact_products
from hypdist.model.scores import Evidence, ScoreMap
from hypdist.sharding.arrays import arrays_of
from hypdist.sharding.gathering import on_host
from hypdist.sharding.peers import is_leader
from hypdist.sharding.table import unpadded

OUTPUTS = ("probabilities", "classes")

_EXCLUDED = -1e30
"""The logit of an excluded class, before it is scaled."""


@dataclasses.dataclass(frozen=True)
class Function:
    """What an exported program computes: the weights and a batch's `inputs` in, and the `OUTPUTS` out."""

    inputs: dict[str, PortableInput]
    weights: dict[str, np.ndarray]
    """The model's float arrays and class terms, with precomputed `Planes` in place of the head's parameters.

    They are passed as an argument, as a program's own constants may not exceed 2 GB.
    """
    k: int
    score_map: ScoreMap
    graph: nnx.GraphDef
    state: nnx.State
    names: list[str]
    """The name of each leaf of `state`, in order."""

    @classmethod
    def of(cls, ranker: Ranker, k: int) -> Function:
        model, record = ranker.model, ranker.record
        if record.spec.model.encoder.arguments or record.featurizer is None:
            raise UsageError("only hypdist's own encoders are converted; export without --to")
        model.eval()
        with jax.set_mesh(ranker.mesh):
            graph, state = nnx.split(model)
            arrays = unpadded(model, named := arrays_of(state), keep=is_leader())
            planes = nnx.jit(lambda model: all_planes(model.head, model.c()))(model)
        weights = {
            name: array
            for name, array in arrays.items()
            if not name.startswith("head.") and (array.dtype.kind == "f" or name.startswith("class_terms."))
        }
        count = len(record.classes)
        weights |= {
            f"planes.{name}": on_host(one, is_leader())[:count] for name, one in planes._asdict().items()
        }
        inputs = record.featurizer.portable_inputs()
        if record.spec.data.exclude_own_class:
            inputs = inputs | {"excluded": PortableInput("int32", ("batch", "exclusions"))}
        return cls(inputs, weights, min(k, count), record.score_map(model), graph, state, [*named])

    def __call__(self, weights: Mapping[str, Array], *arrays: Array) -> tuple[Array, Array]:
        leaves, tree = jax.tree.flatten(self.state)
        # A leaf that is not in `weights`, such as the head's or an integer one, keeps its value in `state`.
        leaves = [weights.get(name, leaf) for name, leaf in zip(self.names, leaves, strict=False)]
        model = nnx.merge(self.graph, jax.tree.unflatten(tree, leaves))
        given = dict(zip(self.inputs, arrays, strict=True))
        with exact_products():
            output = model.spec.encoder.portable_output(model.encoder, given)
            x, c = model.head.checked_input(model.lifted(output).x, model.c())
        planes = Planes(*(weights[f"planes.{name}"] for name in Planes._fields))
        formula = Formula(model.head.link)
        logits = formula.logits(formula.queries(model.head.points(x, c), x[:, 0]), planes)[0]
        if "excluded" in given:
            every = np.arange(len(planes.time), dtype=np.int32)
            logits = jnp.where(jnp.any(given["excluded"][:, :, None] == every, axis=1), _EXCLUDED, logits)
        logits *= self.score_map.sharpness * model.spec.loss.logit_scale
        least = 2 if model.class_terms is None else RESCORED  # The best's score may depend on the second's.
        depth = min(max(self.k, least), len(planes.time))
        best, ids = jax.lax.top_k(logits, depth)
        log_mass = jnp.log(jnp.sum(jnp.exp(logits - best[:, :1]), axis=1, keepdims=True))
        log_p, logsumexp = best - best[:, :1] - log_mass, best[:, :1] + log_mass
        if model.class_terms is not None:
            classes = jnp.where(best > _EXCLUDED / 1e10, ids, ids[:, :1])  # As `Rescorer.signals` pads.
            bonuses = _bonuses(model.class_terms, given["ids"], given["values"], classes)
            log_p, growth = raised(log_p, self.score_map.sharpness * bonuses, jnp)
            log_p, order = jax.lax.top_k(log_p, depth)
            log_p = jnp.minimum(log_p - growth, 0.0)  # With an integer, jax2onnx goes on in float64.
            ids, logsumexp = jnp.take_along_axis(ids, order, axis=1), logsumexp + growth
        has_own = jnp.zeros_like(log_mass)
        if "excluded" in given:
            has_own = jnp.any(given["excluded"] >= 0, axis=1, keepdims=True).astype(log_mass.dtype)
        scores = self.score_map.scores(Evidence(log_p, logsumexp, has_own), jnp)
        return scores[:, : self.k], ids[:, : self.k]


def _bonuses(table: ClassTerms, ids: Array, values: Array, classes: Array) -> Array:
    """As in hypdist.inference.rescoring, for a padded `Bag` and each of its rows' best `classes`."""
    terms, weights, sizes = (jnp.take(array, classes, axis=0) for array in table.table().values())
    # The rows are made dense in one long vector, as jax2onnx converts only the plainest scatter.
    starts = table.num_features * jax.lax.broadcasted_iota(jnp.int32, (ids.shape[0], 1), 0)
    dense = jnp.zeros((ids.shape[0], table.num_features)).reshape(-1)
    dense = dense.at[(starts + ids).reshape(-1)].add((values / norm(values)).reshape(-1))
    cosines = jnp.sum(jnp.take(dense, starts[:, :, None] + terms, axis=0) * weights, axis=-1)
    return table.factors[0] * cosines + table.factors[1] * sizes
