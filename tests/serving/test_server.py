import json
import re
import signal
import subprocess
import sys
import threading

import pytest

import hypdist
from hypdist.cli import main
from hypdist.serving import make_server, service
from hypdist.serving.predictor import Predictor
from tests.processes import HYPDIST, PIPES, ended, eventually
from tests.serving.running import EXPORT, TEXTS, Client, assert_like, held, is_refused, running

SECRET = "Mrs Smith has gout"


@pytest.fixture(scope="module")
def classifier():
    return hypdist.load(EXPORT, mesh="1x1")


@pytest.fixture(scope="module")
def client(classifier):
    with running(classifier, max_body_bytes=2000, max_rows=40, max_top_k=5, max_queue=8) as client:
        yield client


def test_it_listens_on_loopback_alone(client):
    assert client.server.host == "127.0.0.1"


def test_the_answers_are_the_lines_of_predict(client, tmp_path, capsys):
    texts = [*TEXTS * 4, "", " \t", "nothing known", "é 漢字 \x1b"]
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    main(["predict", str(EXPORT), str(tmp_path / "texts.jsonl"), "--mesh", "1x1"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert client.answers(texts) == [line | {"scores": pytest.approx(line["scores"])} for line in lines]
    assert lines[0]["decision"] is not None and client.answers([]) == []
    assert client.send("POST", "/predict", b'\xef\xbb\xbf{"texts": []}') == (200, "[]")  # As Notepad saves.


def test_waiting_requests_share_a_batch_and_each_gets_its_own_answer(client, classifier):
    queries = [(TEXTS[:1], 1), (["", TEXTS[1]], 5), (TEXTS[2:7], 2), (TEXTS[:1], 4)]
    batches = client.metric("hypdist_batch_rows_count")
    with held(client) as post:
        futures = [post(texts, top_k=k) for texts, k in queries]
    assert client.metric("hypdist_batch_rows_count") == batches + 2  # One is the batch that held it up.
    for future, (texts, k) in zip(futures, queries, strict=True):
        status, answers = future.result()
        assert status == 200 and [bool(one["labels"]) for one in answers] == list(map(bool, texts))
        assert_like([one for one in answers if one["labels"]], classifier.predict([*filter(None, texts)], k))


def test_a_smaller_top_k_only_cuts_the_answer_short(client):
    (whole,) = client.answers(TEXTS[:1], top_k=5)
    for k in (1, 2):
        cut = {name: whole[name][:k] for name in ("labels", "scores")}
        assert client.answers(TEXTS[:1], top_k=k) == [whole | cut]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"texts": [SECRET] * 41}, "texts: List should have at most 40 items"),
        ({"texts": [SECRET], "top_k": 6}, "top_k: Input should be less than or equal to 5"),
        ({"texts": [SECRET], "top_k": 0}, "top_k: Input should be greater than or equal to 1"),
        ({"texts": [SECRET], "top_k": SECRET}, "top_k: Input should be a valid integer"),
        ({"texts": [SECRET], "top_k": True}, "top_k: Input should be a valid integer"),
        ({"texts": SECRET}, "texts: Input should be a valid array"),
        ({"texts": [SECRET, {SECRET: SECRET}]}, "texts[1]: Input should be a valid string"),
        ({"texts": [7]}, "texts[0]: Input should be a valid string"),
        ({"texts": [], SECRET: 1}, "the body: the only fields are texts and top_k"),
        ({}, "texts: Field required"),
        ([SECRET], "the body: Input should be an object"),
        (SECRET.encode(), "the body: Invalid JSON"),
        (f'{{"texts": ["{SECRET} é"]}}'.encode("latin-1"), "the body: Invalid JSON"),
        (b"[" * 1999, "the body: Invalid JSON"),
        (b"", "the body: Invalid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_query_gets_a_422_that_does_not_quote_it(client, capfd, body, message):
    refused = client.metric("hypdist_requests_total", status="422")
    status, text = client.send("POST", "/predict", body if isinstance(body, bytes) else json.dumps(body))
    assert status == 422 and json.loads(text)["detail"].startswith(message)
    assert "Smith" not in text + "".join(capfd.readouterr())
    assert client.metric("hypdist_requests_total", status="422") == refused + 1


def test_a_body_may_have_exactly_the_limit_whether_or_not_it_declares_its_size(client):
    for size, status in (2000, 200), (2001, 413):
        body = b'{"texts": []}'.ljust(size)
        assert client.send("POST", "/predict", body)[0] == status
        assert client.send("POST", "/predict", iter([body[:1500], body[1500:]]))[0] == status


@pytest.mark.parametrize(
    ("header", "start"),
    [(("Content-Length", "2001"), b""), (("Transfer-Encoding", "chunked"), b"800\r\n" + b" " * 0x800)],
    ids=["declared", "chunked"],
)
def test_a_413_does_not_wait_for_the_end_of_the_body(client, header, start):
    with client.connect() as connection:
        connection.putrequest("POST", "/predict")
        connection.putheader(*header)
        connection.endheaders(start)
        response = connection.getresponse()
        assert response.status == 413 and "2,000 bytes" in json.load(response)["detail"]


def test_a_stalled_body_gets_a_408(client, monkeypatch):
    monkeypatch.setattr(service, "BODY_SECONDS", 0.01)
    with client.connect() as connection:
        connection.request("POST", "/predict", "{", {"Content-Length": "2"})
        assert connection.getresponse().status == 408


def test_a_full_queue_gives_a_503_and_loses_none_that_wait(client):
    with held(client) as post, client.connect() as connection:
        futures = [post([text]) for text in TEXTS[:7]]
        connection.request("POST", "/predict", json.dumps({"texts": TEXTS}))
        response = connection.getresponse()
        assert (response.status, response.getheader("Retry-After")) == (503, "1")
        assert client.get("/health")[0] == 200
    assert [future.result()[0] for future in futures] == [200] * 7
    assert client.post(TEXTS)[0] == 200


def test_a_request_that_breaks_the_model_fails_alone_and_is_not_logged(client, monkeypatch, capfd):
    alone, answer = [client.post([text]) for text in TEXTS[:3]], Predictor.answer

    def fragile(predictor, queries):
        if any(SECRET in query.examples for query in queries):
            raise KeyError(SECRET)
        return answer(predictor, queries)

    monkeypatch.setattr(Predictor, "answer", fragile)
    with held(client) as post:
        futures = [post([text]) for text in (TEXTS[0], SECRET, *TEXTS[1:3])]
    status, refusal = futures.pop(1).result()
    assert status == 500
    for future, (_, (expected,)) in zip(futures, alone, strict=True):
        assert future.result() == (200, [expected | {"scores": pytest.approx(expected["scores"], rel=1e-4)}])
    assert client.get("/predict?text=Smith")[0] == 405
    log = "".join(capfd.readouterr())
    assert "KeyError" in log and "in fragile" in log
    assert "Smith" not in log + refusal["detail"] + client.get("/metrics")[1]


def test_it_is_not_ready_until_it_has_warmed_up(classifier, monkeypatch):
    finished = threading.Event()
    monkeypatch.setattr(Predictor, "warm_up_steps", lambda *_: [lambda: finished.wait(120)])
    with running(classifier, wait=False, max_top_k=5) as client:
        assert client.get("/health") == (503, '{"status":"starting"}')
        assert client.post(TEXTS)[0] == 503 and client.metric("hypdist_ready") == 0
        finished.set()
        client.wait_until_ready()
        assert client.post(TEXTS)[0] == 200 and client.metric("hypdist_ready") == 1


def test_a_failure_in_warming_up_ends_the_server(classifier, monkeypatch):
    monkeypatch.setattr(Predictor, "warm_up_steps", lambda *_: [lambda: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        make_server(classifier, port=0).run()


@pytest.mark.parametrize(("host", "is_warned"), [("127.0.0.1", False), ("::1", False), ("0.0.0.0", True)])
def test_any_address_but_loopback_gets_a_warning(classifier, capfd, host, is_warned):
    server = make_server(classifier, port=0, max_top_k=5)
    server.host = host  # Only what it reports: its socket is on loopback.
    server.stop()
    server.run()
    assert ("no authentication" in capfd.readouterr().err) == is_warned


def test_stopping_answers_the_requests_in_the_queue(classifier):
    with running(classifier, max_top_k=5) as client:
        with held(client) as post:
            futures = [post([text]) for text in TEXTS[:3]]
            client.server.stop()
            eventually(lambda: is_refused(client.port))
        assert_like([future.result()[1][0] for future in futures], classifier.predict(TEXTS[:3]))


def test_openapi_states_the_limits_and_its_page_needs_no_other_site(client):
    text = client.get("/openapi.json")[1]
    document = json.loads(text)
    schemas = document["components"]["schemas"]
    fields = schemas["Query"]["properties"]
    assert (fields["texts"]["maxItems"], fields["top_k"]["maximum"]) == (40, 5)
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) == set(schemas)
    assert "2,000 bytes" in document["paths"]["/predict"]["post"]["responses"]["413"]["description"]
    status, page = client.get("/docs")
    assert status == 200 and "POST /predict" in page and "At most 40 items" in page
    assert "<script" not in page and "//" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-rows", "0"], "max_rows must be a positive number"),
        (["--port", "65536"], "port must be from 0 to 65535"),
        (["--host", ""], "host is empty"),
        (["--num-processes", "2"], "Unrecognized options"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_loaded(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(tmp_path), *options])
    assert message in capsys.readouterr().err


def test_a_missing_library_or_a_port_in_use_is_named(client, classifier, monkeypatch):
    with pytest.raises(ValueError, match=f"in use.*{client.port}"):
        make_server(classifier, port=client.port)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ValueError, match=r"\[serve\]"):
        make_server(classifier, port=0)


@pytest.mark.slow
def test_the_command_finishes_a_request_after_sigterm(classifier):
    command = [*HYPDIST, "serve", EXPORT, "--port", "0", "--exact", "--mesh", "1x1"]
    process = subprocess.Popen(command, **PIPES)
    try:
        address = next(line for line in process.stderr if line.startswith("listening"))
        client = Client(int(address.removeprefix("listening on http://127.0.0.1:")))
        client.wait_until_ready()
        body = json.dumps({"texts": [*TEXTS, SECRET], "top_k": 1}).encode()
        with client.connect() as connection:
            connection.request("POST", "/predict", body[:5], {"Content-Length": str(len(body))})
            client.get("/health")  # By now the server has seen the request begin.
            process.send_signal(signal.SIGTERM)
            eventually(lambda: is_refused(client.port))
            connection.send(body[5:])
            answers = json.load(connection.getresponse())
    except BaseException:
        process.kill()
        raise
    ((status, output, log),) = ended([process])
    assert (status, output) == (0, "") and "Smith" not in log
    assert_like(answers, classifier.predict([*TEXTS, SECRET], 1))
