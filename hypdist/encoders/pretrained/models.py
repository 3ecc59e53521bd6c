"""Reading a model of any known family: its description, and its weights."""

from __future__ import annotations

import dataclasses
import zlib
from pathlib import Path

import numpy as np
from flax import nnx

from hypdist.encoders.images.pictures import Pictures
from hypdist.encoders.pretrained import hub, image_models, sentence_files, tensors, text_models
from hypdist.encoders.pretrained.architectures import require_plain
from hypdist.encoders.pretrained.files import ConfigFile
from hypdist.encoders.pretrained.tokens import Tokenizer
from hypdist.encoders.pretrained.transformer import TextShape
from hypdist.encoders.pretrained.vision import VisionShape
from hypdist.errors import UsageError
from hypdist.sharding import peers
from hypdist.sharding.gathering import from_host


def describe(source: str) -> Tokenizer | Pictures:
    """A model's featurizer, which also holds the shape of its network. It reads none of the weights."""
    folder = hub.folder_of(source, *hub.DESCRIPTIONS)
    try:
        model = _described(source, folder)
    except UsageError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(
            f"the description of the model {source} is damaged or incomplete ({error!r})"
        ) from None
    return dataclasses.replace(model, snapshot=hub.snapshot_of(source, folder))


def _described(source: str, folder: Path) -> Tokenizer | Pictures:
    if (folder / "adapter_config.json").exists():
        raise UsageError(f"{source} has an adapter_config.json; merge the adapter into its model's weights")
    sentence_files.require_transformer_first(folder)
    config, families = ConfigFile.read(folder / "config.json"), text_models.FAMILIES + image_models.FAMILIES
    if (family := config.get("model_type")) not in families:
        raise UsageError(f"{source} has the architecture {family!r}, and hypdist knows {', '.join(families)}")
    require_plain(config)
    if family in text_models.FAMILIES:
        return text_models.describe(folder, config)
    if (folder / "modules.json").exists():
        raise UsageError(f"{source} has a modules.json, and hypdist takes an image model's class token")
    return image_models.describe(folder, config)


def _weights(source: str, model: Tokenizer | Pictures) -> tensors.Weights:
    """From the commit that was described, even if the Hub has a newer one by now."""
    with tensors.opened(model.snapshot or source) as found:
        if isinstance(model, Pictures):
            yield from image_models.weights(found, VisionShape(**model.network or {}), model.size)
        else:
            yield from text_models.weights(found, TextShape(**model.network))


def load_weights(body: nnx.Module, source: str, model: Tokenizer | Pictures) -> None:
    """Reads the pretrained weights into `body`, one array at a time. Each device takes only its own slice."""
    parameters = {".".join(map(str, path)): one for path, one in nnx.to_flat_state(nnx.state(body))}
    checksum = 0
    for name, array in _weights(source, model):
        checksum = zlib.crc32(array.tobytes(), checksum) if peers.count() > 1 else 0
        old = parameters[name][...]
        if array.shape != old.shape or not np.isfinite(array).all():
            raise UsageError(
                f"{source}: {name} must be finite and of shape {old.shape}, as its config.json says"
            )
        parameters[name].set_value(from_host(array, old.sharding))
    peers.require_same({f"the checksum of {source}": checksum})
