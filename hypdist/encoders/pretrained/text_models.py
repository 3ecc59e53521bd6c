"""How the text models' families describe themselves, and name their weights."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from hypdist.encoders.pretrained import mpnet, sentence_files, tokenizer_files
from hypdist.encoders.pretrained.architectures import Keys, stack_of
from hypdist.encoders.pretrained.files import ConfigFile
from hypdist.encoders.pretrained.tensors import Tensors, Weights
from hypdist.encoders.pretrained.tokens import Tokenizer
from hypdist.encoders.pretrained.transformer import Pooling, TextShape

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")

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
_MPNET_LAYER = _BERT_LAYER | {
    "query_key_value": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    "mix": ("attention.attn.o",),
    "first_norm": ("attention.LayerNorm",),
}
_MODERNBERT_LAYER = {
    "query_key_value": ("attn.Wqkv",),
    "mix": ("attn.Wo",),
    "up": ("mlp.Wi",),
    "down": ("mlp.Wo",),
}

_MODERNBERT_BIASES = {
    "attention_bias": ("query_key_value", "mix"),
    "mlp_bias": ("up", "down"),
    "norm_bias": ("norm",),
}
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def describe(folder: Path, config: ConfigFile) -> Tokenizer:
    distilled = config["model_type"] == "distilbert"
    sentences = sentence_files.read(folder, config.count("dim" if distilled else "hidden_size"))
    if config["model_type"] == "modernbert":
        shape = _modernbert_shape(config, sentences.pooling, sentences.limit)
    else:
        shape = _bert_shape(config, sentences.pooling)
    tokens = tokenizer_files.read(folder, config, sentences.lower)
    tokenizer = Tokenizer(
        definition=json.dumps(tokens.definition, ensure_ascii=False),
        limit=min(sentences.limit or tokens.limit or shape.positions, shape.positions),
        lower=False,
        network=dataclasses.asdict(shape),
        prompt=sentences.prompt,
        truncation_side=tokens.truncation_side,
    )
    if sentences.prompt and not sentences.pools_prompt:
        network = tokenizer.network | {"unpooled": tokenizer.prompt_length()}
        return dataclasses.replace(tokenizer, network=network)
    return tokenizer


def _bert_shape(config: ConfigFile, pooling: Pooling) -> TextShape:
    family = config["model_type"]
    if family == "distilbert":
        stack = stack_of(config, Keys("dim", "hidden_dim", "n_layers", "n_heads", "activation"), 1e-12, [])
    else:
        stack = stack_of(config, Keys(), config.get("layer_norm_eps", 1e-12), [])
    first_position = config.get("pad_token_id", 1) + 1 if "roberta" in family else 0
    if family == "mpnet":
        first_position = 2
        config.require_value("relative_attention_num_buckets", mpnet.BUCKETS, f"MPNet has {mpnet.BUCKETS}")
    return TextShape(
        **vars(stack),
        vocabulary=config.count("vocab_size"),
        positions=config.count("max_position_embeddings") - first_position,
        pooling=pooling,
        first_position=first_position,
        relative=family == "mpnet",
    )


def _modernbert_shape(config: ConfigFile, pooling: Pooling, limit: int | None) -> TextShape:
    """It has no table of positions, so the model's own `limit` may exceed their stated number."""
    unbiased = [name for key, names in _MODERNBERT_BIASES.items() if not config.get(key) for name in names]
    stack = stack_of(config, Keys(activation="hidden_activation"), config.get("norm_eps", 1e-5), unbiased)
    kinds = config.get("layer_types")
    if kinds is None:
        period = config.count("global_attn_every_n_layers", 3)
        kinds = [_LOCAL if index % period else _GLOBAL for index in range(stack.layers)]
    if len(kinds) != stack.layers or not set(kinds) <= {_GLOBAL, _LOCAL}:
        config.refuse("layer_types", f"each of the {stack.layers} layers needs {_GLOBAL} or {_LOCAL}")
    window = config.count("local_attention", 128) // 2
    if config.get("sliding_window") is not None:
        window = config.count("sliding_window")
    return TextShape(
        **vars(stack),
        vocabulary=config.count("vocab_size"),
        positions=max(config.count("max_position_embeddings"), limit or 0),
        pooling=pooling,
        rotary_bases=[_rotary_base(config, kind) for kind in kinds],
        windows=[window if kind == _LOCAL else None for kind in kinds],
    )


def _rotary_base(config: ConfigFile, kind: str) -> float:
    """Newer files have it in rope_parameters, for each kind of layer, and older ones in keys of their own."""
    reason = "hypdist has only plain rotary positions"
    config.require_unset({"rope_scaling": reason})
    config.require_value("partial_rotary_factor", 1, reason)
    by_kind = config.get("rope_parameters") or {}
    parameters = dict(by_kind.get(kind) or {})
    older, usual = ("global_rope_theta", 160_000) if kind == _GLOBAL else ("local_rope_theta", 10_000)
    base = parameters.pop("rope_theta", config.get(older, usual))
    if parameters not in ({}, {"rope_type": "default"}) or not set(by_kind) <= {_GLOBAL, _LOCAL}:
        config.refuse("rope_parameters", reason)
    if not isinstance(base, int | float) or base <= 0:
        config.refuse(older if older in config else "rope_parameters", "the base must be a positive number")
    return float(base)


def weights(tensors: Tensors, shape: TextShape) -> Weights:
    return _modernbert_weights(tensors, shape) if shape.rotary_bases else _bert_weights(tensors, shape)


def _bert_weights(tensors: Tensors, shape: TextShape) -> Weights:
    positions = tensors["embeddings.position_embeddings.weight"]
    if shape.relative:
        modules = _MPNET_LAYER
        yield "relative_bias.table", tensors["relative_attention_bias.weight"]
    elif "layer.0.ffn.lin1.weight" in tensors.places:
        modules = _DISTILBERT_LAYER
    else:
        modules = _BERT_LAYER
        # Every token is of the first type, so that type's embedding is a part of each position's.
        positions = positions + tensors["embeddings.token_type_embeddings.weight"][0]
    yield "words.embedding", tensors["embeddings.word_embeddings.weight"]
    first = -shape.positions if shape.first_position is None else shape.first_position
    yield "positions.embedding", positions[first:]
    yield from tensors.module("norm", ["embeddings.LayerNorm"])
    for index in range(shape.layers):
        yield from tensors.layer(index, modules, shape.unbiased)


def _modernbert_weights(tensors: Tensors, shape: TextShape) -> Weights:
    norms = {"norm": "embeddings.norm", "last_norm": "final_norm"}
    yield "words.embedding", tensors["embeddings.tok_embeddings.weight"]
    for index in range(shape.layers):
        yield from tensors.layer(index, _MODERNBERT_LAYER, shape.unbiased)
        norms[f"layers.{index}.second_norm"] = f"layer.{index}.mlp_norm"
        if index > 0:
            norms[f"layers.{index}.first_norm"] = f"layer.{index}.attn_norm"
    for ours, theirs in norms.items():
        yield from tensors.module(ours, [theirs], biased="norm" not in shape.unbiased)
