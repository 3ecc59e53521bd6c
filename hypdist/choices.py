"""The names that options take, and other small types. They are apart so that `--help` need not import JAX."""

from typing import Any, Literal

Precision = Literal["highest", "bfloat16x3", "bfloat16"]

TableType = Literal["float32", "bfloat16"]

Activations = Literal["float32", "bfloat16"]

Decay = Literal["linear", "cosine", "constant"]

Optimizer = Literal["adam", "adagrad", "sgd"]

Format = Literal["csv", "tsv", "jsonl", "parquet", "fasttext", "xc", "libsvm", "npz", "lines"]

CardName = Literal["h100", "a100"]

RowKind = Literal["text", "sparse", "dense"]

Json = Any
"""What `json.loads` gives."""
