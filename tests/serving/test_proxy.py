"""The manual's nginx configuration, in front of a real server. Both are on loopback."""

import base64
import contextlib
import http.client
import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

import hypdist
from tests.processes import eventually
from tests.serving.running import EXPORT, TEXTS, assert_like, is_refused, running
from tools.launch import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.sweep,
    pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx"),
]

MANUAL = (Path(__file__).parents[2] / "docs/server.md").read_text(encoding="utf-8")
MAIN_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temporary;
    proxy_temp_path temporary;
    fastcgi_temp_path temporary;
    scgi_temp_path temporary;
    uwsgi_temp_path temporary;
    include conf.d/*.conf;
}
"""
SECRETS = """
openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem \
    -subj /CN=test -addext subjectAltName=IP:127.0.0.1
echo "alice:$(openssl passwd -apr1 right)" >> users
"""


@contextlib.contextmanager
def nginx(folder, server_port):
    """Gives its port. Only the addresses differ from the manual's."""
    (site := folder / "conf.d").mkdir()
    (block,), port = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL), free_port()
    block, count = re.subn(r"listen \d+", f"listen 127.0.0.1:{port}", block)
    assert count == 1
    block = re.sub(r"proxy_pass \S+;", f"proxy_pass http://127.0.0.1:{server_port};", block)
    (site / "hypdist.conf").write_text(block)
    (folder / "nginx.conf").write_text(MAIN_CONFIGURATION)
    subprocess.run(["bash", "-euc", SECRETS], cwd=site, check=True)
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            eventually(lambda: process.poll() is not None or not is_refused(port))
            assert process.poll() is None
            yield port
        finally:
            process.terminate()


def test_only_health_is_answered_without_the_password(tmp_path):
    classifier = hypdist.load(EXPORT, mesh="1x1")
    with running(classifier) as client, nginx(tmp_path, client.port) as port:
        trust = ssl.create_default_context(cafile=tmp_path / "conf.d/certificate.pem")

        def send(path, body=None, login=None):
            headers = {"Authorization": f"Basic {base64.b64encode(login).decode()}"} if login else {}
            with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=trust)) as proxy:
                proxy.request("POST" if body else "GET", path, body, headers)
                response = proxy.getresponse()
                return response.status, response.read()

        query = json.dumps({"texts": TEXTS})
        assert send("/health")[0] == 200
        for login in (None, b"alice:wrong"):
            assert send("/predict", query, login)[0] == 401
            assert {send(path, None, login)[0] for path in ("/metrics", "/docs", "/openapi.json")} == {401}
        assert client.metric("hypdist_requests_total", status="200") == 0
        status, answers = send("/predict", query, b"alice:right")
    assert status == 200
    assert_like(json.loads(answers), classifier.predict(TEXTS))
