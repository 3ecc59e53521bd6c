"""What the files of sentence-transformers say of a model: its pooling, its prompt and its length limit."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hypdist.choices import Json
from hypdist.encoders.pretrained.files import ConfigFile, read_json
from hypdist.encoders.pretrained.transformer import Pooling
from hypdist.errors import UsageError

_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}

_PLAIN_TRANSFORMER: dict[str, Json] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_HONOURED = ("max_seq_length", "do_lower_case")
_WITHOUT_EFFECT = ("unpad_inputs", "backend", "query_length", "document_length", "query_expansion")
"""These choose a kernel, or apply only to texts that a caller marks as queries or documents."""


class SentenceSettings(NamedTuple):
    pooling: Pooling
    pools_prompt: bool
    prompt: str
    limit: int | None
    lower: bool


def read(folder: Path, width: int) -> SentenceSettings:
    """A model with none of these files takes the mean over its tokens."""
    pooling, transformer = _pooling_config(folder), _transformer_config(folder)
    model = ConfigFile.read(folder / "config_sentence_transformers.json", optional=True)
    model.require_value("model_type", "SentenceTransformer", "hypdist needs one embedding for each text")
    if model.get("truncate_dim") and model.count("truncate_dim") < width:
        model.refuse("truncate_dim", "hypdist projects the whole embedding; remove it, and give --dim")
    return SentenceSettings(
        pooling=_pooling(pooling),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        prompt=_prompt(model),
        limit=transformer.count("max_seq_length") if transformer.get("max_seq_length") else None,
        lower=bool(transformer.get("do_lower_case")),
    )


def require_transformer_first(folder: Path) -> None:
    """Otherwise the folder's config.json, if it has one, does not describe the model."""
    for module in _modules(folder)[:1]:
        if _kind(module) != "Transformer" or module["path"] not in ("", "."):
            raise UsageError(
                f"{folder / 'modules.json'} starts with a {module['type']} in {module['path']!r}, "
                "and hypdist needs a Transformer whose files are in the model's own folder"
            )


def _modules(folder: Path) -> list[Json]:
    path = folder / "modules.json"
    return read_json(path) if path.exists() else []


def _kind(module: Json) -> str:
    """The name of one of sentence-transformers' own classes, or the whole path of any other."""
    path = module["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _pooling_config(folder: Path) -> ConfigFile:
    """Also checks that no module after the pooling changes an embedding's direction."""
    path, modules = folder / "modules.json", _modules(folder)
    if not modules:
        return ConfigFile(path, {})
    if len(modules) < 2 or _kind(modules[1]) != "Pooling":
        kinds = ", ".join(map(_kind, modules))
        raise UsageError(f"{path} lists {kinds}, and hypdist needs a Pooling right after the Transformer")
    pooling, *others = (folder / Path(module["path"]).name / "config.json" for module in modules[1:])
    for module, config in zip(modules[2:], others, strict=True):
        if _kind(module) not in ("Normalize", "Dropout"):
            raise UsageError(f"{path} ends in a {_kind(module)} module, which hypdist does not have")
        settings = ConfigFile.read(config, optional=True)
        for key in ("module_input_name", "module_output_name"):
            settings.require_value(key, "sentence_embedding", "hypdist normalises only the pooled output")
    return ConfigFile.read(pooling)


def _pooling(config: ConfigFile) -> Pooling:
    modes = config.get("pooling_mode")
    if modes is None:  # An older file has a flag for each mode.
        prefix = "pooling_mode_"
        flags = [key.removeprefix(prefix) for key, on in config.items() if key.startswith(prefix) and on]
        modes = [_POOLING_FLAGS.get(flag, flag) for flag in flags] or ["mean"]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1 or modes[0] not in _POOLING_FLAGS.values():
        raise UsageError(
            f"{config.path} pools by {' and '.join(modes)}, and hypdist by one of mean, cls and max"
        )
    return modes[0]


def _transformer_config(folder: Path) -> ConfigFile:
    path = folder / "sentence_bert_config.json"
    if not path.exists():  # Early models named it after their family.
        path = min(folder.glob("sentence_*_config.json"), default=path)
    config = ConfigFile.read(path, optional=True)
    for key, value in config.items():
        if key in _PLAIN_TRANSFORMER:
            config.require_value(key, _PLAIN_TRANSFORMER[key], "hypdist pools a text's last hidden states")
        elif value and key not in _HONOURED + _WITHOUT_EFFECT:
            config.refuse(key, "hypdist does not have that setting")
    return config


def _prompt(model: ConfigFile) -> str:
    name = model.get("default_prompt_name")
    if name is None:
        return ""
    prompts = {"query": "", "document": ""} | (model.get("prompts") or {})  # Every model has those two.
    if name not in prompts or not isinstance(prompts[name] or "", str):
        model.refuse("default_prompt_name", "its prompts have no text of that name")
    return prompts[name] or ""
