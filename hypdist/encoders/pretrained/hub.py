"""Finding a pretrained model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from hypdist.errors import UsageError, require_extra

DESCRIPTIONS = (
    *("config.json", "adapter_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "*/config.json"),
)
"""The files, besides the weights, that bear on a model's output."""

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?")


@functools.cache
def _downloaded(source: str, patterns: tuple[str, ...]) -> Path:
    hub = require_extra("huggingface_hub", "pretrained")
    name, _, revision = source.partition("@")
    try:
        return Path(hub.snapshot_download(name, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors have no common base, and those of its HTTP client come through.
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(f"cannot fetch the model {source}: {cause}") from None


def folder_of(source: str, *patterns: str) -> Path:
    """The folder with those of the model's files that match. `source` is a folder, or name[@revision]."""
    if Path(source).is_dir():
        return Path(source)
    name, _, revision = source.rpartition("@")
    if name and Path(name).is_dir():
        raise UsageError(f"the encoder {name} is a folder, which has no revisions; leave out @{revision}")
    if not _NAME.fullmatch(source):
        raise UsageError(f"the encoder {source} is no folder, Hugging Face name or module:factory")
    return _downloaded(source, patterns)


def snapshot_of(source: str, folder: Path) -> str | None:
    """name@commit for the `folder` that `folder_of` gave, or None if it is the user's own."""
    if Path(source).is_dir():
        return None
    return f"{source.partition('@')[0]}@{folder.name}"  # The Hub's cache names a folder after its commit.
