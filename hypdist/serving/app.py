"""The routes, and their description in OpenAPI."""

from __future__ import annotations

import functools
import importlib.resources
from typing import Any, Literal

import jinja2
import prometheus_client
import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse

from hypdist import __version__
from hypdist.choices import Json
from hypdist.data.rows import Label
from hypdist.serving.service import BODY_SECONDS, Service

_REFERENCE = "#/components/schemas/{model}"


class Answer(pydantic.BaseModel):
    """The answer for one example: a line of `hypdist predict`."""

    labels: list[Label] = pydantic.Field(description="The best labels, best first.")
    scores: list[float] = pydantic.Field(description="The probability that each is right.")
    decision: Label | list[Label] | None = pydantic.Field(
        None, description="Only if the model has a decision rule: the accepted answer, or null for none."
    )


class Health(pydantic.BaseModel):
    """Whether the server takes requests yet."""

    status: Literal["starting", "ready"]


class Refusal(pydantic.BaseModel):
    """The body of an error."""

    detail: str = pydantic.Field(description="What is wrong. It never quotes a text.")


def make_app(service: Service) -> FastAPI:
    # FastAPI's own pages load their scripts from another site, which a browser may not reach, and which would
    # see all that is typed into them. `/docs` below needs no script.
    app = FastAPI(title="hypdist", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    refusals = {
        408: f"The body did not arrive within {BODY_SECONDS} seconds.",
        413: f"The body has over {service.reader.max_body_bytes:,} bytes.",
        422: "The body is not a valid query, or the model cannot take one of its examples.",
        500: "The model failed on this request.",
        503: "The server is warming up, or its queue is full. Try again.",
    }
    # The route reads the body itself, to limit its size and to keep it out of errors. So FastAPI does not
    # know its schema.
    query = {"application/json": {"schema": {"$ref": _REFERENCE.format(model="Query")}}}

    @app.post(
        "/predict",
        response_model=list[Answer],
        response_description="An answer for each example, in order.",
        responses={status: {"model": Refusal, "description": text} for status, text in refusals.items()},
        openapi_extra={"requestBody": {"required": True, "content": query}},
    )
    async def predict(request: Request) -> Response:
        """Finds the best labels of each example in a Query."""
        return await service.predict(request)

    @app.get(
        "/health",
        response_model=Health,
        response_description="It is ready.",
        responses={503: {"model": Health, "description": "It is warming up."}},
    )
    async def health() -> Response:
        """Says whether the server has warmed up."""
        if service.ready.is_set():
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "starting"}, 503)

    @app.get("/metrics", response_class=PlainTextResponse, response_description="In Prometheus's format.")
    async def metrics() -> Response:
        """Gives counts and times of the requests and the batches, and the process's memory."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(_page().render(app.openapi()))

    app.openapi_schema = _with_query(app.openapi(), service.reader.schema)
    return app


def _with_query(document: dict[str, Json], query: Any) -> dict[str, Json]:
    """The OpenAPI document, with the schema of the pydantic model `query` and those that it refers to."""
    schema = query.model_json_schema(ref_template=_REFERENCE)
    schemas = schema.pop("$defs", {}) | {"Query": schema} | document["components"]["schemas"]
    return document | {"components": {"schemas": schemas}}


@functools.cache
def _page() -> jinja2.Template:
    source = importlib.resources.files("hypdist.serving").joinpath("docs.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True)
