"""What the ingress and a replica say to each other."""

from array import array
from collections.abc import AsyncGenerator, Collection
from typing import NamedTuple, Protocol

from keepwarm.cache.plan import Query
from keepwarm.gateway.calls import Call, ReplyPart
from keepwarm.gateway.upstreams import UpstreamLost
from keepwarm.routing.shared import Shared

LEAVING_SECONDS = 120  # for a replica to end its requests, write its cache to disk and upload it


class Departed(UpstreamLost):
    """A pool no longer has this replica. If it is alive, it finishes the calls that it has."""


class Cursor(NamedTuple):
    """Which of a replica's updates the ingress had last."""

    run_id: str  # changes each time the replica restarts
    version: int


class Update(NamedTuple):
    cursor: Cursor
    machine: str
    whole: bool  # `added` is the whole summary, not a change to it
    fresh: bool  # the summary was brought up to date after this update was asked for
    added: "array[int]"
    removed: "array[int]"
    lines: list[tuple[int, str]]  # from the replica's log, each with its level
    shared: Shared  # what it has uploaded since the last update


class Link(Protocol):
    """A replica, as the ingress reaches it. Any call may raise UpstreamLost."""

    def answer(self, call: Call) -> AsyncGenerator[ReplyPart, None]:
        """Closing the generator cancels the request."""

    async def next_update(self, cursor: Cursor | None) -> Update: ...

    async def warm(self, heads: list[Query]) -> None:
        """With no remote tier it does nothing, since requests would wait for the same prefill."""

    async def drain(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class Pool(Protocol):
    """Replicas that come and go."""

    async def newcomer(self, known: Collection[Link]) -> Link | None:
        """One that is not among these. If there is none, it pauses before it says so."""
