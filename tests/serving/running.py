"""A real server on loopback, in a thread of the test's process."""

import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hypdist.serving import make_server
from hypdist.serving.predictor import Predictor
from tests.processes import eventually

EXPORT = Path(__file__).parents[1] / "runs/formats/4/export"
TEXTS = [line.split("\t")[-1] for line in (EXPORT.parent / "train.tsv").read_text().splitlines()[1:9]]


class Client:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, method, path, body=None):
        with self.connect() as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get(self, path):
        return self.send("GET", path)

    def post(self, texts, **more):
        status, body = self.send("POST", "/predict", json.dumps({"texts": texts, **more}))
        return status, json.loads(body)

    def answers(self, texts, **more):
        status, body = self.post(texts, **more)
        assert status == 200, body
        return body

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(one.value for one in samples if (one.name, one.labels) == (name, labels))

    def wait_until_ready(self):
        eventually(lambda: self.get("/health")[0] == 200)

    def wait_for_queue(self, length):
        eventually(lambda: self.metric("hypdist_queued_requests") == length)


def running(classifier, wait=True, **options):
    return in_a_thread(make_server(classifier, port=0, **options), wait)


@contextlib.contextmanager
def in_a_thread(server, wait=True):
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(server.run)
        try:
            client = Client(server.port)
            client.server = server
            if wait:  # If warming up fails, its error is raised below.
                eventually(lambda: server.ready.is_set() or ended.done(), seconds=600)
            yield client
        finally:
            server.stop()
            ended.result(timeout=120)


@contextlib.contextmanager
def held(client):
    """Keeps the model busy with one request, so that those sent in the block all wait for one batch.

    It gives a function that posts a request, waits until it is queued, and returns its future.
    """
    entered, released, futures, answer = threading.Event(), threading.Event(), [], Predictor.answer

    def slow_answer(predictor, queries):
        entered.set()
        assert released.wait(120)
        return answer(predictor, queries)

    def post(texts, **more):
        futures.append(threads.submit(client.post, texts, **more))
        client.wait_for_queue(len(futures))
        return futures[-1]

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(32) as threads:
        patch.setattr(Predictor, "answer", slow_answer)
        try:
            post([])
            assert entered.wait(120)
            yield post
        finally:
            released.set()


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that any thread prepares, even one from JAX's disk cache."""
    events = []

    def note(event, _seconds, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def assert_like(answers, predictions):
    assert [one["labels"] for one in answers] == [one.labels for one in predictions]
    for answer, prediction in zip(answers, predictions, strict=True):
        assert answer["scores"] == pytest.approx(prediction.scores, rel=1e-4)
        assert answer.get("decision") == prediction.decision
