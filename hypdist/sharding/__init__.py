"""The mesh, and how classes and batches are laid out on it."""

from hypdist.sharding.mesh import make_mesh, use_cpu_cores
from hypdist.sharding.table import Embedding

__all__ = ["Embedding", "make_mesh", "use_cpu_cores"]
