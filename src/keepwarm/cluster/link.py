"""What the ingress and a replica say to each other."""

from array import array
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from keepwarm.errors import KeepwarmError


class ReplicaLost(KeepwarmError):
    """A replica has died, or cannot be reached."""


@dataclass(frozen=True)
class Call:
    """An HTTP request that has been admitted. Its headers, and so its key, stay at the ingress."""

    method: str
    path: str
    body: bytes = field(default=b"", repr=False)
    owner: str = field(default="", repr=False)


class Head(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]


class Piece(NamedTuple):
    """Part of a reply. Only the first has a head."""

    head: Head | None
    data: bytes
    last: bool


class Cursor(NamedTuple):
    life: str  # another one after each restart
    edition: int


class News(NamedTuple):
    cursor: Cursor
    machine: str
    whole: bool  # `added` is the whole summary, not a change to it
    fresh: bool  # the summary was brought up to date after this news was asked for
    added: "array[int]"
    removed: "array[int]"
    lines: list[tuple[int, str]]  # of its log, with their levels


class Link(Protocol):
    """A replica, as the ingress reaches it. Any call may raise ReplicaLost."""

    def answer(self, call: Call) -> AsyncGenerator[Piece, None]:
        """Closing the generator cancels the request."""

    async def news(self, cursor: Cursor | None) -> News: ...

    async def drain(self, seconds: float) -> None: ...

    async def close(self) -> None: ...
