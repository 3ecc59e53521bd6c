"""Races the trainer's image pipeline against a bare one of Grain's, on folders of two sizes.

    python -m tools.images [--images 2000] [--workers 2]

Both decode JPEGs of 320 × 240, take a random part at 112 × 112 and mirror half. It needs Linux's /proc.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grain
import numpy as np
from PIL import Image

BATCH, SIDE, DISTINCT = 128, 112, 200


def write_images(folder: Path, count: int) -> None:
    """Most are links to the first few, which spares the disk."""
    rng, paths = (
        np.random.default_rng(0),
        [folder / str(index % 100) / f"{index}.jpg" for index in range(count)],
    )
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < DISTINCT:
            Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((320, 240)).save(
                path, quality=90
            )
        else:
            os.link(paths[index % DISTINCT], path)


def bare_example(path: str, rng: np.random.Generator) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    area, ratio = image.width * image.height * rng.uniform(0.35, 1), (4 / 3) ** rng.uniform(-1, 1)
    width, height = min(image.width, (area * ratio) ** 0.5), min(image.height, (area / ratio) ** 0.5)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image)


def bare(folder: Path, workers: int) -> Iterator[Any]:
    paths = grain.MapDataset.source(sorted(map(str, folder.glob("*/*")))).seed(0).shuffle().repeat()
    stream = paths.random_map(bare_example).batch(BATCH).to_iter_dataset(grain.ReadOptions(0, 0))
    return iter(stream.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)))


def ours(folder: Path, workers: int) -> Iterator[Any]:
    import dataclasses

    from hypdist.config.jobs import job_of
    from hypdist.config.settings import Config
    from hypdist.data.batches import batches
    from hypdist.sharding.processes import BatchShare

    data: Any = job_of(
        Config(train=folder, out=folder.parent / "run", cache=folder.parent, image_size=SIDE)
    ).training_data()
    data = dataclasses.replace(data, features=dataclasses.replace(data.features, training=("crop", 0)))
    return batches(data, BATCH, BatchShare(), range(10**6), 0, workers)


def rate(stream: Iterator[Any], count: int, workers: int) -> float:
    """After what the workers had ready is taken."""
    for _ in itertools.islice(stream, 6 * workers):
        pass
    started = time.perf_counter()
    return BATCH * sum(1 for _ in itertools.islice(stream, count)) / (time.perf_counter() - started)


def heap() -> float:
    """MiB of this process and its workers, without mapped files."""
    processes = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    return (
        sum(int(Path(f"/proc/{one}/status").read_text().split("RssAnon:")[1].split()[0]) for one in processes)
        / 1024
    )


def measure(folder: Path, workers: int, count: int) -> list[str]:
    timed = functools.partial(rate, count=count, workers=workers)
    with contextlib.closing(ours(folder, workers)) as mine:  # type: ignore[type-var]
        timed(mine)
        memory = heap()
        with contextlib.closing(bare(folder, workers)) as theirs:  # type: ignore[type-var]
            pairs = [(timed(theirs), timed(mine)) for _ in range(3)]
    rates = (f"{statistics.median(column):,.0f}" for column in zip(*pairs, strict=True))
    return [*rates, f"{statistics.median(b / a for a, b in pairs):.2f}", f"{memory:,.0f}"]


def main(argv: Sequence[str] | None = None) -> None:
    from tools.timing import print_table

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller folder")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=40, help="in each of three turns")
    args, table = parser.parse_args(argv), []
    for count in (args.images, 10 * args.images):
        fresh = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, fresh:
            write_images(folder := Path(scratch) / "images", count)
            table.append([f"{count:,}", *fresh.submit(measure, folder, args.workers, args.batches).result()])
    print_table(
        f"Images a second, with {args.workers} workers",
        ["images", "Grain alone", "hypdist", "ratio", "heap, MiB"],
        table,
    )


if __name__ == "__main__":
    main()
