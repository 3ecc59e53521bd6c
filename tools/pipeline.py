"""Times preparing a text file of two sizes, and reading batches from it. It prints Markdown.

    python -m tools.pipeline [--rows 100000]

The memory is read from /proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hypdist.config.jobs import job_of
from hypdist.config.settings import Config
from hypdist.data.batches import batches
from hypdist.sharding.processes import BatchShare
from tools.timing import print_table

WORDS, BATCH, STEPS = 12, 1024, 1000


def write_rows(path: Path, count: int) -> None:
    """Zipf's law, with no largest word, so that new terms never stop coming."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count // 100):
            for label, *words in rng.zipf(1.3, (100, 1 + WORDS)).tolist():
                print(f"__label__{label % 10_000}", *(f"w{word}" for word in words), file=file)


def measure(path: Path) -> list[str]:
    heap, done = [0], threading.Event()

    def watch() -> None:  # Mapped files are left out: the system takes their pages back as it needs them.
        while not done.wait(0.1):
            heap[0] = max(heap[0], int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]))

    threading.Thread(target=watch, daemon=True).start()
    config = Config(train=path, out=path.parent / "run", cache=path.parent, max_features=200_000)
    started = time.perf_counter()
    data = job_of(config).training_data()
    seconds = time.perf_counter() - started
    stream = batches(data, BATCH, BatchShare(), range(STEPS), seed=0)
    started = time.perf_counter()
    examples = sum(int(np.sum(batch.labels[:, 0] >= 0)) for batch in stream)
    done.set()
    return [f"{seconds:.1f}", f"{heap[0] / 1024:,.0f}", f"{examples / (time.perf_counter() - started):,.0f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000, help="in the smaller file")
    rows, table = parser.parse_args(argv).rows, []
    for count in (rows, 10 * rows):
        fresh = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, fresh:
            write_rows(path := Path(scratch) / "rows.txt", count)
            table.append([f"{count:,}", *fresh.submit(measure, path).result()])
    print_table(
        f"Texts of {WORDS} words, with the default features, in batches of {BATCH:,}",
        ["rows", "preparing, s", "peak heap, MiB", "examples/s"],
        table,
    )


if __name__ == "__main__":
    main()
