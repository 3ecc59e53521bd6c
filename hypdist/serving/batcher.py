"""Joining the queries of concurrent requests into batches."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hypdist.serving.queries import Query


class _Waiting(NamedTuple):
    query: Query
    answer: asyncio.Future[bytes]


class Batcher:
    """Answers one batch at a time, in a thread of its own, so that the event loop stays free.

    It never waits for a batch to fill. A query that finds the thread idle starts at once, and those that
    arrive meanwhile make up the next batch, in order, as far as they fit in `batch_rows` examples.
    A query is never split here: one with more examples than that is a batch by itself.
    """

    def __init__(self, answer: Callable[[Sequence[Query]], list[bytes]], batch_rows: int) -> None:
        self._answer, self._batch_rows = answer, batch_rows
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._arrived = asyncio.Event()

    def submit(self, query: Query) -> asyncio.Future[bytes]:
        """Queues the query. The future gets its answer, or its error if it fails even in a batch alone."""
        self._queue.append(waiting := _Waiting(query, asyncio.get_running_loop().create_future()))
        self._arrived.set()
        return waiting.answer

    async def run(self) -> None:
        """Answers queries until it is cancelled."""
        with ThreadPoolExecutor(1, "hypdist-batches") as thread:
            while True:
                await self._arrived.wait()
                self._arrived.clear()
                while self._queue:
                    await self._settle(self._next_batch(), thread)

    def _next_batch(self) -> list[_Waiting]:
        batch = [self._queue.popleft()]
        room = self._batch_rows - len(batch[0].query.examples)
        while self._queue and (rows := len(self._queue[0].query.examples)) <= room:
            batch.append(self._queue.popleft())
            room -= rows
        return batch

    async def _settle(self, batch: list[_Waiting], thread: ThreadPoolExecutor) -> None:
        queries = [waiting.query for waiting in batch]
        outcomes = await asyncio.wrap_future(thread.submit(self._outcomes, queries))
        for (_, answer), outcome in zip(batch, outcomes, strict=True):
            if answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

    def _outcomes(self, queries: Sequence[Query]) -> Sequence[bytes | Exception]:
        """If a batch fails, each half is tried on its own, until only the queries at fault have errors."""
        try:
            return self._answer(queries)
        except Exception as error:
            if len(queries) == 1:
                return [error]
        middle = len(queries) // 2
        return [*self._outcomes(queries[:middle]), *self._outcomes(queries[middle:])]
