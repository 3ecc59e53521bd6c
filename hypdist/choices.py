"""The names that options take, and other small types. They are apart so that `--help` need not import JAX."""

from typing import Any, Literal

Precision = Literal["highest", "bfloat16x3", "bfloat16"]

TableType = Literal["float32", "bfloat16"]

Activations = Literal["float32", "bfloat16"]

Decay = Literal["linear", "cosine", "constant"]

Optimizer = Literal["adam", "adagrad", "sgd"]

MarginKind = Literal["additive", "angular"]

Sampler = Literal["uniform", "popularity"]

Augmentation = Literal["none", "warp", "crop"]

Format = Literal["csv", "tsv", "jsonl", "parquet", "fasttext", "xc", "libsvm", "npz", "arrayrecord", "lines"]

Runtime = Literal["onnx", "stablehlo"]

CardName = Literal["h100", "a100", "l4", "b200"]

RowKind = Literal["text", "sparse", "dense", "image"]

RANKS = (1, 3, 5)
"""The values of k in the ranking metrics, by default."""
FALSE_ACCEPTS = (1e-2, 1e-3, 1e-4)
"""The rates at which verification is measured, by default."""

Json = Any
"""What `json.loads` gives."""
