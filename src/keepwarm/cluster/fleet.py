"""The replicas as the ingress sees them: which are up, and what each can restore."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncGenerator, Collection, Coroutine, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from keepwarm.cluster.heads import Heads
from keepwarm.cluster.link import LEAVING_SECONDS, Cursor, Departed, Link, Pool, Update
from keepwarm.errors import ShuttingDown
from keepwarm.gateway.calls import Call, ReplyPart
from keepwarm.gateway.upstreams import Upstream, UpstreamLost
from keepwarm.routing.router import Router
from keepwarm.routing.summary import Changes

log = logging.getLogger(__name__)

SILENCE_SECONDS = 15.0  # a replica that sends no update for this long is taken to be down
OUTAGE_SECONDS = 120.0  # how long a request waits when every replica is down
_RETRY_SECONDS = 0.5
_WARMING_SECONDS = 30.0  # the longest that a new replica is kept from requests, to load the popular heads


@dataclass
class Member(Upstream):
    link: Link
    unanswered: set[asyncio.Timeout] = field(default_factory=set)  # one for each call with no reply yet


class Fleet:
    """Implements `Upstreams`. For the event loop."""

    noun = "replica"

    def __init__(self, links: Sequence[Link], pool: Pool | None = None, fewest: int = 0) -> None:
        """Either `links` are the replicas, or they come from a pool, which has at least `fewest`."""
        self.members = {index: Member(link) for index, link in enumerate(links)}
        self.router = Router(len(links))
        self.heads = Heads()
        self._pool, self._fewest = pool, fewest or len(links)
        self._followers: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._draining = False
        self._gone_at = -math.inf  # when the last replica to leave will have stopped

    @property
    def up(self) -> list[int]:
        return [index for index, member in self.members.items() if member.up]

    def unreachable_writer(self) -> str | None:
        """Why a clear would be incomplete just now, if it would."""
        if (seconds := self._gone_at - time.monotonic()) <= 0:
            return None
        return f"a replica that is leaving may still store prompts: try again in {math.ceil(seconds)} s"

    def start(self) -> None:
        for index in self.members:
            self._spawn(self._follow(index))
        if self._pool:
            self._spawn(self._recruit(self._pool))

    async def wait_for_all(self) -> None:
        while len(self.up) < self._fewest:
            await self._change()

    async def available(self, but: Collection[int] = ()) -> list[int]:
        """The replicas that are up, other than these. If there is none, it waits for one to restart."""
        try:
            async with asyncio.timeout(OUTAGE_SECONDS):
                while not (among := [index for index in self.up if index not in but]):
                    if self._draining:
                        raise ShuttingDown("the server is shutting down")
                    await self._change()
        except TimeoutError:
            raise ShuttingDown("no replica is running") from None
        return among

    async def ask(self, index: int, call: Call) -> AsyncGenerator[ReplyPart, None]:
        if not (member := self.members.get(index)):
            raise Departed
        try:
            async with aclosing(member.link.answer(call)) as parts:
                # Ray holds a call to a dead replica until it restarts, so `_lose` ends this wait early.
                async with asyncio.timeout(None if member.up else 0) as timeout:
                    member.unanswered.add(timeout)
                    try:
                        part = await anext(parts)
                    finally:
                        member.unanswered.discard(timeout)
                yield part
                async for part in parts:
                    yield part
        except TimeoutError:
            raise UpstreamLost from None
        except UpstreamLost as error:
            self._lose(index, member, error)
            raise

    async def drain(self, seconds: float) -> None:
        self._draining = True
        self._changed.set()
        await asyncio.gather(*(self.members[i].link.drain(seconds) for i in self.up), return_exceptions=True)

    async def close(self) -> None:
        """Returns when the replicas have written their caches to disk."""
        for follower in self._followers:
            follower.cancel()
        await asyncio.gather(*(self.members[index].link.close() for index in self.up), return_exceptions=True)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._followers.add(task := asyncio.create_task(work))
        task.add_done_callback(self._followers.discard)

    async def _recruit(self, pool: Pool) -> None:
        while True:
            if link := await pool.newcomer([member.link for member in self.members.values()]):
                index = next(index for index in itertools.count() if index not in self.members)
                self.members[index] = Member(link)
                self.router.welcome(index)
                self._spawn(self._follow(index))

    async def _follow(self, index: int) -> None:
        member, standing = self.members[index], self.router.standings[index]
        cursor: Cursor | None = None
        may_warm = True
        while self.members.get(index) is member:
            settled = len(standing.ended)
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    update = await member.link.next_update(cursor)
            except (UpstreamLost, TimeoutError) as error:
                self._lose(index, member, error)
                may_warm = True
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if self.members.get(index) is not member:
                return
            self._learn(index, update, settled if update.fresh else 0)
            if not member.up:
                if may_warm and not await self._warm(member):
                    may_warm = False  # it may have died; if it answers again, it can serve cold
                    continue
                if cursor or self._pool:
                    log.info("replica %d %s", index, "is back" if cursor else "has joined")
                member.up, member.machine = True, update.machine
                self._changed.set()
            cursor = update.cursor

    async def _warm(self, member: Member) -> bool:
        """False if the call failed."""
        if heads := self.heads.popular():
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(member.link.warm(heads), _WARMING_SECONDS)
            except UpstreamLost:
                return False
        return True

    def _learn(self, index: int, update: Update, settled: int) -> None:
        if update.whole:
            self.router.forget(index)
        self.router.learn(index, Changes(update.added.tolist(), update.removed.tolist()), settled)
        self.router.learn_shared(index, update.shared)
        for level, line in update.lines:
            log.log(level, "replica %d: %s", index, line)

    def _lose(self, index: int, member: Member, error: Exception) -> None:
        if isinstance(error, Departed):
            if self.members.get(index) is member:
                log.info("replica %d has left", index)
                del self.members[index]
                self._gone_at = time.monotonic() + LEAVING_SECONDS
                self.router.forget(index)
            member.up = False
            return
        if member.up:
            log.warning("replica %d is down; Ray Serve will restart it", index)
        member.up = False
        while member.unanswered:
            if not (timeout := member.unanswered.pop()).expired():
                timeout.reschedule(0)
