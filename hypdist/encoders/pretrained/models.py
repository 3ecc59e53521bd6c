"""Reading a model of any known family: its description, and its weights."""

from __future__ import annotations

import zlib

import numpy as np
from flax import nnx

from hypdist.encoders.images.pictures import Pictures
from hypdist.encoders.pretrained import hub, image_models, text_models
from hypdist.encoders.pretrained.tokens import Tokenizer
from hypdist.encoders.pretrained.transformer import ACTIVATIONS, TextShape
from hypdist.encoders.pretrained.vision import VisionShape
from hypdist.errors import UsageError, require_choice
from hypdist.sharding import peers
from hypdist.sharding.gathering import from_host


def describe(source: str) -> Tokenizer | Pictures:
    """It needs none of the weights."""
    folder, families = hub.folder_of(source, *hub.DESCRIPTIONS), text_models.FAMILIES + image_models.FAMILIES
    try:
        config = hub.read_json(folder / "config.json")
        if (family := config.get("model_type")) not in families:
            raise UsageError(
                f"{source} has the architecture {family!r}, and hypdist knows {', '.join(families)}"
            )
        unknown = ("auto_map", "is_decoder", "quantization_config", "use_swiglu_ffn")
        changed = [name for name in unknown if config.get(name)]
        if changed or config.get("position_embedding_type", "absolute") != "absolute":
            cause = next(iter(changed), "position_embedding_type")
            raise UsageError(
                f"{source} is not a plain {family} encoder, by its {cause}; a model's own code never runs"
            )
        texts = family in text_models.FAMILIES
        model = (
            text_models.describe(source, folder, config) if texts else image_models.describe(folder, config)
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the description of the model {source} is damaged or incomplete ({error!r})"
        ) from None
    require_choice(f"the activation of {source}", (model.network or {})["activation"], ACTIVATIONS)
    return model


def _weights(source: str, model: Tokenizer | Pictures) -> hub.Weights:
    with hub.tensors(source) as tensors:
        if isinstance(model, Pictures):
            yield from image_models.weights(tensors, VisionShape(**model.network or {}), model.size)
        else:
            yield from text_models.weights(tensors, TextShape(**model.network))


def load_weights(body: nnx.Module, source: str, model: Tokenizer | Pictures) -> None:
    """Each device takes its own slice of each."""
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
