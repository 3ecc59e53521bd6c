"""A pretrained transformer, with a projection to the head's dim."""

from __future__ import annotations

import dataclasses
import zlib

import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput, Features
from hypdist.data.featurizers import Featurizer, network_of
from hypdist.data.pictures import Pictures, Pixels
from hypdist.data.tokens import Tokenizer, Tokens
from hypdist.encoders import hub, image_models, text_models
from hypdist.encoders.spec import EncoderSpec, Site
from hypdist.encoders.transformer import ACTIVATIONS, Shape, Transformer
from hypdist.encoders.vision import VisionShape, VisionTransformer
from hypdist.errors import UsageError, require_choice
from hypdist.manifolds.vectors import norm
from hypdist.parts import Statistics
from hypdist.sharding import peers, weights
from hypdist.sharding.gathering import from_host


class PretrainedEncoder(nnx.Module):
    """Its output has length 1."""

    def __init__(self, model: Tokenizer | Pictures, dim: int, rngs: nnx.Rngs) -> None:
        network = network_of(model)
        self.body = (
            VisionTransformer(VisionShape(**network), model.size, rngs)
            if isinstance(model, Pictures)
            else Transformer(Shape(**network), rngs)
        )
        self.projection = nnx.Linear(network["width"], dim, rngs=rngs)
        weights.annotate(self)

    def __call__(self, features: Tokens | Pixels) -> Array:
        return self.projected(self.body(features))  # type: ignore[arg-type]

    def projected(self, pooled: Array) -> Array:
        h = weights.whole(self.projection)(pooled / norm(pooled))
        return h / norm(h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedSpec(EncoderSpec):
    source: str
    """A Hugging Face name or a folder. Only the start of a new run reads it."""
    max_tokens: int | None = None

    inherited = ("max_tokens", "image_size")

    def unused(self, data: Statistics) -> dict[str, str]:
        return super().unused(data) | ({"max_tokens": "the rows are images"} if data.kind == "image" else {})

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer:
        return self.adjusted(describe(self.source))

    def adjusted(self, earlier: Featurizer) -> Featurizer:
        assert isinstance(earlier, Tokenizer | Pictures)
        return (
            earlier.limited(self.max_tokens)
            if isinstance(earlier, Tokenizer)
            else earlier.sized(self.image_size)
        )

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        assert isinstance(featurizer, Tokenizer | Pictures)
        return (
            featurizer.features(cache, corpus)
            if isinstance(featurizer, Tokenizer)
            else featurizer.features(corpus)
        )

    def build(self, site: Site, rngs: nnx.Rngs) -> PretrainedEncoder:
        assert isinstance(site.featurizer, Tokenizer | Pictures)
        return PretrainedEncoder(site.featurizer, site.dim, rngs)

    def body(self, encoder: PretrainedEncoder) -> nnx.Module:  # type: ignore[override]
        return encoder.body

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        return body(features, dtype=self.activations, remat=self.remat, parts=parts)

    def finish(self, encoder: PretrainedEncoder, encoded: Array) -> Array:  # type: ignore[override]
        return encoder.projected(encoded)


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
    require_choice(f"the activation of {source}", network_of(model)["activation"], ACTIVATIONS)
    return model


def _weights(source: str, model: Featurizer | None) -> hub.Weights:
    with hub.tensors(source) as tensors:
        if isinstance(model, Pictures):
            yield from image_models.weights(tensors, VisionShape(**network_of(model)), model.size)
        else:
            yield from text_models.weights(tensors, Shape(**network_of(model)))


def load_weights(body: nnx.Module, source: str, model: Featurizer | None) -> None:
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
    peers.agree({f"the checksum of {source}": checksum})
