import pytest

import hypdist
from hypdist.cli import main
from hypdist.serving.server import Server
from tests.inference.test_index import TEXTS, untrained
from tests.serving.running import assert_like, compilations, in_a_thread

pytestmark = pytest.mark.slow


def test_the_command_uses_an_exports_index_unless_told_to_be_exact(tmp_path, monkeypatch):
    untrained(tmp_path).export(export := tmp_path / "model", index=True)
    servers, texts = [], [*TEXTS[:40], "nothing known"]
    with monkeypatch.context() as patch:  # So that the command gives its server, and does not run it.
        patch.setattr(Server, "run", lambda server: servers.append(server))
        for options in [], ["--exact"]:
            main(["serve", str(export), "--port", "0", "--mesh", "1x1", *options])

    scores = []
    for server, exact in zip(servers, (False, True), strict=True):
        with in_a_thread(server) as client, compilations() as compiled:
            answers = client.answers(texts[:1]) + client.answers(texts[1:])
        assert not compiled
        assert_like(answers, hypdist.load(export, mesh="1x1", exact=exact).predict(texts))
        scores.append([answer["scores"][0] for answer in answers])
    assert scores[0] != pytest.approx(scores[1], rel=1e-3)  # Or the above could not tell the two apart.
