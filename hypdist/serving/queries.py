"""From the body of a request to a checked query. No error quotes the body."""

from __future__ import annotations

import codecs
from typing import Any, NamedTuple

import pydantic
from pydantic import Field

from hypdist.errors import UsageError
from hypdist.serving.examples import Example, Kind
from hypdist.serving.options import ServingOptions

_DEFAULT_TOP_K = 5
_FIELDS = ("texts", "top_k", "ids", "values")


class Query(NamedTuple):
    examples: list[Example]
    top_k: int


class QueryReader:
    """Reads the requests for one model. `schema` is their pydantic model, which states the limits."""

    def __init__(self, kind: Kind, options: ServingOptions) -> None:
        self.kind = kind
        self.max_body_bytes = options.max_body_bytes or kind.default_body_bytes
        texts = Field(max_length=options.max_rows, fail_fast=True, description=kind.description)
        default = min(_DEFAULT_TOP_K, options.max_top_k)
        top_k = Field(
            default, strict=True, ge=1, le=options.max_top_k, description="How many labels to give."
        )
        self.schema: Any = pydantic.create_model(
            "Query",
            __config__=pydantic.ConfigDict(extra="forbid", cache_strings=False),
            texts=(kind.list_type, texts),
            top_k=(int, top_k),
        )

    def read(self, body: bytes) -> Query:
        try:
            given = self.schema.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except pydantic.ValidationError as error:
            raise UsageError(_first_fault(error)) from None
        return Query(self.kind.read(given.texts), given.top_k)


def _first_fault(error: pydantic.ValidationError) -> str:
    """Such as "texts[3]: Input should be a valid string". pydantic's own report would quote the input."""
    fault = error.errors(include_url=False, include_context=False, include_input=False)[0]
    path, message = fault["loc"], fault["msg"]
    if fault["type"] == "extra_forbidden":  # Its path ends in the client's own key, which may be any text.
        path = path[:-1]
        message = f"the only fields are {'ids and values' if path else 'texts and top_k'}"
    where = ""
    for step in path:
        if isinstance(step, int):
            where += f"[{step}]"
        elif step in _FIELDS:  # The other steps name a member of a union, which the client never wrote.
            where += f".{step}"
    return f"{where.removeprefix('.') or 'the body'}: {message}"
