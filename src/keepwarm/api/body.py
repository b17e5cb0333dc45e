"""From a request's bytes to a checked model. The Content-Type is not consulted: curl users omit it."""

import codecs
import io
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from keepwarm.api import limits
from keepwarm.api.body_size import BodySize
from keepwarm.cancellation import stop_if_cancelled
from keepwarm.chat.template.memo import Memo
from keepwarm.errors import InvalidRequest

Name = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]
Schema = Annotated[dict[str, Any], AfterValidator(limits.check_schema)]

# An escaped backslash, a surrogate pair, or (captured) half of one.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


class InvalidField(InvalidRequest):
    """Its message names a field and a rule, and quotes no value."""


class JsonObject(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(allow_inf_nan=False, cache_strings=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        stop_if_cancelled()
        if not isinstance(data, dict):
            raise ValueError("should be an object")
        if None not in data.values():
            return data
        return {key: value for key, value in data.items() if value is not None}


M = TypeVar("M", bound=JsonObject)


def one_of(*values: str) -> Any:
    """Lists a type field's values in the OpenAPI document. Others are refused later, by name."""
    return Field(json_schema_extra={"enum": list(values)})


def at_most(count: int) -> Any:
    """A list's limit. Stopping at its first bad item keeps a refusal quick."""
    return Field(max_length=count, fail_fast=True)


def empty(kind: type = list) -> Any:
    """An empty default for a field of each message. Pydantic would deep-copy a literal `[]` every time."""
    return Field(default_factory=kind)


async def read(request: Request) -> bytes:
    size = BodySize(request.app.state.max_media)
    size.check_declared(int(request.headers.get("content-length", 0)))
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"Content-Encoding {encoding} is not supported: send the body uncompressed")
    data = io.BytesIO()  # it gives up its bytes with no copy
    try:
        async for chunk in request.stream():
            data.write(chunk)
            with data.getbuffer() as so_far:
                await size.check(so_far)
    except ClientDisconnect:
        raise InvalidRequest("the body was cut short") from None
    return data.getvalue()


def parse(model: type[M], data: bytes, memo_of: Callable[[str], Memo] | None = None) -> M:
    """`memo_of` takes the body's cache_salt. With it, a history that was read before is not read again."""
    value = load(data)
    if not isinstance(value, dict):
        raise InvalidRequest("the body must be a JSON object")
    limits.check_depth(value)
    salt = value.get("cache_salt") or ""
    return validate(model, value, memo_of(salt) if memo_of and isinstance(salt, str) else None)


def load(data: bytes) -> Any:
    limits.check_brackets(data)
    return _load(data.removeprefix(codecs.BOM_UTF8))


def validate(model: type[M], value: Any, memo: Memo | None = None) -> M:
    try:
        return model.model_validate(value, context=memo)
    except ValidationError as error:
        raise InvalidField(_explain(error)) from None


def _load(data: bytes) -> Any:
    """Pydantic's cache of short strings is off: all clients would share it, and no clear would empty it."""
    try:
        return from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(f"the body nests more than {limits.JSON_DEPTH} levels deep") from None
    # Clients that cut text in the middle of an emoji would be stuck for good if this were refused.
    mended = _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
    try:
        return from_json(mended, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON in UTF-8: {error}") from None


def _explain(error: ValidationError) -> str:
    """A union gives an error for each member. The most deeply nested is for the one that the client meant."""
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    place = ".".join(str(step) for step in problem["loc"] if "[" not in str(step))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place[:200]}: {message}" if place else message
