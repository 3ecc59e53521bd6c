import numpy as np
import pytest
from flax import nnx
from PIL import Image

import hypdist
from hypdist.encoders.images.pictures import PictureRows
from hypdist.encoders.pretrained.models import describe, load_weights
from hypdist.encoders.pretrained.network import PretrainedEncoder
from hypdist.sharding.processes import BatchShare
from tests.pictures import CLASSES, pixels, write_folder
from tests.small_run import logged
from tests.tiny_model import write_files, write_model

pytestmark = [pytest.mark.slow, pytest.mark.torch]


@pytest.mark.parametrize(
    "name, size",
    [("google/vit-base-patch16-224", None), ("facebook/dinov2-small", None), ("facebook/dinov2-small", 42)],
)
def test_pixels_and_embeddings_are_those_of_transformers(name, size):
    peer, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8))
    images, pictures = [noise.resize(sides) for sides in ((401, 300), (150, 233))], describe(name).sized(size)
    batch = PictureRows(pictures, images).read(np.arange(2), 2, BatchShare())
    body = PretrainedEncoder(pictures, 4, nnx.Rngs(0)).body
    load_weights(body, name, pictures)
    ours = nnx.jit(lambda body: body(batch))(body)

    mean, deviation = (np.array(pictures.network[key]) for key in ("mean", "deviation"))
    given = ((batch.values / 255 - mean) / deviation).transpose(0, 3, 1, 2).astype(np.float32)
    if size is None:
        processor = peer.ViTImageProcessorPil if "vit" in name else peer.BitImageProcessorPil
        gaps = np.abs(given - processor.from_pretrained(name)(images, return_tensors="np").pixel_values)
        assert gaps.max() < 1e-5
    with torch.no_grad():
        theirs = peer.AutoModel.from_pretrained(name)(torch.from_numpy(given)).last_hidden_state[:, 0]
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


CROP = {"do_center_crop": True, "crop_size": 16}


@pytest.mark.parametrize(
    "kind, steps, config",
    [
        ("ViT", {"do_rescale": False, "image_std": [90, 100, 110]}, {"qkv_bias": False}),
        ("ViT", {"rescale_factor": 0.01, "do_normalize": False, "resample": 0}, {"patch_size": [4, 4]}),
        ("ViT", {"size": 21, "image_mean": 0.3} | CROP, {}),
        ("ViT", {"size": {"shortest_edge": 19}, "do_normalize": None} | CROP, {}),
        ("ViT", {"size": 19, "default_to_square": False} | CROP, {}),
        ("ViT", {"size": [18, 18]}, {"image_size": 18}),
        ("Bit", {"size": 20, "crop_size": 16}, {}),
        ("Bit", {"size": {"height": 16, "width": 16}, "do_center_crop": False}, {}),
        ("CLIP", {"size": 16, "crop_size": 16}, {}),
        ("DeiT", {"size": 23, "crop_size": 16}, {}),
    ],
)
def test_settings_have_the_effect_that_they_have_in_transformers(tmp_path, kind, steps, config):
    peer, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    model = write_model(tmp_path / "model", "vit", **config)
    write_files(model, preprocessor_config=steps | {"image_processor_type": f"{kind}ImageProcessor"})
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (*sides, 3), np.uint8)) for sides in ((41, 30), (9, 23))]
    pictures = describe(str(model))
    batch = PictureRows(pictures, images).read(np.arange(2), 2, BatchShare())
    body = PretrainedEncoder(pictures, 4, nnx.Rngs(0)).body
    load_weights(body, str(model), pictures)
    given = getattr(peer, f"{kind}ImageProcessorPil").from_pretrained(model)(images, return_tensors="pt")
    with torch.no_grad():
        theirs = peer.AutoModel.from_pretrained(model)(**given).last_hidden_state[:, 0]
    np.testing.assert_allclose(nnx.jit(lambda body: body(batch))(body), theirs, atol=1e-4, rtol=0)


def test_a_vision_transformer_is_fine_tuned_alike_on_two_meshes_and_opens_without_its_files(tmp_path):
    peer = pytest.importorskip("transformers")
    pytest.importorskip("torch").manual_seed(0)
    shape = peer.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
        patch_size=4,
        initializer_range=0.2,
    )
    peer.Dinov2Model(shape).save_pretrained(model := tmp_path / "model")
    (model / "preprocessor_config.json").write_text('{"size": 32, "crop_size": 32}')
    options = {
        "train": write_folder(tmp_path / "images"),
        "encoder": model,
        "image_size": 16,
        "steps": 30,
        "log_every": 1,
    }
    options |= {"encoder_rate": 3e-3, "learning_rate": 0.02}
    hypdist.train(hypdist.Config(out=tmp_path / "a", mesh="1x1", batch_size=10, **options))
    hypdist.train(
        hypdist.Config(out=tmp_path / "b", mesh="2x2", batch_size=5, accumulate=2, remat=True, **options)
    )
    np.testing.assert_allclose(
        logged(tmp_path / "a", "loss")[:5], logged(tmp_path / "b", "loss")[:5], rtol=1e-3
    )
    model.rename(tmp_path / "gone")
    found = hypdist.load(tmp_path / "b").predict([pixels(label, 99) for label in CLASSES])
    assert [str(one.labels[0]) for one in found] == CLASSES
