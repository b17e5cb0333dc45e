"""JSON and server-sent events, as bytes on the way out."""

import secrets
from typing import Any, TypeAlias

from pydantic_core import to_json
from starlette.responses import JSONResponse

Json: TypeAlias = dict[str, Any]


def encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def data_frame(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def event_frame(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_frame({"type": kind, **fields}))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)
