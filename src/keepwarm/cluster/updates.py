"""What a replica reports to the ingress: how its summary has changed, its uploads and its log."""

import asyncio
import logging
import secrets
import socket
from array import array
from collections import deque

from keepwarm.cluster.link import Cursor, Update
from keepwarm.remote.stored import Stored
from keepwarm.routing.shared import Shared, load_cost, shared_digests
from keepwarm.routing.summary import Changes
from keepwarm.runtime.service import Service

PERIOD_SECONDS = 1.0
_VERSIONS = 64  # an ingress that is further behind gets the whole summary
_LINES, _UPLOADS = 10_000, 256


class LogLines(logging.Handler):
    """Keeps the log for the ingress to print, so that it is in one place."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[int, str]] = deque(maxlen=_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class Updates:
    """For the event loop."""

    def __init__(self, service: Service, lines: LogLines) -> None:
        self._service, self._lines = service, lines
        self._cursor = Cursor(secrets.token_hex(8), 0)
        self._digests: set[int] = set()
        self._versions: deque[Changes] = deque(maxlen=_VERSIONS)
        self._updating: asyncio.Task[None] | None = None
        self._uploaded = deque[Stored](maxlen=_UPLOADS)
        self._last_upload: Stored | None = None
        if service.remote:
            service.remote.on_published(self._uploaded.append)

    async def update(self) -> None:
        changes = await self._service.cache.summary_changes()
        self._digests.update(changes.added)
        self._digests.difference_update(changes.removed)
        self._versions.append(changes)
        self._cursor = self._cursor._replace(version=self._cursor.version + 1)

    async def since(self, cursor: Cursor | None) -> Update:
        """Every call but the first waits for a period before it answers.

        So the ingress has a call open, and learns at once when the replica dies.
        """
        if cursor and cursor.run_id == self._cursor.run_id:
            await asyncio.sleep(PERIOD_SECONDS)
        else:
            cursor = None
        fresh = await self._try_update()
        behind = self._cursor.version - cursor.version if cursor else _VERSIONS + 1
        whole = behind > len(self._versions)
        added, removed = (self._digests, set[int]()) if whole else self._net_change(behind)
        digests = array("Q", added), array("Q", removed)
        machine = socket.gethostname()
        return Update(self._cursor, machine, whole, fresh, *digests, self._lines.take(), self._shared())

    def _shared(self) -> Shared:
        digests = []
        while self._uploaded:
            self._last_upload = self._uploaded.popleft()
            digests += shared_digests(self._last_upload)
        if not ((remote := self._service.remote) and self._last_upload):
            return Shared(digests)
        pace = self._service.statistics.seconds_per_token
        return Shared(
            digests, load_cost(self._last_upload, remote.link.rate(), pace) if remote.link.is_up else 1
        )

    async def _try_update(self) -> bool:
        """False if the engine's thread is too busy to answer: a long batch must not look like a death."""
        if self._updating and not self._updating.done():
            return False
        self._updating = asyncio.create_task(self.update())
        done, _ = await asyncio.wait([self._updating], timeout=PERIOD_SECONDS)
        return bool(done)

    def _net_change(self, versions: int) -> tuple[set[int], set[int]]:
        flipped: set[int] = set()
        for changes in list(self._versions)[len(self._versions) - versions :]:
            flipped ^= {*changes.added, *changes.removed}
        return flipped & self._digests, flipped - self._digests
