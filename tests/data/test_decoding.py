"""Images of more than 8 bits, and files whose metadata is odd."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data import bit_depth, decoding, formats
from hypdist.data.rows import Reading
from hypdist.encoders.images.pictures import Pictures
from hypdist.errors import UsageError
from hypdist.sharding.processes import BatchShare

GREYS = np.random.default_rng(0).integers(0, 241, (4, 16, 16))
GREYS[:, 0, 0] = 240
GREYS[3] //= 200  # A dark image.


def encoded(values, kind="PNG", **options):
    Image.fromarray(values).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def colour_png(values):
    """Of 16 bits a channel, which Pillow cannot write."""

    def chunk(name, content):
        return (
            struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
        )

    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def colour_ppm(values):
    return b"P6 16 16 65535 " + np.repeat(values, 3).astype(">u2").tobytes()


def png(values):
    return encoded(values.astype(np.uint16))


def tiff(values):
    return encoded(values.astype(np.int32), "TIFF")


def job(folder, files):
    for index, content in enumerate(files):
        (inner := folder / "images" / f"class{index // 2}").mkdir(parents=True, exist_ok=True)
        (inner / f"{index}.png").write_bytes(content)
    return job_of(hypdist.Config(train=folder / "images", out=folder / "run", augment="none", dim=4))


def greys(features, count=4):
    return features.read(np.arange(count), count, BatchShare()).values[..., 0]


@pytest.mark.parametrize(
    "save, bits",
    [(png, 8), (tiff, 8), (png, 10), (png, 12), (png, 14), (png, 16), (tiff, 24), (colour_png, 16)],
)
def test_deep_images_train_and_predict_as_their_8_bits(tmp_path, save, bits):
    files = [save(one << (bits - 8)) for one in GREYS]
    prepared = job(tmp_path, files)
    np.testing.assert_array_equal(greys(prepared.training_data().features), GREYS)
    restored = Pictures(**prepared.record.featurizer.stored())
    np.testing.assert_array_equal(greys(restored.of_values(files[3:]), 1), GREYS[3:])


def test_a_run_that_stored_no_depth_reads_16_bits():
    stored = {"size": 16, "kept": 1.0, "squash": False, "resample": 2, "network": None}
    features = Pictures(**stored).of_values([png(GREYS[0] * 16)])
    np.testing.assert_array_equal(greys(features, 1)[0], GREYS[0] // 16)


def test_an_image_that_the_sample_missed_sets_the_depth(monkeypatch):
    monkeypatch.setattr(bit_depth, "_SAMPLE", 2)
    files = [png(GREYS[0]), png(GREYS[1] * 16), png(GREYS[2]), png(GREYS[3])]
    assert bit_depth.Images(4, files.__getitem__).depth() == 12


@pytest.mark.parametrize(
    "files, message",
    [
        ([tiff(one - 100) for one in GREYS], r"0\.png: its values are -100 to 140"),
        ([encoded(np.float32(one / 480), "TIFF") for one in GREYS], r"0\.png: .* floats, 0 to 0\.5"),
        ([colour_png(one * 16) for one in GREYS], r"\.png has 16 bits a colour.* 0 to 4,095"),
        ([colour_ppm(one * 16) for one in GREYS], r"\.png has 16 bits a colour.* 0 to 4,095"),
        ([png(GREYS[0] * 256)] + [png(GREYS[1])] * 11, r"0\.png has values up to 61,440.* 0 to 240"),
    ],
)
def test_a_range_that_cannot_be_read_is_named_before_training(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        job(tmp_path, files)


def test_a_model_refuses_another_range_than_its_own():
    with pytest.raises(UsageError, match="0 to 61,440, and the model takes 0 to 4,095"):
        greys(Pictures(16, bit_depth=12).of_values([png(GREYS[0] * 256)]), 1)
    of_8_bits = Pictures(16, bit_depth=None)
    with pytest.raises(UsageError, match="within 0 to 240"):
        of_8_bits.of_values([png(one) for one in GREYS])
    np.testing.assert_array_equal(greys(of_8_bits.of_values([png(one * 256) for one in GREYS])), GREYS)


PLAIN = np.uint8(GREYS[0, :8])


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F], exif[0x011A] = orientation, "a camera's maker", 72.0
    exif.get_ifd(0x8769)[0x9003] = "2020:01:01 00:00:00"
    return exif.tobytes()


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_undone(orientation):
    content = encoded(PLAIN, exif=exif_of(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    np.testing.assert_array_equal(decoding.decoded(content), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_no_damage_to_the_exif_costs_the_pixels(kind):
    sound = exif_of(6)
    damaged = [sound[:length] for length in range(6, len(sound), 3)]
    damaged += [sound[:at] + bytes([new]) + sound[at + 1 :] for at in range(6, 80) for new in (2, 5, 255)]
    expected = np.sort(decoding.decoded(encoded(PLAIN, kind)), axis=None)
    for exif in damaged:
        found = decoding.decoded(encoded(PLAIN, kind, exif=exif))
        np.testing.assert_array_equal(np.sort(found, axis=None), expected)


def test_a_folder_with_large_metadata_and_avif_is_read(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("comment", "x" * 3_000_000, zip=True)
    (folder := tmp_path / "class").mkdir()
    (folder / "profile.png").write_bytes(encoded(PLAIN, icc_profile=bytes(1_200_000)))
    (folder / "text.png").write_bytes(encoded(PLAIN, pnginfo=text))
    (folder / "new.avif").write_bytes(encoded(PLAIN, "AVIF", quality=100))
    found = [np.asarray(decoding.decoded(row.content))[..., 0] for row in formats.read(tmp_path, Reading())]
    np.testing.assert_allclose(np.int32(found), [PLAIN] * 3, atol=2)
