import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hypdist
from tests.cases import assert_close, new_head, on_mesh, unpadded
from tools import reference

RNG = np.random.default_rng(0)
ROWS, LABELS = RNG.normal(size=(11, 3)), np.array([10, 0, 3, -1, 5, 7])
X = np.vstack([-0.8 * ROWS[10] + 0.05, 0.6 * ROWS[0] + 0.05, RNG.normal(size=(4, 3))])
"""The first is turned past π, and the second nearly lines up with its class."""
MARGIN, SCALE = 0.4, 1.5


def weights_of(name):
    others = RNG.normal(size=(2, 11)) * 0.3
    if name == "distance":
        return {"prototypes": np.hstack([np.sqrt(1 + (ROWS**2).sum(1, keepdims=True)), ROWS])}
    return {"kernel": ROWS} | ({} if name == "cosine" else {"bias": others[0], "log_scale": others[1]})


def dense(name, kind, weights, x, log_weights):
    """By the angle and the radii, which our code never uses."""
    z = weights["prototypes"][:, 1:] if name == "distance" else weights["kernel"]
    r, s = jnp.linalg.norm(x, axis=1, keepdims=True), jnp.linalg.norm(z, axis=1)
    own = LABELS[:, None] == np.arange(11)
    angle = jnp.arccos(x @ z.T / r / s) + own * MARGIN * (kind == "angular")
    cosine = jnp.where(angle < np.pi, jnp.cos(angle), -1)
    handicap = own * MARGIN * (kind == "additive") + jnp.where(angle < np.pi, 0, 1 + jnp.cos(angle))
    if name == "cosine":
        logits = 16 * (cosine - handicap)
    elif name == "distance":
        logits = -jnp.arccosh(jnp.cosh(r) * jnp.sqrt(1 + s * s) - jnp.sinh(r) * s * cosine) - handicap
    else:
        busemann = jnp.log(jnp.cosh(r) - jnp.sinh(r) * cosine)
        logits = weights["bias"] - jnp.exp(weights["log_scale"]) * (busemann + handicap)
    return reference.cross_entropy(SCALE * logits + log_weights, LABELS).sum()


@pytest.mark.parametrize(
    "name, kind, mesh, sampled",
    [
        ("cosine", "angular", (2, 2), False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("cosine", "additive", (1, 4), True),
                ("hyperboloid-busemann", "additive", (2, 3), False),
                ("hyperboloid-busemann", "angular", (1, 4), True),
                ("distance", "additive", None, True),
                ("distance", "angular", (2, 2), False),
            ]
        ),
    ],
)
@pytest.mark.sweep_beyond(2)
def test_a_margin_is_the_dense_one_in_value_and_gradient(name, kind, mesh, sampled, x64):
    weights, log_weights, sample = weights_of(name), np.zeros(11), None
    with on_mesh(mesh):
        head = new_head(name, 3, 11, dtype=jnp.float64)
        head.set_weights(weights)
        if sampled:
            sample = hypdist.sample_classes(jax.random.key(0), LABELS, 11, 4)
            log_weights, ids = np.full(11, -1e30), np.asarray(sample.ids)
            log_weights[ids[ids < 11]] = np.asarray(sample.log_weights)[ids < 11]

        def loss(head, x):
            options = {"margin": MARGIN, "margin_kind": kind, "logit_scale": SCALE, "sample": sample}
            return hypdist.cross_entropy(head, hypdist.lift(head, x), LABELS, **options).sum()

        value, (d_head, d_x) = jax.jit(jax.value_and_grad(loss, (0, 1)))(head, X)
        found = value, (unpadded(head, d_head), d_x)
    expected = jax.jit(jax.value_and_grad(lambda *both: dense(name, kind, *both, log_weights), (0, 1)))(
        weights, X
    )
    assert_close(found, expected, 1e-8)


@pytest.mark.slow
def test_a_fused_step_takes_the_margin_and_a_point_on_its_class_has_a_finite_gradient():
    x, options = np.float32(X), {"margin": MARGIN, "margin_kind": "angular"}
    head = new_head("cosine", 3, 11)
    head.set_weights({"kernel": ROWS})
    slope = jax.jit(jax.grad(lambda head, x: hypdist.cross_entropy(head, x, LABELS, **options).sum() / 5))
    assert np.isfinite(slope(head, np.float32([ROWS[10], -ROWS[0], *np.zeros((4, 3))])).kernel[...]).all()
    gradient = slope(head, x)
    optimizer = nnx.Optimizer(head, hypdist.riemannian_sgd(1.0), wrt=nnx.Param)
    nnx.jit(
        lambda head, optimizer: hypdist.fused_step(head, optimizer, head, lambda _: x, LABELS, **options)
    )(head, optimizer)
    assert_close(head.kernel[...], ROWS - gradient.kernel[...], 1e-4)


@pytest.mark.parametrize(
    "labels, options, message",
    [
        ([[1, 2]], {"margin": 0.1}, "one label a row"),
        ([1], {"margin": -0.1}, "0 or more"),
        ([1], {"margin": 28, "margin_kind": "angular"}, "below π"),
        ([1], {"margin_kind": "arc"}, "margin_kind must be one of"),
    ],
)
def test_a_margin_that_makes_no_sense_is_refused(labels, options, message):
    with pytest.raises(ValueError, match=message):
        hypdist.cross_entropy(new_head("cosine", 3, 11), X[:1], np.array(labels), **options)
