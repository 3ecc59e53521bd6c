"""Where the server listens, and what it accepts."""

from __future__ import annotations

import dataclasses

from hypdist.errors import UsageError, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingOptions:
    host: str = "127.0.0.1"
    """The address to listen on. The server has no authentication, so the default is this machine alone."""
    port: int = 8000
    """0 takes any free port."""
    max_body_bytes: int | None = None
    """A larger request gets a 413. Default: 1 MiB for a model of texts, and 8 MiB for vectors or images."""
    max_rows: int = 256
    """A request with more examples gets a 422."""
    max_top_k: int = 10
    """A request for more labels gets a 422. Every request is ranked this deep, so a high value costs time."""
    max_queue: int = 256
    """While this many requests are waiting for their answers, a further one gets a 503."""

    def check(self) -> None:
        require_positive(max_body_bytes=self.max_body_bytes, max_rows=self.max_rows)
        require_positive(max_top_k=self.max_top_k, max_queue=self.max_queue)
        if not self.host:  # As from an unset variable. The socket would take it for every address.
            raise UsageError("host is empty; give 127.0.0.1 for this machine alone, or 0.0.0.0 for any")
        if not 0 <= self.port < 2**16:
            raise UsageError(f"port must be from 0 to 65535, not {self.port}")
