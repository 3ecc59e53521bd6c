"""Isometries between the Poincaré ball, the hyperboloid and the proper velocity model (`pv`).

Each maps a point to the same point in another model's coordinates, so distances do not change. They act on
the last axis, and compute in the type of x.

Example:
    >>> import jax.numpy as jnp
    >>> from hypdist.manifolds import Hyperboloid, Poincare, isometry_mappings
    >>> x = jnp.array([0.5, 0.0])
    >>> y = isometry_mappings.poincare_to_hyperboloid(x, c=1.0)
    >>> print(f"{Poincare().dist_0(x, c=1.0):.3f} {Hyperboloid().dist_0(y, c=1.0):.3f}")
    1.099 1.099
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.manifolds.hyperboloid import with_time
from hypdist.manifolds.poincare import margin
from hypdist.manifolds.proper_velocity import lorentz_factor
from hypdist.manifolds.vectors import as_curvature, dot


def poincare_to_pv(x: Array, c: ArrayLike) -> Array:
    """Maps points of the ball to proper velocities: 2x / (1 − c|x|²).

    Args:
        x: Points of the ball, (..., dim).
        c: The curvature is −c.

    Returns:
        Proper velocities, (..., dim).

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds.isometry_mappings import poincare_to_pv
        >>> print(np.asarray(poincare_to_pv(jnp.array([0.5, 0.0]), c=1.0)).round(3))
        [1.333 0.   ]
    """
    return 2 * x / margin(dot(x, x), as_curvature(c, x.dtype))


def pv_to_poincare(x: Array, c: ArrayLike) -> Array:
    """Maps proper velocities to points of the ball: x / (1 + √(1 + c|x|²)).

    Args:
        x: Proper velocities, (..., dim).
        c: The curvature is −c.

    Returns:
        Points of the ball, (..., dim).

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds.isometry_mappings import pv_to_poincare
        >>> print(np.asarray(pv_to_poincare(jnp.array([0.75, 0.0]), c=1.0)).round(3))
        [0.333 0.   ]
    """
    return x / (1 + lorentz_factor(x, as_curvature(c, x.dtype)))


def pv_to_hyperboloid(x: Array, c: ArrayLike) -> Array:
    """Maps proper velocities to points of the hyperboloid: (√(1/c + |x|²), x).

    Args:
        x: Proper velocities, (..., dim).
        c: The curvature is −c.

    Returns:
        Points of the hyperboloid, time first, (..., dim + 1).

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds.isometry_mappings import pv_to_hyperboloid
        >>> print(np.asarray(pv_to_hyperboloid(jnp.array([0.75, 0.0]), c=1.0)).round(3))
        [1.25 0.75 0.  ]
    """
    return with_time(x, as_curvature(c, x.dtype))


def hyperboloid_to_pv(x: Array, c: ArrayLike) -> Array:
    """Maps points of the hyperboloid to proper velocities, by dropping the time coordinate.

    Args:
        x: Points of the hyperboloid, time first, (..., dim + 1).
        c: Not needed. It is taken so that all six maps are called alike.

    Returns:
        Proper velocities, (..., dim).

    Example:
        >>> import jax.numpy as jnp
        >>> from hypdist.manifolds.isometry_mappings import hyperboloid_to_pv
        >>> hyperboloid_to_pv(jnp.array([1.25, 0.75, 0.0]), c=1.0).tolist()
        [0.75, 0.0]
    """
    return jnp.asarray(x)[..., 1:]


def poincare_to_hyperboloid(x: Array, c: ArrayLike) -> Array:
    """Maps points of the ball to the hyperboloid: ((λ − 1)/√c, λx), where λ = 2 / (1 − c|x|²).

    Args:
        x: Points of the ball, (..., dim).
        c: The curvature is −c.

    Returns:
        Points of the hyperboloid, time first, (..., dim + 1).

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds.isometry_mappings import poincare_to_hyperboloid
        >>> print(np.asarray(poincare_to_hyperboloid(jnp.array([0.5, 0.0]), c=1.0)).round(3))
        [1.667 1.333 0.   ]
    """
    return pv_to_hyperboloid(poincare_to_pv(x, c), c)


def hyperboloid_to_poincare(x: Array, c: ArrayLike) -> Array:
    """Maps points (x₀, x_s) of the hyperboloid to the ball: x_s / (1 + √c x₀).

    Args:
        x: Points of the hyperboloid, time first, (..., dim + 1).
        c: The curvature is −c.

    Returns:
        Points of the ball, (..., dim).

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds.isometry_mappings import hyperboloid_to_poincare
        >>> print(np.asarray(hyperboloid_to_poincare(jnp.array([1.25, 0.75, 0.0]), c=1.0)).round(3))
        [0.333 0.   ]
    """
    return pv_to_poincare(hyperboloid_to_pv(x, c), c)
