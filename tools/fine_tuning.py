"""Training examples a second of a pretrained encoder, beside PyTorch's with a dense head.

    pip install ".[pretrained,recipes]" torch transformers
    python -m tools.fine_tuning [--data FILE] [--encoder NAME]

Both take the same batches of the same tokens, with Adam and without dropout, and they take turns. PyTorch
pads each batch to its longest text, as its usual collator does; and once more with the rows sorted by
length, which leaves it almost no padding but changes the batches.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import hypdist
from hypdist.cli.recipe import configure
from hypdist.config.jobs import job_of
from hypdist.data.batches import Dataset
from hypdist.encoders.pretrained.models import load_weights
from hypdist.encoders.pretrained.tokens import Tokenizer, TokenRows
from hypdist.errors import UsageError
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.training.job import Job
from hypdist.training.state import training_blueprint
from hypdist.training.step import compiled_step
from recipes import icd10

Step = Callable[[np.ndarray], object]


def ours(job: Job, data: Dataset, source: str) -> Step:
    assert isinstance(job.record.featurizer, Tokenizer)
    with jax.set_mesh(mesh := with_auto_axes(hypdist.make_mesh())):
        blueprint = training_blueprint(job.record, mesh)
        both = nnx.merge(blueprint.graph, blueprint.initial())
        load_weights(both["model"].body, source, job.record.featurizer)
    state, advance, share = nnx.state(both), compiled_step(blueprint, job.record.spec), BatchShare.on(mesh)

    def step(rows: np.ndarray) -> None:
        nonlocal state
        inputs = data.batch(rows, len(rows), share), np.zeros(mesh.size, np.int32)
        with jax.set_mesh(mesh):
            state, _ = jax.block_until_ready(advance(state, *to_devices(mesh, inputs)))

    return step


def pytorch(job: Job, data: Dataset, source: str) -> Step:
    import torch
    import transformers

    assert isinstance(data.features, TokenRows)
    device, texts = "cuda" if torch.cuda.is_available() else "cpu", data.features.texts
    body = transformers.AutoModel.from_pretrained(source).to(device).eval()  # Which turns dropout off.
    head = torch.nn.Linear(body.config.hidden_size, len(job.record.classes), device=device)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 1e-4, fused=True)

    def step(rows: np.ndarray) -> float:
        rows = data.rows(rows)
        ids = torch.tensor(texts.padded(rows, int(texts.lengths(rows).max()), -1), device=device).long()
        labels = torch.tensor(data.class_ids[data.labels.values[data.labels.starts[rows]]], device=device)
        mask = ids >= 0
        states = body(input_ids=ids.clamp(min=0), attention_mask=mask).last_hidden_state
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        loss = torch.nn.functional.cross_entropy(head(pooled), labels.long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="a labelled file of texts. Default: ICD-10-CM")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args(argv)
    with contextlib.suppress(UsageError):  # JAX has started.
        hypdist.use_cpu_cores()
    with tempfile.TemporaryDirectory() as name:
        out = Path(name) / "run"
        rows = args.data or configure(icd10.Recipe(out=out), "icd10", icd10.task(), 1).train
        job = job_of(
            hypdist.Config(train=rows, out=out, cache=Path(name), encoder=args.encoder, batch_size=args.batch)
        )
        data = job.training_data()
    assert isinstance(data, Dataset) and isinstance(data.features, TokenRows)
    drawn = np.random.default_rng(0).choice(len(data), args.rounds * args.batch)
    by_length = drawn[np.argsort(data.features.texts.lengths(data.rows(drawn)))]
    theirs = pytorch(job, data, args.encoder)
    contenders = {
        "hypdist": (ours(job, data, args.encoder), drawn),
        "PyTorch": (theirs, drawn),
        "PyTorch, with the rows sorted by length": (theirs, by_length),
    }
    seconds = dict.fromkeys(contenders, 0.0)
    for turn in range(-2, args.rounds):  # The first two compile and warm up.
        for name, (step, order) in contenders.items():
            started = time.perf_counter()
            step(order.reshape(args.rounds, -1)[turn])
            seconds[name] += (time.perf_counter() - started) * (turn >= 0)
    print(f"{args.encoder}, {len(job.record.classes):,} classes, batch {args.batch}, jax {jax.__version__}\n")
    print("| | Examples/s | ÷ PyTorch |\n| --- | ---: | ---: |")
    for name, taken in seconds.items():
        print(f"| {name} | {len(drawn) / taken:.1f} | {seconds['PyTorch'] / taken:.2f} |")


if __name__ == "__main__":
    main()
