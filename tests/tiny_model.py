"""A BERT with random weights, in a folder as the Hub has it."""

import json

import numpy as np
import safetensors.numpy

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"{kind}{i}" for kind in ("key", "noise") for i in range(10))]
WIDTH = 32


def write_model(folder, **changes):
    folder.mkdir()
    config = {
        "model_type": "bert",
        "vocab_size": len(WORDS),
        "max_position_embeddings": 16,
        "hidden_act": "gelu",
    }
    config |= {
        "hidden_size": WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    for name, content in ("config", config | changes), ("tokenizer", tokenizer):
        (folder / f"{name}.json").write_text(json.dumps(content))
    rng = np.random.default_rng(0)
    rows = {"word": len(WORDS), "position": 16, "token_type": 2}
    arrays = {f"embeddings.{name}_embeddings.weight": rng.normal(size=(n, WIDTH)) for name, n in rows.items()}
    layers = {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    layers |= {
        "attention.output.dense": (WIDTH, WIDTH),
        "intermediate.dense": (64, WIDTH),
        "output.dense": (WIDTH, 64),
    }
    for name, shape in layers.items():
        arrays[f"encoder.layer.0.{name}.weight"] = rng.normal(size=shape) / 10
        arrays[f"encoder.layer.0.{name}.bias"] = rng.normal(size=shape[0]) / 10
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        arrays |= {f"{name}.LayerNorm.gamma": np.ones(WIDTH), f"{name}.LayerNorm.beta": np.zeros(WIDTH)}
    safetensors.numpy.save_file(
        {f"bert.{k}": v.astype(np.float32) for k, v in arrays.items()}, folder / "model.safetensors"
    )
    return folder
