import io
import json
import multiprocessing
import os
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

from hypdist.data import array_records, corpus, decoding, formats, mapped
from hypdist.data.batches import Dataset, batch_of, batches
from hypdist.data.cache import Cache
from hypdist.data.rows import Reading
from hypdist.encoders.images.pictures import PictureRows, Pictures
from hypdist.inference.output import json_line
from hypdist.sharding.processes import BatchShare
from tests.pictures import CLASSES, pixels, write_folder

UPRIGHT = np.kron([[0, 255, 255], [255, 0, 0]], np.ones((8, 8))).astype(np.uint8)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def saved_in_each_way():
    grey, exif = Image.fromarray(UPRIGHT), Image.Exif()
    exif[0x0112] = 6
    ink = np.dstack([np.zeros((16, 24, 3), np.uint8), 255 - UPRIGHT])
    palette = Image.fromarray(UPRIGHT // 255).convert("P")
    palette.putpalette([0, 0, 0, 200, 0, 0])
    return {
        "grey": encoded(grey),
        "bits": encoded(grey.convert("1")),
        "16 bits": encoded(Image.fromarray(np.where(UPRIGHT, 65535, 300).astype(np.uint16))),
        "rgba": encoded(Image.fromarray(ink)),
        "grey and alpha": encoded(Image.fromarray(ink).convert("LA")),
        "palette": encoded(palette, transparency=1),
        "gif": encoded(grey, "GIF"),
        "cmyk": encoded(grey.convert("CMYK"), "JPEG", quality=100),
        "turned": encoded(grey.rotate(90, expand=True), "JPEG", quality=100, exif=exif),
        "turned tiff": encoded(grey.rotate(90, expand=True), "TIFF", exif=exif),
        "array": UPRIGHT,
        "pillow": grey,
    }


@pytest.mark.parametrize("name", saved_in_each_way())
def test_an_image_is_what_a_person_sees(name):
    found = np.asarray(decoding.decoded(saved_in_each_way()[name]), int)
    assert found.shape == (16, 24, 3) and np.abs(found - UPRIGHT[..., None]).max() <= 2


def with_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda png: b"<html>", r"top/3.png is damaged, or is none of JPEG"),
        (lambda png: b"", r"top/3.png is damaged"),
        (lambda png: with_size(png, 10_000), r"top/3.png has over 80,000,000 pixels"),
        (lambda png: with_size(png, 100_000), r"top/3.png has over 80,000,000 pixels"),
    ],
)
def test_a_bad_header_is_named_before_any_image_is_decoded(tmp_path, damage, message):
    path = write_folder(tmp_path, 4) / "top/3.png"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        list(formats.read(tmp_path, Reading()))


def seen(source, **reading):
    rows = formats.read(source, Reading(**reading))
    return sorted((list(map(str, row.labels)), decoding.decoded(row.content).tobytes()) for row in rows)


def test_folders_tables_and_records_give_the_same_rows(tmp_path, capsys):
    folder = write_folder(tmp_path / "images", 8)
    expected = sorted(([CLASSES[i % 4]], pixels(CLASSES[i % 4], i).tobytes()) for i in range(8))
    (folder / "é a").rename(folder / unicodedata.normalize("NFD", "é a"))
    pairs = [(path.parent.name, path.relative_to(tmp_path)) for path in sorted(folder.glob("*/*"))]
    assert seen(folder / "*/*.png") == expected
    for clutter in (".DS_Store", "top/._3.png", "top/Thumbs.db", "top/notes.txt"):
        (folder / clutter).write_text("x")
    assert seen(folder) == expected and "left out: 1, such as" in capsys.readouterr().err

    (tmp_path / "t.csv").write_text("\ufeffPath;Label\r\n" + "".join(f"{b};{a}\r\n" for a, b in pairs))
    (tmp_path / "t.jsonl").write_text(
        "\n".join(json.dumps({"label": unicodedata.normalize("NFC", a), "at": str(b)}) for a, b in pairs)
    )
    assert seen(tmp_path / "t.csv") == seen(tmp_path / "t.jsonl", image_column="at") == expected
    assert {type(row.content) for row in formats.read(tmp_path / "t.csv", Reading(text_column="path"))} == {
        str
    }

    writer = ArrayRecordWriter(str(tmp_path / "t.array_record-00000-of-00001"), "group_size:1")
    for label, path in pairs:
        writer.write(
            array_records.example((tmp_path / path).read_bytes(), unicodedata.normalize("NFC", label))
        )
    writer.close()
    assert seen(tmp_path / "t.array_record*") == expected

    shutil.rmtree(folder / "top")
    with pytest.raises(ValueError, match=r"cannot read .*top/3.png: No such file"):
        seen(tmp_path / "t.csv")


def test_a_record_may_have_integer_labels_and_other_features(tmp_path):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    features = {
        b"weight": field(2, field(1, struct.pack("<f", 0.5))),
        b"image/class/label": field(3, field(1, b"\xac\x02\x05")),
        b"image/encoded": field(1, field(1, b"P5 1 1 255 \x09")),
    }
    record = field(1, b"".join(field(1, field(1, key) + field(2, value)) for key, value in features.items()))
    writer = ArrayRecordWriter(str(path := tmp_path / "t.array_record"), "group_size:1")
    writer.write(record), writer.write(record[:-3]), writer.close()
    rows = formats.read(path, Reading())
    labels, locator, *_ = next(rows)
    assert labels == [300, 5] and decoding.decoded(locator).getpixel((0, 0)) == (9, 9, 9)
    with pytest.raises(ValueError, match=r"t.array_record, record 1 is not a tf.train.Example"):
        next(rows)
    path.write_text("no records")
    with pytest.raises(ValueError, match="as an ArrayRecord file"):
        next(formats.read(path, Reading()))


def dataset(tmp_path, augment="crop"):
    rows = corpus.from_files(Cache(tmp_path / "cache"), write_folder(tmp_path / "images"), Reading())
    features = PictureRows(Pictures(8), rows.content, (augment, 0))
    return Dataset(features, rows.labels, rows.names, np.arange(4))


@pytest.mark.parametrize("augment", ["crop", "warp"])
def test_hosts_open_only_their_share_of_the_same_batch(tmp_path, monkeypatch, augment):
    data, opened, decoded = dataset(tmp_path, augment), [], decoding.decoded
    whole = batch_of(data, 22, BatchShare(), 0, 0).features.values
    monkeypatch.setattr(
        decoding, "decoded", lambda source, *rest: opened.append(source) or decoded(source, *rest)
    )
    values, real = map(
        np.concatenate,
        zip(*(batch_of(data, 22, BatchShare((i,), 4), 0, 0).features for i in range(4)), strict=True),
    )
    assert (values[real] == whole).all() and len(opened) == len(set(opened)) == real.sum() == 22
    later = batch_of(data, 22, BatchShare(), 1, 0).features.values
    assert not {image.tobytes() for image in whole} & {image.tobytes() for image in later}


@pytest.mark.slow
def test_workers_give_the_same_batches_and_end_with_the_stream(tmp_path):
    data = dataset(tmp_path)
    assert b"top/3.png" not in mapped.share(data.batch, tmp_path / "a").pickled  # They map the cache.
    assert b"top/3.png" not in (tmp_path / "a").read_bytes()
    stream = batches(data, 8, BatchShare(), range(2, 100), 5, workers=2)
    for step in range(2, 7):
        found, expected = next(stream), batch_of(data, 8, BatchShare(), step, 5)
        assert (found.features.values == expected.features.values).all() and (
            found.labels == expected.labels
        ).all()
    assert len(multiprocessing.active_children()) == 2
    stream.close()
    assert not multiprocessing.active_children()


def test_lists_of_paths_as_data_sets_ship_them(tmp_path):
    folder = write_folder(tmp_path / "images", 4)
    paths = [path.relative_to(tmp_path) for path in sorted(folder.glob("*/*")) if " " not in str(path)]
    (tmp_path / "list.txt").write_text("".join(f"{path} {n}\n" for n, path in enumerate(paths)))
    lines = (json.dumps({"file_name": str(path), "label": n}) for n, path in enumerate(paths))
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines))
    found = seen(tmp_path / "metadata.jsonl")
    assert len(found) == 3 and found == seen(tmp_path / "list.txt", image_column="1", label_column="2")


def test_a_name_that_is_not_utf8_is_written_as_json(tmp_path):
    (write_folder(tmp_path, 4) / "top/3.png").rename(tmp_path / "top" / os.fsdecode(b"caf\xe9.png"))
    lines = [json_line({"id": row.id}).encode() for row in formats.read(tmp_path, Reading(), labelled=False)]
    assert len(lines) == 4 and all(Path(json.loads(line)["id"]).exists() for line in lines)


def test_a_folder_that_would_lose_images_or_train_on_its_splits_is_refused(tmp_path):
    for split in ("train", "test"):
        write_folder(tmp_path / split, 4)
    with pytest.raises(ValueError, match=r"the classes would be the folders right inside .*: test, train"):
        seen(tmp_path)
    (tmp_path / "train/top/photo.HEIC").touch()
    with pytest.raises(ValueError, match=r"photo.HEIC is in an image format that hypdist does not read"):
        seen(tmp_path / "train")
