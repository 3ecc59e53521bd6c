"""The names that options take. They are apart from what they name so that `--help` need not import JAX."""

from typing import Literal

HeadName = Literal[
    "poincare",
    "poincare-pp",
    "hyperboloid",
    "pv",
    "fgg",
    "poincare-busemann",
    "hyperboloid-busemann",
    "distance",
    "linear",
    "cosine",
]

Precision = Literal["highest", "bfloat16x3", "bfloat16"]

TableType = Literal["float32", "bfloat16"]

Optimizer = Literal["adam", "adagrad", "sgd"]

Format = Literal["csv", "tsv", "jsonl", "parquet", "fasttext", "xc", "libsvm", "npz", "lines"]

CardName = Literal["h100", "a100"]
