"""The losses and the ranking: `shard_map` and collectives around the kernels."""

from hypdist.losses.binary import binary_cross_entropy
from hypdist.losses.counting import label_ranks
from hypdist.losses.frequencies import Frequencies
from hypdist.losses.ranking import top_k
from hypdist.losses.sampling import Sample, sample_classes
from hypdist.losses.softmax import cross_entropy

__all__ = [
    "Frequencies",
    "Sample",
    "binary_cross_entropy",
    "cross_entropy",
    "label_ranks",
    "sample_classes",
    "top_k",
]
