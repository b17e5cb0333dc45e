"""Builds a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backs up, so free text and the marker that ends it must be one terminal.
"""

import json
from collections.abc import Iterable

from keepwarm.chat.reply.schemas import Schema
from keepwarm.errors import InvalidRequest

MAX_RULES = 20_000
ANYTHING = "/(?s:.*)/"

# Whitespace is bounded, or a model could write it for ever.
_ANSWER = {"whitespace_pattern": r"[ \n\t]{1,40}"}
# Tools declare schemas as advice: a keyword that can't be enforced shouldn't make one uncallable.
_ARGUMENTS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}


class Lark:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0

    def reserve(self, prefix: str = "r") -> str:
        """The name of a rule to be defined later, so that it can refer to itself."""
        self._count += 1
        if self._count > MAX_RULES:
            raise InvalidRequest(f"the tools' schemas are too large to enforce: over {MAX_RULES} rules")
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, prefix: str = "r") -> str:
        if prefix + body not in self._names:
            name = self._names[prefix + body] = self.reserve(prefix)
            self.define(name, body)
        return self._names[prefix + body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def choice(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def text_without(self, markers: Iterable[str]) -> str:
        marker = " | ".join(map(quote, markers))
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} ({marker}) {ANYTHING})")

    def json(self, schema: Schema, *, answer: bool = False) -> str:
        options = _ANSWER if answer else _ARGUMENTS
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""
