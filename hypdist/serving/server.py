"""Listening, and stopping once the requests in flight have their answers."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket

import uvicorn

from hypdist.errors import UsageError
from hypdist.inference.ranker import Ranker
from hypdist.serving.app import make_app
from hypdist.serving.options import ServingOptions
from hypdist.serving.service import Service
from hypdist.sharding import peers
from hypdist.terminal import tell, warn
from hypdist.training import signals


class Server:
    """Opens its port when it is made, so `port` is known at once. It answers only while `run` runs."""

    def __init__(self, ranker: Ranker, options: ServingOptions) -> None:
        options.check()
        if peers.count() > 1:
            raise UsageError("a server runs in one process; for more, start several behind a load balancer")
        self._service = Service(ranker, options)
        self.ready = self._service.ready
        config = uvicorn.Config(
            make_app(self._service),
            http="h11",  # Unlike httptools, it limits the size of a request's headers.
            ws="none",
            lifespan="off",
            log_config=None,  # Leaves the process's logging as it is.
            log_level="warning",
            access_log=False,  # A client may put its text in the URL.
            server_header=False,
        )
        self._uvicorn = uvicorn.Server(config)
        self._socket = _listen(options.host, options.port)
        self.host, self.port = self._socket.getsockname()[:2]

    def run(self) -> None:
        """Returns after `stop`, or in the main thread after SIGTERM or Ctrl-C."""
        # uvicorn raises the signal again once it has finished, which would end the process with a failure.
        # `deferred` catches it.
        with self._socket, signals.deferred():
            asyncio.run(self._serve())

    def stop(self) -> None:
        """Does what SIGTERM does, from any thread."""
        self._uvicorn.should_exit = True

    async def _serve(self) -> None:
        answering = asyncio.create_task(self._answer())
        answering.add_done_callback(lambda _: self.stop())  # It ends by itself only if warming up fails.
        await self._uvicorn.serve([self._socket])
        answering.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answering

    async def _answer(self) -> None:
        # uvicorn handles signals by now, so a caller may send SIGTERM as soon as it reads "listening on".
        host = f"[{self.host}]" if ":" in self.host else self.host
        tell(f"listening on http://{host}:{self.port}")
        if not ipaddress.ip_address(self.host).is_loopback:
            warn("the server has no authentication: whoever can reach that address can use the model")
        await self._service.run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen: {error.strerror}; choose another host or port") from None
    # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
