"""Models with random weights, in folders as the Hub has them."""

import json

import numpy as np
import safetensors.numpy

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"{kind}{i}" for kind in ("key", "noise") for i in range(10))]
WIDTH, INNER = 32, 64
TEXT_FAMILIES = ["bert", "mpnet", "modernbert"]
SQUARE = WIDTH, WIDTH


def write_files(folder, **files):
    """Sets keys in the JSON files of these names, and makes those that are absent."""
    for name, content in files.items():
        path = folder / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        if path.exists() and isinstance(content, dict):
            content = json.loads(path.read_text()) | content
        path.write_text(json.dumps(content))
    return folder


def as_sentence_model(folder, pooling, *more):
    modules = [
        {"name": str(i), "type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}" * bool(i)}
        for i, kind in enumerate(["Transformer", "Pooling", *more])
    ]
    pooling = {"1_Pooling/config": {"word_embedding_dimension": WIDTH} | pooling}
    return write_files(folder, modules=modules, sentence_bert_config={"max_seq_length": 8}, **pooling)


def with_prompt(folder, prompt):
    settings = {"prompts": {"task": prompt, "other": "key9 "}, "default_prompt_name": "task"}
    return write_files(folder, config_sentence_transformers=settings)


def _linear(rng, shapes, biased=True):
    arrays = {}
    for name, shape in shapes.items():
        arrays[f"{name}.weight"] = rng.normal(size=shape) / 10
        if biased:
            arrays[f"{name}.bias"] = rng.normal(size=shape[0]) / 10
    return arrays


def _norms(rng, names, biased=True):
    scales = {f"{name}.weight": rng.uniform(0.7, 1.3, WIDTH) for name in names}
    return scales | {f"{name}.bias": rng.normal(size=WIDTH) / 10 for name in names if biased}


def _within(prefix, arrays):
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def _embeddings(rng, **rows):
    return {f"embeddings.{name}_embeddings.weight": rng.normal(size=(n, WIDTH)) for name, n in rows.items()}


_FEED_FORWARD = {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}


def _bert(rng, config):
    arrays = _embeddings(rng, word=len(WORDS), position=16, token_type=2)
    maps = dict.fromkeys([f"attention.self.{name}" for name in ("query", "key", "value")], SQUARE)
    arrays |= _within(
        "encoder.layer.0", _linear(rng, maps | {"attention.output.dense": SQUARE} | _FEED_FORWARD)
    )
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        arrays |= {f"{name}.LayerNorm.gamma": np.ones(WIDTH), f"{name}.LayerNorm.beta": np.zeros(WIDTH)}
    return _within("bert", arrays)


def _mpnet(rng, config):
    arrays = _embeddings(rng, word=len(WORDS), position=config["max_position_embeddings"])
    arrays["encoder.relative_attention_bias.weight"] = rng.normal(size=(32, 2))
    layer = _linear(rng, {f"attention.attn.{name}": SQUARE for name in "qkvo"} | _FEED_FORWARD)
    layer |= _norms(rng, ["attention.LayerNorm", "output.LayerNorm"])
    return _within(
        "mpnet", arrays | _within("encoder.layer.0", layer) | _norms(rng, ["embeddings.LayerNorm"])
    )


def _modernbert(rng, config):
    arrays = _embeddings(rng, tok=len(WORDS))
    for index in range(2):
        layer = _linear(
            rng, {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": SQUARE}, config.get("attention_bias")
        )
        layer |= _linear(
            rng, {"mlp.Wi": (2 * INNER, WIDTH), "mlp.Wo": (WIDTH, INNER)}, config.get("mlp_bias")
        )
        arrays |= _within(f"layers.{index}", layer)
    norms = ["embeddings.norm", "layers.0.mlp_norm", "layers.1.attn_norm", "layers.1.mlp_norm", "final_norm"]
    return _within("model", arrays | _norms(rng, norms, config.get("norm_bias")))


def _vit(rng, config):
    maps = dict.fromkeys([f"attention.attention.{name}" for name in ("query", "key", "value")], SQUARE)
    layer = _linear(rng, maps, config.get("qkv_bias", True))
    layer |= _linear(rng, {"attention.output.dense": SQUARE} | _FEED_FORWARD)
    layer |= _norms(rng, ["layernorm_before", "layernorm_after"])
    embeddings = _linear(rng, {"patch_embeddings.projection": (WIDTH, 3, 4, 4)})
    embeddings["cls_token"] = rng.normal(size=(1, 1, WIDTH))
    embeddings["position_embeddings"] = rng.normal(size=(1, 17, WIDTH))
    return _within("embeddings", embeddings) | _within("encoder.layer.0", layer) | _norms(rng, ["layernorm"])


_TEXTS = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "pad_token_id": 0}
_MODERN = {"num_hidden_layers": 2, "hidden_activation": "gelu", "local_attention": 4}
_FAMILIES = {
    "bert": (_bert, _TEXTS),
    "mpnet": (_mpnet, _TEXTS | {"max_position_embeddings": 18, "tokenizer_class": "BertTokenizer"}),
    "modernbert": (_modernbert, _TEXTS | _MODERN),
    "vit": (_vit, {"image_size": 16, "patch_size": 4}),
}
_TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
}


def write_model(folder, family="bert", **changes):
    """A text model takes up to 16 tokens, and the ViT images of 16 × 16. `changes` go into config.json."""
    folder.mkdir()
    weights, own = _FAMILIES[family]
    config = {"model_type": family, "hidden_size": WIDTH, "intermediate_size": INNER, "hidden_act": "gelu"}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2} | own | changes
    arrays = weights(np.random.default_rng(0), config)
    safetensors.numpy.save_file(
        {name: array.astype(np.float32) for name, array in arrays.items()}, folder / "model.safetensors"
    )
    if family == "vit":
        return write_files(folder, config=config, preprocessor_config={"size": 16})
    return write_files(folder, config=config, tokenizer=_TOKENIZER, tokenizer_config={"pad_token": "[PAD]"})
