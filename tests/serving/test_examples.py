import base64
import io
import socket

import numpy as np
import pytest
import scipy.sparse
from PIL import Image

import hypdist
from hypdist.data import decoding
from tests.pictures import CLASSES, pixels, write_folder
from tests.serving.running import assert_like, compilations, held, running

pytestmark = pytest.mark.slow


def trained(train, folder):
    return hypdist.train(hypdist.Config(train=train, out=folder / "run", dim=4, steps=8, mesh="1x1"))


@pytest.fixture(scope="module", params=["dense", pytest.param("sparse", marks=pytest.mark.sweep)])
def vectors(request, tmp_path_factory):
    """A model of 12 features, and some of its rows."""
    folder, rng = tmp_path_factory.mktemp("vectors"), np.random.default_rng(0)
    rows, labels = rng.normal(size=(60, 12)).astype(np.float32), np.arange(60) % 6
    if request.param == "sparse":
        rows *= rng.random(rows.shape) < 0.3
    rows[np.arange(60), labels] = 3
    given = scipy.sparse.csr_matrix(rows) if request.param == "sparse" else rows
    classifier = trained([(given[index], int(label)) for index, label in enumerate(labels)], folder)
    with running(classifier) as client:
        yield client, classifier, rows[:20]


def sparse(row):
    return {"ids": np.flatnonzero(row).tolist(), "values": row[row != 0].tolist()}


def test_a_vector_may_be_written_whole_or_by_its_ids(vectors):
    client, classifier, rows = vectors
    mixed = [sparse(row) if index % 3 else row.tolist() for index, row in enumerate(rows)]
    with compilations() as compiled:
        found = [client.answers(texts) for texts in (rows.tolist(), [*map(sparse, rows)], mixed)]
        (empty,) = client.answers([{"ids": [], "values": []}])
    assert not compiled
    for answers in found:
        assert_like(answers, classifier.predict(rows))
    assert empty["scores"] == pytest.approx(classifier.predict(np.zeros((1, 12)))[0].scores, rel=1e-4)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([1] * 11, "texts[1] has 11 features, and this model takes 12"),
        ([1e39] * 12, "texts[1] has a number that is too large for float32"),
        ([0, float("nan")] * 6, "texts[1][1]: Input should be a finite number"),
        (["1"] * 12, "texts[1][0]: Input should be a valid number"),
        ("a secret", "texts[1]: Input should be a valid array"),
        ({"ids": [12], "values": [1]}, "texts[1] has an id outside this model's 0 to 11"),
        ({"ids": [-1], "values": [1]}, "texts[1].ids[0]: Input should be greater than or equal to 0"),
        ({"ids": [1, 2], "values": [1]}, "texts[1] has 2 ids and 1 values"),
        ({"ids": [], "values": [], "a secret": 1}, "texts[1]: the only fields are ids and values"),
    ],
)
def test_a_bad_vector_is_named_by_its_position(vectors, item, message):
    client, _, rows = vectors
    assert client.post([rows[0].tolist(), item]) == (422, {"detail": message})


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    classifier = trained(write_folder(folder / "images"), folder)
    with running(classifier) as client:
        yield client, classifier, folder / "images"


def png(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encoded(content):
    return base64.encodebytes(content).decode()  # In lines, as the command base64 writes it.


def test_images_are_sent_in_base64(images):
    client, classifier, _ = images
    pictures = [pixels(CLASSES[seed % 4], seed) for seed in range(11)]
    with compilations() as compiled:
        answers = [client.answers([encoded(png(one)) for one in some]) for some in (pictures, pictures[:1])]
    assert not compiled
    assert_like(answers[0] + answers[1], classifier.predict(pictures + pictures[:1]))


def test_a_path_or_a_url_is_never_opened(images):
    client, classifier, folder = images
    path = str(next(folder.glob("top/*.png")))
    assert classifier.predict([path])[0].labels  # Python's `predict` does open it.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/top.png"
        for name in (path, f"file://{path}", url):
            for item in (name, encoded(name.encode())):
                status, refusal = client.post([item])
                assert status == 422 and "not its path or URL" in refusal["detail"]
                assert "top" not in refusal["detail"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_image_that_breaks_off_fails_only_its_own_request(images):
    client, classifier, _ = images
    first, second = (png(pixels(label, 0)) for label in CLASSES[:2])
    with held(client) as post:
        futures = [post([encoded(content)]) for content in (first, first[:-200], second)]
    assert [future.result()[0] for future in futures] == [200, 422, 200]
    assert_like(futures[0].result()[1] + futures[2].result()[1], classifier.predict([first, second]))


def test_the_range_of_deep_images_is_judged_request_by_request(images):
    client, *_ = images
    dark, bright = (encoded(png(np.full((16, 16), level, np.uint16))) for level in (4000, 60_000))
    with held(client) as post:
        whole = post([bright, *[dark] * 9])  # Its last batch has only dark ones.
        status, refusal = client.post([dark])
    assert status == 422 and "trained on 8 bits" in refusal["detail"]
    assert whole.result()[0] == 200


def test_a_requests_pixels_are_limited(images, monkeypatch):
    client, *_ = images
    monkeypatch.setattr(decoding, "MAX_PIXELS", 2 * 16 * 16)
    image = encoded(png(pixels("top", 0)))
    assert client.post([image] * 2)[0] == 200
    assert client.post([image] * 3) == (422, {"detail": "a request's images may have 512 pixels together"})
