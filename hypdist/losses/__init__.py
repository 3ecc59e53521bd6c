"""The loss and the ranking: `shard_map` and collectives around the kernels."""

from hypdist.losses.ranking import top_k
from hypdist.losses.softmax import cross_entropy

__all__ = ["cross_entropy", "top_k"]
