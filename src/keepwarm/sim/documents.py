"""The JSON objects in a file, each with the line where it starts."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from keepwarm.errors import SetupError

Model = TypeVar("Model", bound=BaseModel)

_GZIP = b"\x1f\x8b"
_VISIBLE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks


class Document(NamedTuple):
    path: Path
    line: int
    value: dict[str, Any]

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.path}, line {self.line}: {problem}")

    def parse(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.value)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            place = ".".join(map(str, first["loc"]))
            raise self.error(f"{place}: {problem}" if place else problem) from None


def read_documents(path: Path) -> Iterator[Document]:
    """One a line, or spread over many, or in a list."""
    text, decoder = _read_text(path), json.JSONDecoder()
    line, counted, position = 1, 0, 0
    while found := _VISIBLE.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise SetupError(
                f"{path}, line {line}: not JSON ({error.msg}: line {error.lineno}, column {error.colno})"
            ) from None
        except (ValueError, RecursionError):
            raise SetupError(f"{path}, line {line}: a number is too long, or nesting too deep") from None
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise SetupError(f"{path}, line {line}: expected a JSON object")
            yield Document(path, line, item)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    return data.decode(json.detect_encoding(data), "replace")
