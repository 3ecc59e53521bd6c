"""`hypdist serve`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import tyro

from hypdist.cli.arguments import Ranking
from hypdist.serving import require_libraries
from hypdist.serving.options import ServingOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Serve(Ranking, ServingOptions):
    """Answer HTTP requests: POST /predict, and GET /health, /metrics and /docs."""

    cache: Path | None = None
    """Where compiled programs are kept, so that the next start is quicker."""

    # A server is one process, so it has none of the options for joining others.
    coordinator: tyro.conf.Suppress[None] = None
    num_processes: tyro.conf.Suppress[None] = None
    process_id: tyro.conf.Suppress[None] = None
    cluster: tyro.conf.Suppress[None] = None
    peer_timeout: tyro.conf.Suppress[int] = Ranking.peer_timeout

    def run(self) -> None:
        self.check()  # Before the model is loaded, which may take long.
        require_libraries()
        from hypdist.serving.server import Server

        Server(self.load(), self).run()
