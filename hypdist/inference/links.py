"""The links of hypdist.kernels.links in NumPy, for scoring on the host. This never imports JAX."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Logarithm": np.log,
    "Asinh": np.arcsinh,
    "Acosh": lambda a: np.arccosh(np.maximum(a, 1)),
}
"""By the name of the link's class. They have neither a floor nor a clamp."""
