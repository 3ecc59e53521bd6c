"""The mesh, and how classes and batches are laid out on it."""

from hypdist.sharding.mesh import make_mesh
from hypdist.sharding.table import Embedding

__all__ = ["Embedding", "make_mesh"]
