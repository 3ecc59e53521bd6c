"""A pretrained model's files, from a folder or the Hugging Face Hub. Only JSON and safetensors are read."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors

from hypdist.choices import Json
from hypdist.data.tokens import Tokenizer
from hypdist.encoders.transformer import ACTIVATIONS, Pooling, Shape
from hypdist.errors import UsageError, require_choice, require_extra

_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
_DESCRIPTIONS = (
    *("config.json", "tokenizer.json", "tokenizer_config.json"),
    *("modules.json", "sentence_bert_config.json", "*_Pooling/config.json"),
)
_WEIGHTS = "model.safetensors"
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


@functools.cache
def _downloaded(name: str, patterns: tuple[str, ...]) -> Path:
    hub = require_extra("huggingface_hub", "pretrained")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors have no common base, and those of its HTTP client come through.
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(f"cannot fetch the model {name}: {cause}") from None


def _folder(source: str, *patterns: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise UsageError(f"the encoder {source} is no folder, Hugging Face name or module:factory")
    return _downloaded(source, patterns)


def _read(path: Path, absent: Json = None) -> Json:
    if absent is not None and not path.exists():
        return absent
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def describe(source: str) -> Tokenizer:
    """It needs none of the weights."""
    folder = _folder(source, *_DESCRIPTIONS)
    try:
        shape = _shape(source, folder)
        sentences = _read(folder / "sentence_bert_config.json", {})
        own = sentences.get("max_seq_length") or _read(folder / "tokenizer_config.json", {}).get(
            "model_max_length"
        )
        limit = int(min(own or shape.positions, shape.positions))
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the description of the model {source} is damaged or incomplete ({error!r})"
        ) from None
    definition = json.dumps(_read(folder / "tokenizer.json"), ensure_ascii=False)
    return Tokenizer(definition, limit, bool(sentences.get("do_lower_case")), dataclasses.asdict(shape))


def _shape(source: str, folder: Path) -> Shape:
    config = _read(folder / "config.json")
    if (family := config.get("model_type")) not in _FAMILIES:
        raise UsageError(
            f"{source} has the architecture {family!r}, and hypdist knows {', '.join(_FAMILIES)}"
        )
    changed = [name for name in ("auto_map", "is_decoder", "quantization_config") if config.get(name)]
    if changed or config.get("position_embedding_type", "absolute") != "absolute":
        cause = next(iter(changed), "position_embedding_type")
        raise UsageError(
            f"{source} is not a plain {family} encoder, by its {cause}; a model's own code never runs"
        )
    names = (
        ("dim", "hidden_dim", "n_layers", "n_heads", "activation")
        if family == "distilbert"
        else ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act")
    )
    width, inner, layers, heads, activation = (config[name] for name in names)
    require_choice(f"the activation of {source}", activation, ACTIVATIONS)
    skipped = config.get("pad_token_id", 1) + 1 if "roberta" in family else 0  # Its positions start there.
    positions, epsilon = config["max_position_embeddings"] - skipped, config.get("layer_norm_eps", 1e-12)
    pooling = _pooling(source, folder)
    return Shape(config["vocab_size"], positions, width, inner, layers, heads, activation, epsilon, pooling)


def _pooling(source: str, folder: Path) -> Pooling:
    """As sentence-transformers has it, whose own default is the mean."""
    modes: list[Json] = ["mean"]
    for module in _read(folder / "modules.json", []):
        if (kind := module["type"].rpartition(".")[2]) == "Pooling":
            config = _read(folder / Path(module["path"]).name / "config.json")
            flags = [name.removeprefix("pooling_mode_") for name, on in config.items() if on is True]
            modes = np.ravel(config.get("pooling_mode", [])).tolist() or [
                _POOLINGS.get(flag, flag) for flag in flags if flag != "include_prompt"
            ]
        elif kind not in ("Transformer", "Normalize"):
            raise UsageError(f"{source} ends in a {kind} module, which hypdist does not have")
    if len(modes) != 1 or modes[0] not in _POOLINGS.values():
        raise UsageError(f"{source} pools by {' and '.join(modes)}, and hypdist by one of mean, cls and max")
    return modes[0]


def weights(source: str, shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    """By their paths in a `Transformer`, one at a time."""
    if not (path := _folder(source, _WEIGHTS) / _WEIGHTS).exists():
        raise UsageError(
            f"{source} has no {_WEIGHTS}; other files of weights are pickles, and are never opened"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = {_plain(name): name for name in file.keys()}  # noqa: SIM118

            def get(name: str) -> np.ndarray:
                if name not in names:
                    raise UsageError(f"{path} lacks {name}")
                return file.get_tensor(names[name]).astype(np.float32)

            distilled = "layer.0.ffn.lin1.weight" in names
            # Every token is of the first type, so that type's embedding is a part of each position's.
            kind = 0 if distilled else get("embeddings.token_type_embeddings.weight")[0]
            yield "words.embedding", get("embeddings.word_embeddings.weight")
            yield (
                "positions.embedding",
                get("embeddings.position_embeddings.weight")[-shape.positions :] + kind,
            )
            modules: dict[str, list[str]] = {"norm": ["embeddings.LayerNorm"]}
            for index in range(shape.layers):
                for ours, theirs in (_DISTILBERT_LAYER if distilled else _BERT_LAYER).items():
                    modules[f"layers.{index}.{ours}"] = [f"layer.{index}.{name}" for name in theirs]
            for ours, parts in modules.items():
                weight, bias = (
                    np.concatenate([get(f"{name}.{end}") for name in parts]) for end in ("weight", "bias")
                )
                yield f"{ours}.{'scale' if weight.ndim == 1 else 'kernel'}", weight.T
                yield f"{ours}.bias", bias
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _plain(name: str) -> str:
    """Without the prefixes of a model that has a head, and with today's names for a norm's parameters."""
    name = re.sub(r"^(\w*bert\w*\.)?((encoder|transformer)\.)?", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
