import concurrent.futures
import os
import time

import numpy as np
import pytest

from hypdist.data import corpus, featurizers, formats
from hypdist.data.cache import Cache
from hypdist.data.rows import Reading


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def test_a_file_is_read_again_only_when_it_changes(cache, tmp_path, monkeypatch):
    (path := tmp_path / "rows").write_text("__label__a one\n")
    first = corpus.from_files(cache, path, Reading())
    with monkeypatch.context() as patch:
        patch.setattr(formats, "_read_file", None)
        again = corpus.from_files(cache, path, Reading())
    assert again.texts() == ["one"] and isinstance(again.content.values.base, np.memmap)

    before = path.stat()
    time.sleep(0.02)  # The file system's clock is coarse.
    path.write_text("__label__a two\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert corpus.from_files(cache, path, Reading()).texts() == ["two"]
    assert first.texts() == ["one"]  # A run that is using the old rows keeps them.

    (content,) = cache.folder.glob("*/content")
    content.write_bytes(b"t")
    assert corpus.from_files(cache, path, Reading()).texts() == ["two"]


def test_chunks_change_nothing(tmp_path, monkeypatch):
    (path := tmp_path / "rows").write_text("".join(f"{i % 3},{i % 7} {i % 11}:{i} 20:1\n" for i in range(50)))

    def prepared(cache):
        rows = corpus.from_files(cache, path, Reading())
        bags = featurizers.features_of(cache, rows, featurizers.fit(cache, rows, 1, 0, 9), packed=True)
        return rows.digest, rows.names, vars(rows.labels), vars(bags.weights), bags.ids

    whole = prepared(Cache(tmp_path / "whole"))
    monkeypatch.setattr(corpus, "CHUNK_ROWS", 7)
    monkeypatch.setattr(corpus, "CHUNK_ENTRIES", 9)
    np.testing.assert_equal(prepared(Cache(tmp_path / "parts")), whole)


def test_one_builds_while_the_others_wait(cache):
    builds = []

    def build(append):
        builds.append(append(numbers=np.arange(2)))
        time.sleep(0.2)
        append(numbers=np.arange(3))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: cache.get("key", 1, build)[0]["numbers"].tolist(), range(3)))
    assert found == [[0, 1, 0, 1, 2]] * 3 and len(builds) == 1


def test_a_cache_that_cannot_be_written_names_the_option(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot write the cache .* --cache"):
        Cache(tmp_path / "file").get("key", 1, print)
