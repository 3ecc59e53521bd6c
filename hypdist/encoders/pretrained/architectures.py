"""The settings of config.json that all families share."""

from __future__ import annotations

from typing import NamedTuple

from hypdist.encoders.pretrained.files import ConfigFile
from hypdist.encoders.pretrained.layers import ACTIVATIONS, Stack


class Keys(NamedTuple):
    """A family's names for the fields of a `Stack`. The defaults are BERT's."""

    width: str = "hidden_size"
    inner: str = "intermediate_size"
    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    activation: str = "hidden_act"


def require_plain(config: ConfigFile) -> None:
    """Refuses what makes a model of a known family compute something else."""
    plain = f"hypdist runs only a plain {config['model_type']} encoder"
    config.require_unset(
        {
            "auto_map": "a model's own code never runs",
            "quantization_config": "hypdist reads no quantised weights",
            "transformers_weights": "hypdist reads only model.safetensors or its shards",
            **dict.fromkeys(("is_decoder", "is_causal", "add_cross_attention"), plain),
            **dict.fromkeys(("pruned_heads", "use_swiglu_ffn"), plain),
        }
    )
    if config["model_type"] != "modernbert":  # Its positions are rotary, whatever this says.
        config.require_value("position_embedding_type", "absolute", plain)
    if any(name.endswith("ForCausalLM") for name in config.get("architectures") or ()):
        config.refuse("architectures", plain)


def stack_of(config: ConfigFile, keys: Keys, epsilon: float, unbiased: list[str]) -> Stack:
    width, heads = config.count(keys.width), config.count(keys.heads)
    if width % heads:
        config.refuse(keys.heads, f"it must divide {keys.width}, which is {width}")
    config.require_value("head_dim", width // heads, f"hypdist needs {keys.width} / {keys.heads}")
    if config[keys.activation] not in ACTIVATIONS:
        config.refuse(keys.activation, f"hypdist has the activations {', '.join(ACTIVATIONS)}")
    inner, layers = config.count(keys.inner), config.count(keys.layers)
    return Stack(width, inner, layers, heads, config[keys.activation], float(epsilon), unbiased=unbiased)
