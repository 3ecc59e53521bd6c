import concurrent.futures
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from hypdist.data import corpus, formats
from hypdist.data.cache import Cache, Piece
from hypdist.data.rows import Reading
from hypdist.encoders.bag import featurizers
from hypdist.encoders.inputs import shared_cache
from hypdist.sharding import peers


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


def test_hosts_that_build_one_entry_at_once_each_get_a_whole_one(cache):
    barrier = threading.Barrier(3, timeout=30)

    def prepare(host):
        def build(append, _):
            for _ in range(2):
                append(numbers=np.full(2, host))
                barrier.wait()
            return host

        return cache.get("key", 1, build)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = [*pool.map(prepare, range(3)), cache.get("key", 1, None)]
    assert all(arrays["numbers"].tolist() == [host] * 4 for arrays, host in found)


def test_an_entry_outdates_only_those_of_its_own_host(cache, monkeypatch):
    for host, stamp in ("a", 1), ("b", 2), ("b", 3):
        monkeypatch.setattr("hypdist.data.cache.this_machine", lambda host=host: host)
        cache.get("key", stamp, lambda *_, stamp=stamp: stamp)
    assert [cache.get("key", stamp, lambda *_: "anew")[1] for stamp in (1, 3, 2)] == [1, 3, "anew"]


def test_a_build_that_fails_or_has_no_stamp_leaves_nothing(cache):
    with pytest.raises(
        ValueError, match=r"one shape and type: after 1 of int8 \(2,\) comes one of int8 \(3,\)"
    ):
        cache.get("key", 1, lambda append, _: [append(x=np.ones((1, n), np.int8)) for n in (2, 3)])
    arrays, _ = cache.get("key", None, lambda append, _: append(x=np.arange(3)))
    assert arrays["x"].tolist() == [0, 1, 2] and not any(cache.folder.iterdir())


def test_a_cache_that_cannot_be_written_names_the_option(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot write the cache .* --cache"):
        Cache(tmp_path / "file").get("key", 1, print)


def test_a_teams_pieces_come_back_as_they_were(tmp_path):
    def build(append, pieces):
        for piece in pieces:
            append(**piece.arrays)

    pieces = [Piece(turn, {"values": np.array([turn])}) for turn in range(2)]
    arrays, _ = Cache(tmp_path, team=(0,)).get("key", "stamp", build, pieces)
    assert {name: array.tolist() for name, array in arrays.items()} == {"values": [0, 1]}


def test_several_processes_cannot_train_on_standard_input(monkeypatch):
    monkeypatch.setattr(peers, "count", lambda: 2)
    with pytest.raises(ValueError, match="cannot share standard input"):
        shared_cache(None, [Path("-")])
