"""A small labelled file, and helpers for runs on it."""

import hashlib
import json

import numpy as np
from tensorboardX.proto.event_pb2 import Event

import hypdist
from hypdist.config.jobs import job_of

LABELS = [f"{i:03}" for i in range(9)] + ["[bold]é"]


def write_rows(path, count=100, seed=0):
    rng = np.random.default_rng(seed)
    lines = [
        f"{LABELS[i % 10]}\tkey{i % 10} noise{rng.integers(9)} noise{rng.integers(9)}\n" for i in range(count)
    ]
    path.write_text("label\ttext\n" + "".join(lines), encoding="utf-8")
    return path


def config(folder, **changes):
    settings = {"dim": 4, "batch_size": 22, "steps": 12, "log_every": 1, "checkpoint_every": 4, "mesh": "1x1"}
    settings |= {
        "ngrams": 1,
        "char_ngrams": 0,
        "feature_dropout": 0.1,
        "logit_scale": 1.0,
        "init_scale": 1.0,
        "learning_rate": 0.02,
    }
    return hypdist.Config(
        **{"train": write_rows(folder / "train.tsv"), "out": folder / "run"} | settings | changes
    )


def pretend_saved(settings, own=None):
    """The record of a run that seems to have saved its first step, and has compiled nothing."""
    job = job_of(settings, own)
    job.folder.write(job.record, job.repeat)
    (job.folder.checkpoints / "1").mkdir(parents=True, exist_ok=True)
    return job.record


def logged(run, name):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]


def snapshot(run):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in run.rglob("*") if path.is_file()}


def tensorboard(run, name):
    """The steps at which the event files have this tag."""
    steps = []
    for path in (run / "tensorboard").glob("events.*"):
        content = path.read_bytes()
        while content:
            size = int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            steps += [event.step for value in event.summary.value if value.tag == name]
    return steps


def weights(classifier):
    return classifier.model.head.get_weights() | classifier.model.encoder.get_weights()
