"""What the server tells Prometheus."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class ServerMetrics:
    """In a registry of their own, so that a process may run several servers."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("hypdist_ready", "1 once the server has warmed up.", registry=registry)
        self.queued = Gauge("hypdist_queued_requests", "Requests that await an answer.", registry=registry)
        self.requests = Counter(
            "hypdist_requests", "Requests to /predict, by their status.", ["status"], registry=registry
        )
        self.request_seconds = Histogram(
            "hypdist_request_seconds", "How long an answer took.", buckets=_SECONDS, registry=registry
        )
        self.batch_seconds = Histogram(
            "hypdist_batch_seconds", "How long a batch took the model.", buckets=_SECONDS, registry=registry
        )
        self.batch_rows = Histogram(
            "hypdist_batch_rows", "The examples in a batch.", buckets=_ROWS, registry=registry
        )
