"""Loads `hypdist serve` with one client and with many, and checks every answer. It prints Markdown.

    python -m tools.server_load RUN TEXTS [--exact] [--clients 32] [--requests 100000]

RUN is a run or an export of a model of texts, and TEXTS a file with one text a line. It starts the server
itself, on loopback. Each client sends one text a request, as soon as it has its last answer.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import hypdist
from hypdist.choices import Json
from hypdist.inference.answers import Prediction
from hypdist.serving.options import ServingOptions
from tools.timing import print_table

HOST = "127.0.0.1"
PATIENCE = 30
"""Seconds after which an answer counts as lost."""
TOLERANCE = 1e-4
"""Relative. Batches of different sizes round differently."""
TURNS, PARTS = 5, 10


class Case(NamedTuple):
    request: bytes
    top_k: int
    expected: Prediction
    """From `predict` in this process, with as many labels as the server ranks."""


class Load(NamedTuple):
    seconds: float
    latencies: list[float]
    """Of the requests that got an answer."""
    wrong: int
    lost: int

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


def is_right(answers: Json, case: Case) -> bool:
    """Whether the scores and the decision are as expected, and the labels too but for swaps among ties."""
    (labels, scores), answer = case.expected, answers[0]
    if len(answers) != 1 or answer.get("decision") != case.expected.decision:
        return False
    if not len(set(answer["labels"])) == len(answer["scores"]) == min(case.top_k, len(labels)):
        return False
    score_of = dict(zip(labels, scores, strict=True))
    # A label that is not among those expected is right only if it ties with the last of them.
    of_labels = [score_of.get(label, scores[-1]) for label in answer["labels"]]
    return all(
        abs(found - expected) <= TOLERANCE * expected
        for some in (scores, of_labels)
        for found, expected in zip(answer["scores"], some, strict=False)
    )


def cases_of(run: Path, texts: list[str], exact: bool) -> list[Case]:
    """Each text with a random `top_k`."""
    rng, most, cases = random.Random(0), ServingOptions.max_top_k, []
    for text, expected in zip(texts, hypdist.load(run, exact=exact).predict(texts, most), strict=True):
        body = json.dumps({"texts": [text], "top_k": (top_k := rng.randint(1, most))})
        head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
        cases.append(Case((head + body).encode(), top_k, expected))
    return cases


@contextlib.contextmanager
def served(run: Path, *options: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """A server's process and its port, once it is ready."""
    command = [sys.executable, "-m", "hypdist", "serve", str(run), "--host", HOST, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            log = ""
            for line in process.stderr or ():
                log += line
                if line.startswith("ready"):
                    break
            else:
                raise SystemExit(f"the server did not start:\n{log}")
            yield process, int(re.findall(rf"{HOST}:(\d+)", log)[0])
        finally:
            process.terminate()


async def load(port: int, cases: Sequence[Case], clients: int) -> Load:
    """Sends each case once. The client is bare, as an HTTP library would cost as much as the server."""
    unsent = iter(cases)
    answered: list[tuple[Case, bytes, float]] = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):  # Its request is then lost.
            for case in unsent:
                sent = time.perf_counter()
                writer.write(case.request)
                async with asyncio.timeout(PATIENCE):
                    head = await reader.readuntil(b"\r\n\r\n")
                    body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
                if head.startswith(b"HTTP/1.1 200"):
                    answered.append((case, body, time.perf_counter() - sent))

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - started
    wrong = sum(not is_right(json.loads(body), case) for case, body, _ in answered)
    return Load(seconds, [latency for *_, latency in answered], wrong, len(cases) - len(answered))


def race(port: int, server: psutil.Process, cases: list[Case], clients: int, per_turn: int) -> None:
    """One client and many take turns, so that both meet the same noise.

    Other programs delay a lone client most, and so raise the ratio. Run this on idle cores.
    """
    rng = random.Random(1)
    loads: dict[int, list[Load]] = {1: [], clients: []}
    cpu_seconds = dict.fromkeys(loads, 0.0)
    for _ in range(TURNS):
        for count, found in loads.items():
            some = rng.choices(cases, k=per_turn if count == 1 else 4 * per_turn)
            before = _cpu_seconds(server)
            found.append(asyncio.run(load(port, some, count)))
            cpu_seconds[count] += (_cpu_seconds(server) - before) / (TURNS * len(some))
    rows = []
    for count, found in loads.items():
        ratios = [one.rate / alone.rate for one, alone in zip(found, loads[1], strict=True)]
        latencies = np.percentile([seconds for one in found for seconds in one.latencies], [50, 99])
        rows.append(
            [
                str(count),
                f"{statistics.median(one.rate for one in found):,.0f}",
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                *(f"{seconds * 1e3:,.1f}" for seconds in latencies),
                f"{cpu_seconds[count] * 1e3:.2f}",
                str(sum(one.wrong + one.lost for one in found)),
            ]
        )
    header = ["clients", "requests a second", "÷ one client", "median ms", "99th percentile"]
    header += ["the server's CPU ms a request", "wrong or lost"]
    print_table(f"Throughput: medians of {TURNS} turns", header, rows)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def soak(port: int, server: psutil.Process, cases: list[Case], clients: int, requests: int) -> None:
    rng, rows, size = random.Random(2), [], requests // PARTS
    for part in range(1, PARTS + 1):
        found = asyncio.run(load(port, rng.choices(cases, k=size), clients))
        memory = server.memory_info().rss / 2**20
        rows.append([f"{part * size:,}", str(found.wrong), str(found.lost), f"{memory:,.1f}"])
    print_table(f"{clients} clients", ["requests so far", "wrong", "lost", "the server's memory, MiB"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--exact", action="store_true", help="do without the export's index")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--per-turn", type=int, default=400, help="one client's requests; 0 skips the race")
    parser.add_argument("--requests", type=int, default=100_000, help="in the long run; 0 skips it")
    args = parser.parse_args(argv)
    texts = [text for text in args.texts.read_text(encoding="utf-8").splitlines() if text.strip()]
    cases = cases_of(args.run, texts, args.exact)
    with served(args.run, *["--exact"] * args.exact) as (process, port):
        server = psutil.Process(process.pid)
        if args.per_turn:
            race(port, server, cases, args.clients, args.per_turn)
        if args.requests:
            soak(port, server, cases, args.clients, args.requests)


if __name__ == "__main__":
    main()
