"""Measures `export --index`. It prints Markdown.

    python -m tools.index geonames RUN FOLDER
    python -m tools.index growth FOLDER [--classes 100000 10000000]

`geonames` compares the index of RUN, a run of `recipes/geonames.py --cities 500`, with the exact ranking, and
times both beside omikuji and napkinXC. `growth` indexes made-up tables of each size. FOLDER keeps the exports
and the peers' models, which later calls use again; delete an export to build it anew.
"""

from __future__ import annotations

import argparse
import csv
import dataclasses
import functools
import gc
import json
import random
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data.cache import Cache
from hypdist.data.classes import Classes
from hypdist.inference.classifier import Classifier
from hypdist.inference.ranker import Ranker
from hypdist.model.placing import grown
from hypdist.sharding.mesh import with_auto_axes
from tools import peers
from tools.timing import print_table

DIM = 32
SPREADS = (1.0, 0.7, 0.5)
"""Of the made-up table's groups, the clusters of a group, and the classes of a cluster."""
QUERY_NOISE = 0.5
"""As large as the classes' own spread, so a query is as far from its class as that is from its cluster."""
SCALAR_SPREAD = 0.05
"""Of the classes' biases and the logarithms of their scales."""
LOGIT_SCALE = 12.0

AGREEMENT = ["same best class", "recall@5", "difference of the best score"]

Query = Callable[[int], object]
Clock = Callable[[], float]


def seconds_a_query(calls: Mapping[str, Query], count: int, clock: Clock, turn: int = 25) -> dict[str, float]:
    """The median times of queries 0 to `count`. They take turns, so that all meet the same noise.

    A turn has several queries, or each would find the processor's caches full of another contender's data.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for start in range(0, count, turn):
        for name, call in calls.items():
            for query in range(start, min(start + turn, count)):
                started = clock()
                call(query)
                times[name].append(clock() - started)
    return {name: statistics.median(found) for name, found in times.items()}


def agreement(indexed: Classifier, exact: Classifier, examples: object) -> tuple[float, float, float]:
    """The share of rows with the same best class, recall@5, and the mean difference of the best score."""
    pairs = list(zip(indexed.predict(examples), exact.predict(examples), strict=True))
    return (
        statistics.mean(ours.labels[0] == right.labels[0] for ours, right in pairs),
        statistics.mean(len({*ours.labels} & {*right.labels}) / 5 for ours, right in pairs),
        statistics.mean(abs(ours.scores[0] - right.scores[0]) for ours, right in pairs),
    )


def formatted(figures: Sequence[float]) -> list[str]:
    return [f"{figure:.4f}" for figure in figures]


def card_of(export: Path) -> dict[str, object]:
    """What the export's model card says of its index."""
    found = re.search(r"(?s)## Index.*?(\{.*?\})", (export / "README.md").read_text("utf-8"))
    if found is None:
        raise SystemExit(f"{export} has no index")
    return json.loads(found[1])


def labelled_texts(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["label"], row["text"]) for row in csv.DictReader(file, dialect="excel-tab")]


def peer_queries(train: Path, folder: Path, texts: Sequence[str]) -> dict[str, Query]:
    """Trains the peers with their defaults on one row of each class, which keeps their trees' size."""
    import omikuji
    from napkinxc.models import PLT

    rows = list(dict(reversed(labelled_texts(train))).values())
    vectorizer = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(2, 4), max_features=100_000, dtype=np.float32
    )
    features = vectorizer.fit_transform(rows)
    for peer in ("napkinxc", "omikuji"):
        if not (folder / peer).exists():
            shutil.rmtree(scratch := folder / "training", ignore_errors=True)
            scratch.mkdir()
            peers.train(peer, features, [[label] for label in range(len(rows))], len(rows), scratch)
            scratch.rename(folder / peer)
    forest, tree = (
        omikuji.Model.load(str(folder / "omikuji/model")),
        PLT(str(folder / "napkinxc/model"), threads=1),
    )
    tree.load()
    return {
        "omikuji": lambda i: forest.predict(peers.pairs(vectorizer.transform([texts[i]]))[0], top_k=5),
        "napkinXC": lambda i: tree.predict_proba(vectorizer.transform([texts[i]]), top_k=5),
        "the peers' featurising alone": lambda i: vectorizer.transform([texts[i]]),
    }


def geonames(run: Path, folder: Path, rows: int, timed: int, clock: Clock) -> None:
    data, export = run.parent / "cities500-data", folder / "geonames"
    # Every other held-out row. The rest are for choosing the index's rules.
    held_out = [text for _, text in labelled_texts(data / "valid.tsv")]
    texts = random.Random(0).sample(held_out[1::2], max(rows, timed))
    if not export.exists():
        hypdist.load(run).export(export, index=True)
    indexed, exact = hypdist.load(export), hypdist.load(export, exact=True)
    print(f"{len(exact.labels):,} classes: {card_of(export)}")
    print_table(
        "Against the exact ranking",
        ["rows", *AGREEMENT],
        [[f"{rows:,}", *formatted(agreement(indexed, exact, texts[:rows]))]],
    )

    calls: dict[str, Query] = {
        "index": lambda i: indexed.predict([texts[i]]),
        "exact": lambda i: exact.predict([texts[i]]),
    }
    times = seconds_a_query(calls | peer_queries(data / "train.tsv", folder, texts), timed, clock)
    table = ([name, f"{1e3 * one:.3f}", f"{times['index'] / one:.3f}"] for name, one in times.items())
    print_table("One warm query, with featurising", ["", "ms", "the index's time ÷ it"], table)


def clustered(classes: int, rng: np.random.Generator) -> np.ndarray:
    """Directions (classes, `DIM`) in no order: about 100 classes make a cluster, and 100 clusters a group."""
    points = np.zeros((1, DIM), np.float32)
    for count, spread in zip(
        (max(1, classes // 10_000), max(1, classes // 100), classes), SPREADS, strict=True
    ):
        points = points[rng.integers(len(points), size=count)]
        for block in np.array_split(points, 1 + count // 2**16):
            block += spread * rng.standard_normal(block.shape, np.float32)
    return points


def made_up_model(kernel: np.ndarray, folder: Path) -> Classifier:
    """A model with this table in the default head, whose encoder passes a vector's direction on."""
    # A few rows give the settings. Their features are ±1, so standardising leaves a vector as it is.
    rng, classes = np.random.default_rng(0), len(kernel)
    signs = rng.choice(np.array([-1, 1], np.float32), (64, DIM))
    np.savez(folder / "rows.npz", x=np.vstack([signs, -signs]), y=np.arange(128) % 2)
    config = hypdist.Config(train=folder / "rows.npz", out=folder / "run", dim=DIM, cache=folder)
    record = job_of(config).record
    loss = dataclasses.replace(record.spec.model.loss, logit_scale=LOGIT_SCALE)
    spec = dataclasses.replace(record.spec, model=dataclasses.replace(record.spec.model, loss=loss))
    record = dataclasses.replace(record, spec=spec)
    with jax.set_mesh(mesh := with_auto_axes(hypdist.make_mesh(1, 1))):
        model = grown(record.new_model(None), classes)  # Drawing so many rows would take far more memory.
    record = dataclasses.replace(record, classes=Classes(range(classes)))
    scalars = {
        name: SCALAR_SPREAD * rng.standard_normal(classes, np.float32) for name in ("bias", "log_scale")
    }
    model.head.set_weights({"kernel": kernel} | scalars)
    encoder: Any = model.encoder
    encoder.set_weights({"embedding": np.eye(DIM)})
    encoder.offset[...] *= 0
    return Classifier(Ranker(model, record, record.inputs(None, Cache()), mesh))


def resident_bytes(field: str) -> int:
    """VmRSS is this process's memory now, and VmHWM its peak. It needs Linux."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def export_made_up(classes: int, export: Path, rows: int) -> dict[str, Any]:
    """Exports a made-up model with an index. Returns what that cost, and queries near the classes."""
    rng = np.random.default_rng(classes)
    kernel = clustered(classes, rng)
    queries = kernel[rng.integers(classes, size=rows)] + QUERY_NOISE * rng.normal(size=(rows, DIM))
    with tempfile.TemporaryDirectory() as scratch:
        classifier = made_up_model(kernel, Path(scratch))
    del kernel
    table_bytes = sum(one.nbytes for one in jax.block_until_ready(classifier.model.head.table()).values())
    gc.collect()  # Or copies from making the table would count as the model's, and hide the export's peak.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = resident_bytes("VmRSS"), time.process_time()
    classifier.export(export, index=True)
    seconds, memory = time.process_time() - started, resident_bytes("VmHWM") - before
    return {"queries": queries, "seconds": seconds, "before": before, "memory": memory, "table": table_bytes}


def predict_one(classifier: Classifier, vectors: np.ndarray, row: int) -> object:
    return classifier.predict(vectors[row : row + 1])


def growth(folder: Path, sizes: Sequence[int], rows: int, timed: int, clock: Clock) -> None:
    calls: dict[str, Query] = {}
    figures = {}
    for classes in sizes:
        export, facts, name = folder / f"made-up-{classes}", folder / f"made-up-{classes}.npz", f"{classes:,}"
        if not export.exists():
            np.savez(facts, **export_made_up(classes, export, max(rows, timed)))
        print(f"{name} classes: {card_of(export)}")
        built, indexed = np.load(facts), hypdist.load(export)
        exact = Classifier(dataclasses.replace(indexed._ranker, index=None))  # It shares the table.
        calls[name] = functools.partial(predict_one, indexed, built["queries"])
        figures[name] = [
            *formatted(agreement(indexed, exact, built["queries"][:rows])),
            f"{built['seconds']:,.0f}",
            *(f"{built[field] / 2**20:,.0f}" for field in ("before", "memory")),
            f"{built['memory'] / built['table']:.2f}",
        ]
    times = seconds_a_query(calls, timed, clock)
    first = next(iter(times.values()))
    costs = ["export, CPU s", "MiB before it", "its peak above that", "÷ the table"]
    print_table(
        f"Made-up tables at dim {DIM}, on {rows:,} queries",
        ["classes", "a query, ms", "÷ the first", *AGREEMENT, *costs],
        ([name, f"{1e3 * one:.3f}", f"{one / first:.2f}", *figures[name]] for name, one in times.items()),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    cities, tables = verbs.add_parser("geonames"), verbs.add_parser("growth")
    cities.add_argument("run", type=Path)
    tables.add_argument("--classes", type=int, nargs="+", default=[10**5, 10**7])
    for verb, rows in (cities, 10_000), (tables, 1000):
        verb.add_argument("folder", type=Path)
        verb.add_argument("--rows", type=int, default=rows, help="how many queries are compared")
        verb.add_argument("--timed", type=int, default=1000, help="how many are timed")
        verb.add_argument("--cpu-time", action="store_true", help="for a busy machine; run it on one core")
    args = parser.parse_args(argv)
    clock = time.process_time if args.cpu_time else time.perf_counter
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.verb == "geonames":
        geonames(args.run, args.folder, args.rows, args.timed, clock)
    else:
        growth(args.folder, args.classes, args.rows, args.timed, clock)


if __name__ == "__main__":
    main()
