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
from hypdist.kernels.tile import Formula, Planes
from hypdist.model.module import exact_products
from hypdist.model.scores import Evidence, ScoreMap
from hypdist.sharding.arrays import arrays_of
from hypdist.sharding.gathering import on_host
from hypdist.sharding.peers import is_leader
from hypdist.sharding.table import unpadded

OUTPUTS = ("probabilities", "classes")


@dataclasses.dataclass(frozen=True)
class Function:
    """What an exported program computes: the weights and a batch's `inputs` in, and the `OUTPUTS` out."""

    inputs: dict[str, PortableInput]
    weights: dict[str, np.ndarray]
    """The model's float arrays by name, with precomputed `Planes` in place of the head's parameters.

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
            if not name.startswith("head.") and array.dtype.kind == "f"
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
            classes = np.arange(len(planes.time), dtype=np.int32)
            logits = jnp.where(jnp.any(given["excluded"][:, :, None] == classes, axis=1), -1e30, logits)
        logits *= self.score_map.sharpness * model.spec.loss.logit_scale
        depth = min(max(self.k, 2), len(planes.time))  # The best class's score may depend on the second's.
        best, ids = jax.lax.top_k(logits, depth)
        log_mass = jnp.log(jnp.sum(jnp.exp(logits - best[:, :1]), axis=1, keepdims=True))
        has_own = jnp.zeros_like(log_mass)
        if "excluded" in given:
            has_own = jnp.any(given["excluded"] >= 0, axis=1, keepdims=True).astype(log_mass.dtype)
        scores = self.score_map.scores(
            Evidence(best - best[:, :1] - log_mass, best[:, :1] + log_mass, has_own), jnp
        )
        return scores[:, : self.k], ids[:, : self.k]
