"""Workers map their parent's arrays, and take no accelerator."""

import json
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hypdist.data import mapped
from hypdist.data.features import Arrays

TABLE = np.arange(200_000, dtype=np.float32).reshape(200, -1)


def sent(value, path):
    """What a worker gets, and how many bytes of it are its own."""
    pickled = pickle.dumps(mapped.share(lambda: value, path))
    return pickle.loads(pickled)(), len(pickled)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"whole": TABLE, "empty": TABLE[:0], "objects": np.array([None, "a"])},
        lambda: [TABLE[:, :-1], TABLE.T, TABLE.astype(jnp.bfloat16)],
        lambda: [(row, index) for index, row in enumerate(TABLE)],
        lambda: jnp.asarray(TABLE),
    ],
)
def test_arrays_in_memory_are_sent_by_a_file(tmp_path, make):
    found, size = sent(value := make(), tmp_path / "arrays")
    assert size < TABLE.nbytes / 20
    for one, expected in zip(jax.tree.leaves(found), jax.tree.leaves(value), strict=True):
        assert type(one) is type(expected)
        np.testing.assert_array_equal(one, expected, strict=True)


def test_views_of_a_mapped_file_are_not_written_again_unless_it_has_lost_its_name(tmp_path):
    np.save(path := tmp_path / "table.npy", TABLE)
    view = np.asarray(np.load(path, mmap_mode="r"))[150:20:-2, 3:]
    np.testing.assert_array_equal(sent(view, tmp_path / "first")[0], TABLE[150:20:-2, 3:])
    assert (tmp_path / "first").stat().st_size == 0
    path.unlink()
    np.testing.assert_array_equal(sent(view, tmp_path / "second")[0], TABLE[150:20:-2, 3:])


def test_a_worker_that_changes_an_array_changes_only_its_own(tmp_path):
    sent(TABLE, path := tmp_path / "arrays")[0][:] = 0
    assert path.read_bytes() == TABLE.tobytes()


def test_features_that_jax_made_are_kept_on_the_host():
    assert type(Arrays({"x": jnp.ones(3)}).tree["x"]) is np.ndarray


SCRIPT = """
import json, os, sys
from pathlib import Path
import jax, numpy as np
from hypdist.data.cache import Cache
from hypdist.data.workers import in_workers

AT_IMPORT = jax.config.jax_platforms

if __name__ == "__main__":
    table, cache = np.arange(1000), Path(sys.argv[1])

    def report(step):
        return [int(table[step]), isinstance(table.base, np.memmap), sys.modules["__main__"].AT_IMPORT]

    stream = in_workers(report, range(3, 8), 2, Cache(cache))
    first, left = next(stream), os.listdir(cache)
    print(json.dumps([[first, *stream], left, os.environ["JAX_PLATFORMS"]]))
"""


@pytest.mark.slow
def test_workers_map_the_arrays_see_only_the_cpu_and_leave_no_file(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, tmp_path / "cache"]
    printed = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cuda,cpu"})
    assert json.loads(printed) == [[[step, True, "cpu"] for step in range(3, 8)], [], "cuda,cpu"]
