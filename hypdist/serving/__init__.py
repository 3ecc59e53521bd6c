"""The HTTP server. A request passes through three modules, named on the arrows:

    body ─queries→ query ─batcher→ batch of queries ─predictor→ each query's answers

A query is a request's checked examples and its `top_k`. `service.py` calls those modules and turns their
errors into statuses, `app.py` has the routes, and `server.py` the socket.
Importing this package needs neither JAX nor the extra `serve`, so that `--help` works without them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hypdist.errors import require_extra
from hypdist.serving.options import ServingOptions

if TYPE_CHECKING:
    from hypdist.inference.classifier import Classifier
    from hypdist.serving.server import Server

__all__ = ["make_server"]


def make_server(classifier: Classifier, **options: Any) -> Server:
    """Makes the server of `hypdist serve` for a classifier, and opens its port.

    Args:
        classifier: from `train` or `load`, in a job of one process.
        **options: the command's `host`, `port`, `max_body_bytes`, `max_rows`, `max_top_k` and `max_queue`.

    Returns:
        The server. Its `run()` answers requests until `stop()`, or in the main thread until SIGTERM or
        Ctrl-C. `port` is its port, and `ready` a `threading.Event` that is set once it has warmed up.

    Example:
        >>> import http.client, json, pathlib, threading
        >>> import hypdist
        >>> _ = pathlib.Path("pets.tsv").write_text("label\\ttext\\ncat\\tit purrs\\ndog\\tit barks\\n")
        >>> config = hypdist.Config(train="pets.tsv", out="runs/pets", dim=4, steps=20, mesh="1x1")
        >>> server = hypdist.serving.make_server(hypdist.train(config), port=0)
        >>> threading.Thread(target=server.run).start()
        >>> server.ready.wait(timeout=300)
        True
        >>> client = http.client.HTTPConnection("127.0.0.1", server.port)
        >>> client.request("POST", "/predict", json.dumps({"texts": ["purrs"], "top_k": 1}))
        >>> json.load(client.getresponse())[0]["labels"]
        ['cat']
        >>> client.close()
        >>> server.stop()
    """
    require_libraries()
    from hypdist.serving.server import Server

    return Server(classifier._ranker, ServingOptions(**options))


def require_libraries() -> None:
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require_extra(module, "serve")
