"""Answering a batch of queries, with only the programs that warming up has compiled."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from hypdist.data import values
from hypdist.data.batches import Dataset
from hypdist.data.corpus import Corpus
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Row, Sparse
from hypdist.inference.answers import Prediction
from hypdist.inference.output import Layout, json_line
from hypdist.inference.ranker import Ranker
from hypdist.serving.examples import Example
from hypdist.serving.queries import Query

_FEW_EXCLUDED = 4
"""`Ranker.batches` pads each row's exclusions to at least this many, so counts up to it share a program."""


class Predictor:
    """Calls a `Ranker` with only a few shapes of input, so that all can be compiled before the first request.

    JAX compiles a program for each count of labels asked for, batch size, count of exclusions and, for some
    encoders, length of row. So it finds `max_top_k` labels for every row, at most `batch_rows` rows at a
    time, and then keeps each query's `top_k`.

    A row is one example. Its exclusions are the classes left out of its ranking: in a model trained with
    `--exclude-own-class`, those whose class text is the same as the row's text.
    """

    def __init__(self, ranker: Ranker, max_top_k: int) -> None:
        self._ranker, self._inputs, self._max_top_k = ranker, ranker.inputs, max_top_k
        self._layout = Layout(max_top_k, has_decision=ranker.answerer.rule is not None, names=None)
        self.batch_rows = self._inputs.encoder.serving_batch_size(self._inputs.featurizer)

    def answer(self, queries: Sequence[Query]) -> list[bytes]:
        """For each query, a JSON list of the lines that `hypdist predict` would write."""
        examples = [example for query in queries for example in query.examples if example is not None]
        predictions = iter(self._predict(self._datasets(examples)))
        answers = []
        for query in queries:
            found = (Prediction([], []) if one is None else next(predictions) for one in query.examples)
            lines = [self._layout.nested(_best(prediction, query.top_k)) for prediction in found]
            answers.append(f"[{', '.join(map(json_line, lines))}]".encode())
        return answers

    def warm_up_steps(self, sample: Example) -> list[Callable[[], object]]:
        """Calls that together compile every program that `answer` can need. `sample` is any valid example."""
        # The ranker gives a single row a batch of 1, and pads 2 to `batch_rows` rows to one larger size.
        datasets = [*self._datasets([sample]), *self._datasets([sample] * self.batch_rows)]
        for count, features in self._inputs.encoder.of_every_shape(self._inputs.featurizer, self.batch_rows):
            no_labels = Ragged.of([[]] * count, np.int32)
            datasets.append(self._inputs.dataset(features, no_labels, [], "", [""] * count))
        if self._most_excluded > _FEW_EXCLUDED:
            datasets += [self._with_widest_exclusions(dataset) for dataset in datasets]
        return [functools.partial(self._predict, [dataset]) for dataset in datasets]

    def _datasets(self, examples: Sequence[Example]) -> Iterator[Dataset]:
        for _, group in itertools.groupby(examples, _form):
            alike = list(group)
            if isinstance(alike[0], Sparse):
                yield self._inputs.of_corpus(Corpus.of([Row([], one) for one in alike], values.SOURCE))
            else:
                yield from self._inputs.of_values(alike, [[]] * len(alike))

    def _predict(self, datasets: Iterable[Dataset]) -> list[Prediction]:
        parts = (part for dataset in datasets for part in self._parts(dataset))
        return list(self._ranker.predict(parts, self._max_top_k))

    def _parts(self, dataset: Dataset) -> Iterator[Dataset]:
        """The same rows, in data sets whose shapes have been compiled."""
        if dataset.excluded is not None and dataset.excluded.lengths().max() > _FEW_EXCLUDED:
            dataset = self._with_widest_exclusions(dataset)
        for start in range(0, len(dataset), self.batch_rows):
            rows = np.arange(start, min(start + self.batch_rows, len(dataset)))
            yield dataclasses.replace(dataset, kept=rows)

    def _with_widest_exclusions(self, dataset: Dataset) -> Dataset:
        """Pads each row's exclusions with −1, so that all counts beyond a few share one shape."""
        assert dataset.excluded is not None
        padded = dataset.excluded.padded(np.arange(len(dataset)), self._most_excluded, -1)
        excluded = Ragged.from_lengths(padded.ravel(), [self._most_excluded] * len(dataset))
        return dataclasses.replace(dataset, excluded=excluded)

    @functools.cached_property
    def _most_excluded(self) -> int:
        """The most exclusions that a row can have: the largest count of classes that share one text."""
        if not self._inputs.exclude_own_class:
            return 0
        classes = self._inputs.classes
        return int(classes.called(set(classes.texts or ())).lengths().max(initial=0))


def _form(example: Example) -> object:
    """What the examples of one data set must have in common."""
    return example.shape if isinstance(example, np.ndarray) else type(example)


def _best(prediction: Prediction, top_k: int) -> Prediction:
    best = Prediction(prediction.labels[:top_k], prediction.scores[:top_k])
    best.decision = prediction.decision
    return best
