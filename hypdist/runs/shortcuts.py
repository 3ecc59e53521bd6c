"""An export's shortcut.safetensors: a small model of texts, in a form that NumPy alone can score.

The bag encoder's output has a fixed length, its `radius`. So the logits depend only on its direction u, as
scale · link(u · space + time) + offset. Here `link` is the head's `Link`, such as asinh, and the four arrays
are its `Planes`, with a row for each class and the constant factors multiplied in. The file holds these, and
`time_of_empty`, which replaces `time` for a text with no known term, whose output is zero.
hypdist.inference.shortcut reads the file, and so avoids starting JAX.
"""

from __future__ import annotations

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jax import Array

from hypdist.heads.prepared import all_planes
from hypdist.model.module import Model
from hypdist.model.objectives import BinarySpec
from hypdist.runs.record import Record

_MOST_NUMBERS = 2**23
"""The largest head (classes × dim) that gets a shortcut. Beyond it, JAX's speed soon repays its start-up."""

_FARTHEST = 4
"""The farthest that a point may be from the origin, on the unit hyperboloid.

Further out, rounding spoils small products. The kernels clamp those (`Link.floor`), and the shortcut cannot.
"""


def write(folder: Path, record: Record, model: Model) -> None:
    """Writes the shortcut into `folder`, or nothing if the model is too large or does not fit the formula."""
    head, loss, radius = model.head, model.spec.loss, getattr(model.encoder, "radius", None)
    fits_formula = (
        not record.spec.data.exclude_own_class
        and not getattr(head.link, "clamping_factor", None)
        and record.spec.model.names["loss"] in ("softmax", "binary")
    )
    small = head.num_classes * head.dim <= _MOST_NUMBERS
    if not (fits_formula and small and radius and model.spec.encoder.has_shortcut(record.featurizer)):
        return

    @nnx.jit
    def folded(model: Model) -> tuple[dict[str, Array], Array]:
        """The file's arrays, and the time coordinate on the hyperboloid that all nonzero outputs share."""
        # Lifting an output to the head's manifold treats all directions alike. So two outputs give every
        # factor: row 0 has length `radius` along the first axis, and row 1 is zero.
        outputs = radius * jnp.eye(2, head.dim).at[1].set(0)
        x, c = model.head.checked_input(model.lifted(outputs).x, model.c())
        times, space, _ = model.head.points(x, c)
        planes = all_planes(model.head, c)
        return {
            "space": space[0, 0] * planes.space,
            "time": times[0] * planes.time,
            "time_of_empty": times[1] * planes.time,
            "scale": loss.logit_scale * planes.scale,
            "offset": loss.logit_scale * planes.offset
            + (loss.logit_bias(head) if isinstance(loss, BinarySpec) else 0),
        }, times[0, 0]

    arrays, time = folded(model)
    if time <= np.cosh(_FARTHEST):
        facts = {"link": type(head.link).__name__, "loss": str(record.spec.model.names["loss"])}
        unpadded = {
            name: np.ascontiguousarray(np.asarray(one)[: head.num_classes]) for name, one in arrays.items()
        }
        safetensors.numpy.save_file(unpadded, folder / "shortcut.safetensors", facts)
