"""One definition for the tokenizers library, put together from all of a model's tokenizer files.

transformers takes tokenizer.json as it stands only for its generic class. A class such as BertTokenizer keeps
the vocabulary, and takes the other steps from tokenizer_config.json and its own defaults. So do we.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from hypdist.choices import Json
from hypdist.encoders.pretrained.files import ConfigFile, read_json, read_text
from hypdist.errors import UsageError

Definition = dict[str, Json]
"""The content of a tokenizer.json."""


class TokenizerSettings(NamedTuple):
    definition: Definition
    limit: int | None
    truncation_side: Literal["left", "right"]


def _word_pieces(stored: Definition, config: ConfigFile) -> Definition:
    model = _stored_model(stored, config, "WordPiece", "WordLevel")
    if model is None:
        lines = _lines(_beside(config, "vocab.txt"))
        model = {"vocab": {line.rstrip(): index for index, line in enumerate(lines)}}
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": model["vocab"],
            "unk_token": _content(config["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _byte_pairs(stored: Definition, config: ConfigFile) -> Definition:
    model = _stored_model(stored, config, "BPE")
    if model is None:
        merges = [line for line in _lines(_beside(config, "merges.txt")) if not line.startswith("#version")]
        model = {"vocab": read_json(_beside(config, "vocab.json")), "merges": merges}
    space = config.get("add_prefix_space", False)
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]},
    }


def _unigrams(stored: Definition, config: ConfigFile) -> Definition:
    model = _stored_model(stored, config, "Unigram")
    if model is None:
        raise UsageError(
            f"{config.path.parent} has no tokenizer.json, and hypdist reads no SentencePiece file"
        )
    steps = [step for step in _normalizers(stored) if step["type"] == "Precompiled"]
    scheme = "always" if config.get("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": steps[0] if steps else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "vocab": model["vocab"], "unk_id": 3},
    }


class _Class(NamedTuple):
    """A tokenizer class of transformers."""

    steps: Callable[[Definition, ConfigFile], Definition]
    """Makes its normalizer, pre-tokenizer and model, from tokenizer.json and tokenizer_config.json."""
    tokens: Mapping[str, str]
    """Its special tokens, where the files name no others."""
    ends: tuple[str, str] = ("cls_token", "sep_token")
    """Those that go before and after a text."""


_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
}
_CLASSES = {
    "BertTokenizer": _Class(_word_pieces, _BERT_TOKENS),
    "DistilBertTokenizer": _Class(_word_pieces, _BERT_TOKENS),
    "MPNetTokenizer": _Class(_word_pieces, _ROBERTA_TOKENS | {"unk_token": "[UNK]"}),
    "RobertaTokenizer": _Class(_byte_pairs, _ROBERTA_TOKENS),
    "XLMRobertaTokenizer": _Class(_unigrams, _ROBERTA_TOKENS, ("bos_token", "eos_token")),
}
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_USUAL_CLASS = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def read(folder: Path, model: ConfigFile, lower: bool) -> TokenizerSettings:
    """`model` is the config.json. With `lower`, a text is lower-cased before all other steps."""
    config = ConfigFile.read(folder / "tokenizer_config.json", optional=True)
    kind = _class(config, model)
    stored = ConfigFile.read(folder / "tokenizer.json", optional=kind is not None)
    _require_supported(config, stored, model)
    if "added_tokens_decoder" not in config:  # A file that has it has taken over the older file's job.
        config.update(ConfigFile.read(folder / "special_tokens_map.json", optional=True))
    if kind is None:
        definition = _as_stored(stored, config, model.count("vocab_size"))
    else:
        definition = _rebuilt(kind, stored, config, model.count("vocab_size"))
    if lower and {"type": "Lowercase"} not in (steps := _normalizers(definition)):
        definition["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
    limit = config.get("model_max_length", config.get("max_len"))
    side = _side(config, stored, "truncation")
    return TokenizerSettings(definition, int(limit) if limit else None, side)


def _class(config: ConfigFile, model: ConfigFile) -> _Class | None:
    """None for the generic class, which a ModernBERT has whatever its files name."""
    if model["model_type"] not in _USUAL_CLASS:
        return None
    file = config if config.get("tokenizer_class") else model
    name = (file.get("tokenizer_class") or _USUAL_CLASS[model["model_type"]]).removesuffix("Fast")
    if name not in (*_CLASSES, *_GENERIC):
        file.refuse("tokenizer_class", f"hypdist knows {', '.join(_CLASSES)} and PreTrainedTokenizerFast")
    return _CLASSES.get(name)


def _require_supported(config: ConfigFile, stored: Definition, model: ConfigFile) -> None:
    config.require_unset(
        {
            "auto_map": "a model's own code never runs",
            "split_special_tokens": "hypdist always keeps a special token whole",
            "fast_tokenizer_files": "hypdist reads only tokenizer.json",
            "fix_mistral_regex": "hypdist does not rewrite a tokenizer's patterns",
        }
    )
    if "attention_mask" not in (config.get("model_input_names") or ["attention_mask"]):
        config.refuse("model_input_names", "without an attention_mask a text's output depends on its batch")
    # The other families count positions from a text's first token, or use only their differences.
    if _side(config, stored, "padding") == "left" and model["model_type"] in ("bert", "distilbert"):
        raise UsageError(
            f"the tokenizer in {config.path.parent} has the padding_side left, with which a text's "
            'output depends on its batch; set it to "right" in tokenizer_config.json'
        )


def _side(config: ConfigFile, stored: Definition, step: str) -> Literal["left", "right"]:
    side = config.get(f"{step}_side") or (stored.get(step) or {}).get("direction", "Right").lower()
    if side not in ("left", "right"):
        config.refuse(f"{step}_side", 'it must be "left" or "right"')
    return side


def _as_stored(stored: ConfigFile, config: ConfigFile, vocab_size: int) -> Definition:
    """The definition for the generic class: tokenizer.json, with the other files' added tokens."""
    if stored["model"].get("dropout"):
        raise UsageError(f"{stored.path} sets a dropout, with which a text's tokens are random; remove it")
    template = (stored.get("post_processor") or {}).get("single", ())
    if any(piece["type_id"] for item in template for piece in item.values()):
        raise UsageError(f"{stored.path} gives tokens a type_id other than 0, which hypdist does not have")
    tokens = [*stored.get("added_tokens", ()), *_listed_tokens(stored, config)]
    return dict(stored) | {"added_tokens": _added_tokens(tokens, config, _vocabulary(stored), vocab_size)}


def _rebuilt(kind: _Class, stored: Definition, config: ConfigFile, vocab_size: int) -> Definition:
    """The definition for any other class: the stored vocabulary, with that class's own steps."""
    config = ConfigFile(config.path, {**kind.tokens, **config})
    steps = kind.steps(stored, config)
    vocabulary = _vocabulary(steps)
    added = _added_tokens(_listed_tokens(stored, config), config, vocabulary, vocab_size)
    ids = vocabulary | {token["content"]: token["id"] for token in added}
    for key in kind.ends:
        if _content(config[key]) not in ids:
            raise UsageError(f"the vocabulary in {config.path.parent} lacks its {key}, {config[key]!r}")
    first, last = ([_content(config[key]), ids[_content(config[key])]] for key in kind.ends)
    ends = {"type": "BertProcessing", "cls": first, "sep": last}
    return {"version": "1.0", "added_tokens": added, "post_processor": ends} | steps


def _stored_model(stored: Definition, config: ConfigFile, *types: str) -> Definition | None:
    """The model in tokenizer.json, if there is that file. It must be of one of these types."""
    if not stored:
        return None
    model = stored["model"]
    # The oldest files name no type.
    implied = "BPE" if "merges" in model else "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
    if (found := model.get("type", implied)) not in types:
        raise UsageError(
            f"{config.path.with_name('tokenizer.json')} is {found}, and the model's tokenizer class is "
            f"{types[0]}; set tokenizer_class to PreTrainedTokenizerFast in {config.path.name}"
        )
    return model


def _beside(config: ConfigFile, name: str) -> Path:
    """A file that stands in for tokenizer.json."""
    if not (path := config.path.with_name(name)).exists():
        raise UsageError(f"{path.parent} has neither tokenizer.json nor {name}")
    return path


def _lines(path: Path) -> list[str]:
    """Not `splitlines`, which also splits at characters that are tokens."""
    return read_text(path).removesuffix("\n").split("\n")


def _normalizers(definition: Definition) -> list[Json]:
    normalizer = definition.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _vocabulary(definition: Definition) -> dict[str, int]:
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return vocabulary
    return {piece: index for index, (piece, _) in enumerate(vocabulary)}


def _content(token: Json) -> str:
    """A file gives a token as its text, or as an object that also says how it is matched."""
    return token["content"] if isinstance(token, dict) else token


def _listed_tokens(stored: Definition, config: ConfigFile) -> list[Json]:
    """The added tokens that the files give ids, in the order of those."""
    if "added_tokens_decoder" in config:
        by_id = {int(index): token for index, token in config["added_tokens_decoder"].items()}
    else:
        special = {_content(token) for token in _special_tokens(config)}
        older = ConfigFile.read(config.path.with_name("added_tokens.json"), optional=True)
        by_id = {index: {"content": text, "special": text in special} for text, index in older.items()}
        by_id |= {token["id"]: token for token in stored.get("added_tokens", ())}
    return [by_id[index] for index in sorted(by_id)]


def _special_tokens(config: ConfigFile) -> Iterator[Json]:
    for key, token in config.items():
        if key.endswith("_token") and isinstance(token, str | dict):
            yield token
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    yield from extra.values() if isinstance(extra, dict) else extra


def _added_tokens(
    listed: list[Json], config: ConfigFile, vocabulary: dict[str, int], vocab_size: int
) -> list[Json]:
    """The tokens that are found in a text before it is split. One that is new takes the next free id."""
    tokens = {token["content"]: token for token in listed}
    listed_texts = set(tokens)
    for token in _special_tokens(config):
        given = token if isinstance(token, dict) else {}
        tokens.setdefault(_content(token), given | {"special": True})
    added, free = [], len(vocabulary)
    for text, token in tokens.items():
        if text in vocabulary:
            index = vocabulary[text]
        elif text in listed_texts or free < vocab_size:
            index, free = free, free + 1
        else:  # A special token that the model was not trained with, such as a class's default mask.
            continue
        flags = {key: token.get(key, False) for key in ("single_word", "lstrip", "rstrip", "special")}
        normalized = token.get("normalized", not flags["special"])
        added.append({"id": index, "content": text, "normalized": normalized} | flags)
    return added
