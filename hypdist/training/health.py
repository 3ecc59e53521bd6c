"""Saying so when a run learns nothing."""

from __future__ import annotations

import numpy as np

from hypdist.data.batches import Dataset
from hypdist.runs.record import Record

COLLAPSED = 1e-4
"""Below this `Report.spread`, the encoder is taken to give every row the same output."""


def collapse(record: Record, step: int) -> str:
    schedule = record.spec.schedule
    rate = schedule.encoder_rate or schedule.learning_rate
    return (
        f"by step {step} the encoder gives every row nearly the same output; unless the rows are all alike, "
        f"its learning rate of {rate:g} is too high. "
        "Start a new run with a lower --encoder-rate, or a longer --warmup"
    )


def finding(record: Record, lines: list[dict[str, float]], valid: Dataset | None) -> str | None:
    """A warning if a finished run's log `lines` show a loss that rose, or no gain over guessing. Else None.

    The guess ignores the input, and knows only how common each class is.
    """
    counts, losses = record.classes.counts, [line["loss"] for line in lines if "loss" in line]
    scores = [line["valid/p@1"] for line in lines if "valid/p@1" in line]
    if counts is None or np.count_nonzero(counts) < 2 or not losses or record.spec.data.is_update:
        return None
    if losses[-1] > 1.5 * losses[0] + 0.5:
        return (
            f"the loss began at {losses[0]:.3g} and ended at {losses[-1]:.3g}, so training undid what the "
            "model knew. Start a new run with a lower --encoder-rate or --learning-rate"
        )
    shares = counts[counts > 0] / counts.sum()
    entropy = -np.sum(shares * np.log(shares))  # The softmax loss of the guess.
    softmax = record.spec.model.names["loss"] == "softmax"
    fitted = losses[-1] < (entropy if softmax else losses[0]) * 0.7
    if valid is not None and scores:
        guess = np.sum(valid.class_ids[valid.labels.values] == counts.argmax()) / len(valid.labelled())
        if scores[-1] > guess or guess == 1:
            return None
        found = f"its P@1 is {scores[-1]:.1%}, and always naming that class gets {guess:.1%}"
    elif softmax and losses[-1] >= 0.99 * entropy:
        found = f"its loss is {losses[-1]:.3g}, and the classes' frequencies alone give {entropy:.3g}"
    else:
        return None
    if fitted:
        cause = "It fits its training rows, so check that the validation rows are of the same kind"
    elif losses[-1] > 1.1 * min(losses):
        cause = "The loss has risen, so try a lower --learning-rate or --encoder-rate"
    else:
        cause = "The loss has hardly fallen, so check the columns, and try more --epochs or another rate"
    return f"the run is no better than guessing the commonest class: {found}. {cause}"
