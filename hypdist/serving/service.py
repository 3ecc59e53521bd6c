"""A request's way from its body to its answer, and each status that it can get instead."""

from __future__ import annotations

import asyncio
import threading
import time
import traceback
from collections.abc import Sequence

from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from hypdist.errors import UsageError
from hypdist.inference.ranker import Ranker
from hypdist.serving.batcher import Batcher
from hypdist.serving.examples import kind_for
from hypdist.serving.metrics import ServerMetrics
from hypdist.serving.options import ServingOptions
from hypdist.serving.predictor import Predictor
from hypdist.serving.queries import Query, QueryReader
from hypdist.terminal import tell, warn

BODY_SECONDS = 30
"""How long a body may take to arrive. Without a limit, a stalled client would hold up a shutdown."""


class Service:
    """One model's queue. Its methods run in the event loop, and only `_answer` in the batcher's thread."""

    def __init__(self, ranker: Ranker, options: ServingOptions) -> None:
        self.reader = QueryReader(kind_for(ranker.inputs), options)
        self.metrics = ServerMetrics()
        self.ready = threading.Event()
        self._predictor = Predictor(ranker, options.max_top_k)
        self._batcher = Batcher(self._answer, self._predictor.batch_rows)
        self._queued, self._max_queue = 0, options.max_queue
        self.metrics.ready.set_function(self.ready.is_set)
        self.metrics.queued.set_function(lambda: self._queued)

    async def run(self) -> None:
        """Warms up, and then answers until it is cancelled."""
        started, sample = time.monotonic(), self.reader.kind.sample
        if sample is None:
            warn("the run does not record what its encoder takes, so the first requests wait for compiling")
        else:
            for step in await asyncio.to_thread(self._predictor.warm_up_steps, sample):
                await asyncio.to_thread(step)
        self.ready.set()
        tell(f"ready, after warming up for {time.monotonic() - started:.1f} s")
        await self._batcher.run()

    async def predict(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            self._require_room()  # Before the body is read, and again after, as the queue may have filled.
            answer = await self._answered(await self._body(request))
        except HTTPException as refusal:
            self.metrics.requests.labels(refusal.status_code).inc()
            raise
        self.metrics.requests.labels(200).inc()
        self.metrics.request_seconds.observe(time.perf_counter() - started)
        return Response(answer, media_type="application/json")

    def _require_room(self) -> None:
        if not self.ready.is_set():
            raise HTTPException(503, "the server is warming up; try again", {"Retry-After": "1"})
        if self._queued >= self._max_queue:
            raise HTTPException(503, "the queue is full; try again", {"Retry-After": "1"})

    async def _body(self, request: Request) -> bytes:
        """Its size is checked as it arrives too, since a chunked body declares none."""
        body = bytearray()
        self._require_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._require_size(len(body))
        except (TimeoutError, ClientDisconnect):
            message = f"the whole body must arrive within {BODY_SECONDS} seconds"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        return bytes(body)

    def _require_size(self, size: int) -> None:
        if size > (limit := self.reader.max_body_bytes):
            raise HTTPException(413, f"a body may have {limit:,} bytes; send fewer examples at a time")

    async def _answered(self, body: bytes) -> bytes:
        self._require_room()
        self._queued += 1
        try:
            if self.reader.kind.is_slow_to_read:
                query = await asyncio.to_thread(self.reader.read, body)
            else:
                query = self.reader.read(body)
            return await self._batcher.submit(query)
        except UsageError as error:
            raise HTTPException(422, str(error)) from None
        except Exception as error:
            _log(error)
            raise HTTPException(500, "the model failed on this request; see the server's log") from None
        finally:
            self._queued -= 1

    def _answer(self, queries: Sequence[Query]) -> list[bytes]:
        started = time.perf_counter()
        answers = self._predictor.answer(queries)
        self.metrics.batch_seconds.observe(time.perf_counter() - started)
        self.metrics.batch_rows.observe(sum(len(query.examples) for query in queries))
        return answers


def _log(error: Exception) -> None:
    """Logs its type and its traceback, but not its message, which may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    tell(f"error: a request failed with {type(error).__name__}, at\n{frames}")
