"""How the text models' families describe themselves, and name their weights."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import numpy as np

from hypdist.choices import Json
from hypdist.encoders.pretrained.hub import Tensors, Weights, read_json
from hypdist.encoders.pretrained.tokens import Tokenizer
from hypdist.encoders.pretrained.transformer import Pooling, TextShape
from hypdist.errors import UsageError

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}

_BERT_LAYER = {
    "query_key_value": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "mix": ("attention.output.dense",),
    "first_norm": ("attention.output.LayerNorm",),
    "up": ("intermediate.dense",),
    "down": ("output.dense",),
    "second_norm": ("output.LayerNorm",),
}
_DISTILBERT_LAYER = {
    "query_key_value": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "mix": ("attention.out_lin",),
    "first_norm": ("sa_layer_norm",),
    "up": ("ffn.lin1",),
    "down": ("ffn.lin2",),
    "second_norm": ("output_layer_norm",),
}


def describe(source: str, folder: Path, config: Json) -> Tokenizer:
    family = config["model_type"]
    names = (
        ("dim", "hidden_dim", "n_layers", "n_heads", "activation")
        if family == "distilbert"
        else ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act")
    )
    width, inner, layers, heads, activation = (config[name] for name in names)
    skipped = config.get("pad_token_id", 1) + 1 if "roberta" in family else 0  # Its positions start there.
    positions, epsilon = config["max_position_embeddings"] - skipped, config.get("layer_norm_eps", 1e-12)
    pooling = _pooling(source, folder)
    shape = TextShape(
        width, inner, layers, heads, activation, epsilon, config["vocab_size"], positions, pooling
    )
    sentences, tokens = (
        read_json(folder / f"{name}_config.json", {}) for name in ("sentence_bert", "tokenizer")
    )
    limit = int(
        min(sentences.get("max_seq_length") or tokens.get("model_max_length") or positions, positions)
    )
    definition = json.dumps(read_json(folder / "tokenizer.json"), ensure_ascii=False)
    return Tokenizer(definition, limit, bool(sentences.get("do_lower_case")), dataclasses.asdict(shape))


def _pooling(source: str, folder: Path) -> Pooling:
    """As sentence-transformers has it, whose own default is the mean."""
    modes: list[Json] = ["mean"]
    for module in read_json(folder / "modules.json", []):
        if (kind := module["type"].rpartition(".")[2]) == "Pooling":
            config = read_json(folder / Path(module["path"]).name / "config.json")
            flags = [name.removeprefix("pooling_mode_") for name, on in config.items() if on is True]
            modes = np.ravel(config.get("pooling_mode", [])).tolist() or [
                _POOLINGS.get(flag, flag) for flag in flags if flag != "include_prompt"
            ]
        elif kind not in ("Transformer", "Normalize"):
            raise UsageError(f"{source} ends in a {kind} module, which hypdist does not have")
    if len(modes) != 1 or modes[0] not in _POOLINGS.values():
        raise UsageError(f"{source} pools by {' and '.join(modes)}, and hypdist by one of mean, cls and max")
    return modes[0]


def weights(tensors: Tensors, shape: TextShape) -> Weights:
    distilled = "layer.0.ffn.lin1.weight" in tensors.names
    # Every token is of the first type, so that type's embedding is a part of each position's.
    kind = 0 if distilled else tensors["embeddings.token_type_embeddings.weight"][0]
    yield "words.embedding", tensors["embeddings.word_embeddings.weight"]
    yield "positions.embedding", tensors["embeddings.position_embeddings.weight"][-shape.positions :] + kind
    yield from tensors.module("norm", ["embeddings.LayerNorm"])
    yield from tensors.layers(shape.layers, _DISTILBERT_LAYER if distilled else _BERT_LAYER)
