"""The mesh, and how classes and batches are laid out on it."""

from hypdist.sharding.mesh import make_mesh

__all__ = ["make_mesh"]
