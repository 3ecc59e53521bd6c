"""Processes agree before they start, share the preparation, and fail together."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import hypdist
from tests.processes import HYPDIST, PIPES, ended, succeed
from tests.small_run import write_rows
from tools import launch

pytestmark = pytest.mark.slow

PRELUDE = """
import dataclasses, json, os, sys, jax, numpy as np, hypdist
from pathlib import Path
from hypdist.sharding import peers, processes
index, folder = int(sys.argv[-1]), Path(sys.argv[1])
jax.config.update("jax_num_cpu_devices", 2)
processes.start(sys.argv[-5], int(sys.argv[-3]), index, None, 60)
def settings(**changes):
    files = {"train": folder / "train.tsv", "out": folder / "run"}
    return hypdist.Config(**files | {"dim": 4, "steps": 2} | changes)
"""


def results(count, code, folder):
    """What each process prints last, as JSON."""
    started = launch.start(count, [sys.executable, "-c", PRELUDE + code, folder], **PIPES)
    return [json.loads(output.splitlines()[-1]) for _, output, _ in succeed(started)]


DIFFERING = """
from flax import nnx
own = {"encoder": nnx.Linear(1, 4, rngs=nnx.Rngs(0))}
own["featurize"] = lambda texts: np.full((len(texts), 1), index)
said = []
for ours, theirs, *code in [
    ({}, {"mesh": "2x2"}),
    ({}, {"checkpoint_every": 7}),
    ({}, {"out": folder / "other"}),
    ({}, {"dim": -1}),
    ({"valid": folder / "train.tsv"}, {"valid": folder / "reversed.tsv"}),
    ({}, {"train": folder / "reversed.tsv"}),
    ({}, {"train": folder / "absent.tsv"}),
    ({}, {}, own),
]:
    try:
        hypdist.train(settings(**[ours, theirs][index]), **(code[0] if code else {}))
    except ValueError as error:
        said.append(str(error))
print(json.dumps(said))
"""


def test_a_difference_stops_all_and_is_named(tmp_path):
    header, *rows = write_rows(tmp_path / "train.tsv").read_text().splitlines(keepends=True)
    (tmp_path / "reversed.tsv").write_text("".join([header, *reversed(rows)]))
    expected = [
        "mesh: process 0 has None, and process 1 has 2x2",
        "checkpoint_every: process 0 has 500, and process 1 has 7",
        f"out: process 0 has {tmp_path}/run, and process 1 has {tmp_path}/other",
        "dim must be a positive number",
        "the validation rows or their order",
        "the training rows or their order",
        "absent.tsv: No such file",
        "the checksum of the features that they make",
    ]
    for said in results(2, DIFFERING, tmp_path):
        assert [part for part, message in zip(expected, said, strict=True) if part not in message] == []
    assert not (tmp_path / "run").exists()


def test_a_failure_ends_a_process_that_is_busy(tmp_path):
    os.mkfifo(endless := tmp_path / "endless")
    joining = ["--coordinator", f"127.0.0.1:{launch.free_port()}", "--num-processes", "2", "--process-id"]
    commands = (
        [*HYPDIST, "train", path, "--out", tmp_path / "run", "--format", "tsv", *joining, index]
        for path, index in ((endless, "0"), (tmp_path / "absent.tsv", "1"))
    )
    (busy, _, heard), (failed, _, said) = ended(
        [subprocess.Popen(command, **PIPES) for command in commands], 50
    )
    assert (busy, failed) == (2, 2) and said.endswith("absent.tsv: No such file or directory\n")
    assert "error: process 1, on " in heard and heard.endswith(said.rpartition("error: ")[2])


SHARING = """
from hypdist.config.jobs import job_of
from hypdist.data import corpus
from hypdist.encoders.bag import terms
from hypdist.data.cache import digest
from hypdist.data.formats import sparse
corpus.CHUNK_ROWS, done = 7, []
for owner, name in (terms.Analyzer, "__call__"), (sparse, "_parse"):
    setattr(owner, name, lambda *args, work=getattr(owner, name): done.append(1) or work(*args))
found = []
for name in "train.tsv", "train.svm", "train.tsv":
    done.clear()
    with peers.fail_together():
        job = job_of(settings(train=folder / name, cache=folder / ["shared", "shared", "own"][index]))
        data = job.training_data()
    arrays = data.labels.values, data.labels.starts, data.features.ids, *vars(data.features.weights).values()
    found.append([len(done), digest([job.rows.digest, data.names, [array.tolist() for array in arrays]])])
print(json.dumps(found))
"""


def test_those_with_one_cache_share_the_work_and_get_what_one_alone_gets(tmp_path):
    write_rows(tmp_path / "train.tsv", 140)
    (tmp_path / "train.svm").write_text(
        "".join(f"{i // 9},{i % 4}.0 {i % 11}:{i} 20:1\n" for i in range(140))
    )
    first, second, apart = results(3, SHARING, tmp_path)
    assert [[work for work, _ in one] for one in (first, second, apart)] == [
        [10, 70, 0],
        [10, 71, 0],
        [20, 140, 0],
    ]
    assert [one[1] for one in first] == [one[1] for one in second] == [one[1] for one in apart]


PERMUTED = """
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
jax.devices()
global_state.process_id = 1 - index  # As on a TPU pod, where the two numberings are unrelated.
hypdist.train(settings(mesh="2x2"))
classifier, sizes = hypdist.load(folder / "run"), []
head, send = classifier.model.head, multihost_utils.broadcast_one_to_all
multihost_utils.broadcast_one_to_all = lambda piece, *rest: sizes.append(piece.nbytes) or send(piece, *rest)
multihost_utils.process_allgather = None
weights = head.get_weights()
share = max(array.addressable_shards[0].data.nbytes for array in head.table().values())
head.set_weights({name: -0.0 * np.ones_like(array) for name, array in weights.items()})
assert max(sizes) < share and all(np.signbit(array).all() for array in head.get_weights().values())
head.set_weights(weights)
classifier.export(folder / "export")
print(json.dumps({name: array.tolist() for name, array in weights.items()}))
"""


def test_permuted_processes_read_their_checkpoint_and_export_it_shard_by_shard(tmp_path):
    write_rows(tmp_path / "train.tsv")
    for found in results(2, PERMUTED, tmp_path):
        for name in ("run", "export"):
            np.testing.assert_equal(hypdist.load(tmp_path / name).model.head.get_weights(), found)
