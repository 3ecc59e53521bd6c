"""Heads with weights away from their initial values, and their results beside the dense reference's."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import hypdist
from hypdist.heads.hyperbolic import HyperbolicHead
from hypdist.heads.hyperplane import ClampedHead
from hypdist.manifolds import Hyperboloid
from hypdist.model.kinds import HEADS
from tools import reference

ALL = list(HEADS)
HYPERBOLIC = [name for name in ALL if name not in ("linear", "cosine")]
CLAMPED = [name for name in ALL if issubclass(HEADS[name].module, ClampedHead)]


def each(*quick):
    """Every head's name, as test parameters that are marked slow but for these."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in ALL]


def swept(cases, kept=("poincare", "hyperboloid-busemann", "distance")):
    """The same test parameters, marked sweep but for the quick ones and those `kept`."""

    def marked(case):
        is_slow = hasattr(case, "marks")
        (value,), marks = (case.values, case.marks) if is_slow else ((case,), ())
        is_quick = not is_slow and any(hasattr(other, "marks") for other in cases)
        return case if is_quick or value in kept else pytest.param(value, marks=[*marks, pytest.mark.sweep])

    return [marked(case) for case in cases]


def on_mesh(shape, names=("data", "model"), kind=AxisType.Explicit):
    if shape is None:
        return contextlib.nullcontext()
    devices = jax.devices()[: int(np.prod(shape))]
    return jax.set_mesh(jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices))


def new_head(name, dim, classes, *, dtype=jnp.float32, c=1.0, tangent=True, clamp=None, **options):
    cls = HEADS[name].module
    options = {"rngs": nnx.Rngs(0), "param_dtype": dtype} | options
    if name in CLAMPED:
        options["clamping_factor"] = clamp
    if name in ("poincare", "distance"):
        options.setdefault("curvature", c)
    if issubclass(cls, HyperbolicHead):
        space = "tangent" if tangent else "manifold"
        model = Hyperboloid if name == "distance" else cls.model
        return cls(model(dtype), dim + model.time_entries, classes, input_space=space, **options)
    return cls(dim + (name == "fgg"), classes, **options)


def linear_head_with_logits(logits):
    """A head that gives these logits for the input [0]."""
    head = new_head("linear", 1, len(logits))
    head.set_weights({"kernel": np.ones((len(logits), 1)), "bias": np.array(logits)})
    return head


def unpadded(head, tree):
    shapes = {name: value.shape for name, value in head.get_weights().items()}
    return {name: np.asarray(getattr(tree, name)[...])[tuple(map(slice, shapes[name]))] for name in shapes}


def assert_close(found, expected, tolerance):
    """Each leaf is within `tolerance` of the expected one's largest entry, or of 1e-3 if that is more."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, value), wanted in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        atol = tolerance * max(np.abs(np.asarray(wanted)).max(), 1e-3)
        value = np.asarray(value).astype(np.float64)
        np.testing.assert_allclose(value, wanted, rtol=0, atol=atol, equal_nan=False, err_msg=str(path))


_lift = jax.jit(functools.partial(hypdist.lift, max_norm=None))


@dataclasses.dataclass
class Case:
    name: str
    dim: int = 5
    classes: int = 37
    batch: int = 7
    c: float = 0.7
    dtype: type = jnp.float32
    tangent: bool = True
    clamp: float | None = None
    distance: float = 2.0
    options: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.head = new_head(
            self.name,
            self.dim,
            self.classes,
            dtype=self.dtype,
            c=self.c,
            tangent=self.tangent,
            clamp=self.clamp,
            **self.options,
        )
        spread = {"kernel": 1.5 / self.dim**0.5, "bias": 0.3, "log_scale": 0.3, "prototypes": 0.8}
        if self.name == "poincare":
            spread["bias"] = 0.25 / self.dim**0.5
        shapes = self.head.get_weights()
        self.weights = {
            k: (spread[k] * rng.normal(size=shapes[k].shape)).astype(self.dtype) for k in sorted(shapes)
        }
        self.head.set_weights(self.weights)
        h = rng.normal(size=(self.batch, self.dim))
        h *= self.distance * rng.uniform(0.1, 1, (self.batch, 1)) / np.linalg.norm(h, axis=1, keepdims=True)
        self.x = np.asarray(_lift(self.head, h.astype(self.dtype), c=self.c))
        self.labels = rng.integers(self.classes, size=self.batch)
        self.labels[:3] = [self.classes - 1, -1, 0][: self.batch]
        self.row_weights = np.resize([0.5, 1, 2, 0, 1.5], self.batch).astype(self.dtype)

    def _inputs(self, dtype):
        x, c, logit_scale = (np.asarray(value, dtype) for value in (self.x, self.c, 1.3))
        return x, c, logit_scale, self.labels, self.row_weights

    def streamed(self, **options):
        """Losses, and the gradients of their weighted sum."""

        def losses(head, x, c, scale, labels):
            return hypdist.cross_entropy(head, x, labels, c, logit_scale=scale, **options)

        found = _with_gradients(losses)(self.head, *self._inputs(self.dtype))
        self.padded_gradient = found["weights"]
        return found | {"weights": unpadded(self.head, found["weights"])}

    def _definition(self):
        limit = self.clamp and self.clamp * np.log(2 / float(np.finfo(self.dtype).eps))
        return {"tangent": self.tangent, "limit": limit, "beta": self.options.get("smoothing_factor", 50.0)}

    def reference_logits(self, weights, x, c):
        return reference.logits(self.name, weights, x, c, **self._definition())

    def dense(self, label_smoothing=0.0, softcap=None):
        """`streamed`, from the float64 reference."""
        with jax.enable_x64(), jax.set_mesh(None):
            function = _dense(self.name, label_smoothing, softcap, **self._definition())
            return jax.device_get(function(jax.tree.map(np.float64, self.weights), *self._inputs(np.float64)))


def _with_gradients(losses):
    @jax.jit
    def run(weights, x, c, scale, labels, row_weights):
        values, pull_back = jax.vjp(lambda *inputs: losses(*inputs, labels), weights, x, c, scale)
        gradients = pull_back(0 * values + row_weights)
        return dict(zip(("losses", "weights", "x", "c", "logit_scale"), (values, *gradients), strict=True))

    return run


@functools.cache
def _dense(name, smoothing, softcap, **definition):
    def losses(weights, x, c, scale, labels):
        logits = scale * reference.logits(name, weights, x, c, **definition)
        capped = softcap * jnp.tanh(logits / softcap) if softcap else logits
        return reference.cross_entropy(capped, labels, smoothing)

    return _with_gradients(losses)
