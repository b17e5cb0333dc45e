"""The remote tier, as the rest of a server uses it. All its I/O runs on a thread of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from keepwarm.cache.offer import Offer
from keepwarm.cache.plan import Query
from keepwarm.remote.bucket import ObjectBucket, Unreachable
from keepwarm.remote.catalogue import Catalogue
from keepwarm.remote.download import Downloads
from keepwarm.remote.link import Link
from keepwarm.remote.offers import offer_of
from keepwarm.remote.stored import Stored
from keepwarm.remote.upkeep import NotCleared
from keepwarm.remote.uploads import Uploads
from keepwarm.remote.witnesses import Witnesses
from keepwarm.settings import RemoteSettings
from keepwarm.store.record import Store

log = logging.getLogger(__name__)

T = TypeVar("T")

_START_SECONDS = 3.0
_PROBE_SECONDS, _PROBE_SECONDS_WHEN_DOWN = 30.0, 5.0
_SILENT_SECONDS = 10.0  # a mount that hangs can block the thread itself, where no time limit works


class RemoteUsage(NamedTuple):
    up: bool
    used: int  # at the last sweep, plus what this server has sent since
    budget: int
    uploaded: int
    downloaded: int
    pending: int  # prompts that are not yet uploaded
    rate: float | None  # of reading, in bytes a second


class Remote:
    def __init__(
        self, settings: RemoteSettings, identity: bytes, witnesses: Witnesses, disk: Store | None, pace: float
    ) -> None:
        """`pace` is what a token took to evaluate at start-up, for until requests have measured it."""
        assert settings.url
        self.link, self.first_pace = Link(settings.url), pace
        self._settings, self._witnesses, self._bucket = settings, witnesses, ObjectBucket(settings.url)
        self._catalogue = Catalogue(self._bucket, identity, witnesses.maker, witnesses.trusted)
        self._downloads = Downloads(self._bucket, self.link)
        self._uploads = Uploads(settings, self._bucket, self._catalogue, self.link, disk)
        self._loop = asyncio.new_event_loop()
        self._answered, self._settled = threading.Event(), threading.Event()

    def start(self, wake: Callable[[], None]) -> None:
        """If the store answers soon, this waits until other makers' witnesses have been tried.

        `wake` is called, from the tier's thread, when an offer or a piece has arrived.
        """
        self._wake = wake
        threading.Thread(target=self._run, name="keepwarm-remote", daemon=True).start()
        self._submit(self._watch()).add_done_callback(_log_failure)
        self._uploading = self._submit(self._uploads.run())
        self._uploading.add_done_callback(_log_failure)
        if not self._answered.wait(_START_SECONDS):
            self.link.failed("it did not answer in time")
        while self.link.is_up and not self._settled.wait(0.1):
            pass

    def find(self, query: Query, beyond: int) -> Future[Offer | None]:
        """What the store has past `beyond`, and before the prompt's last token."""

        async def find() -> Offer | None:
            try:
                found = await self._catalogue.find(query.namespace, query.prompt.tokens[:-1], beyond)
            except Unreachable as error:
                self.link.failed(error)
                return None
            if not found:
                return None
            return offer_of(found, lambda piece: self._fetch(self._downloads.read(found, piece)))

        (answer := self._fetch(find())).add_done_callback(_log_failure)
        return answer

    def upload(self, stored: Stored) -> None:
        self._loop.call_soon_threadsafe(self._uploads.add, stored)

    def on_published(self, listener: Callable[[Stored], None]) -> None:
        """It is called on the tier's thread, once the store has a prompt's state."""
        self._uploads.on_published = listener

    async def erase(self, chosen: Callable[[str], bool]) -> None:
        """Remove the chosen namespaces from the store. Raises NotCleared."""
        if not await asyncio.to_thread(self._is_awake):
            raise NotCleared("it did not answer in time")
        await asyncio.wrap_future(self._submit(self._uploads.erase(chosen)))

    def usage(self) -> RemoteUsage:
        link, uploads = self.link, self._uploads
        used, pending = uploads.swept.size + uploads.unswept, len(uploads.waiting) + uploads.busy.locked()
        rate = link.rate(settled=False)
        return RemoteUsage(
            link.is_up, used, self._settings.size, link.uploaded, link.downloaded, pending, rate
        )

    def close(self) -> None:
        """Finish the uploads, for as long as the store takes them."""
        self._loop.call_soon_threadsafe(self._uploads.finish)
        while wait([self._uploading], 0.1).not_done and self._is_awake():
            pass
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _fetch(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        (future := self._submit(work)).add_done_callback(lambda _: self._wake())
        return future

    def _is_awake(self) -> bool:
        return not wait([self._submit(asyncio.sleep(0))], _SILENT_SECONDS).not_done

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left at the end
            runner.get_loop().run_forever()

    async def _watch(self) -> None:
        """One small request now and then tells whether the store is up, how far off, and who else uses it."""
        while True:
            began = time.monotonic()
            try:
                listed = await self._bucket.first_page(self._witnesses.folder)
            except Unreachable as error:
                self.link.failed(error)
                self._answered.set()
            else:
                self.link.answered(time.monotonic() - began)
                self._answered.set()
                with suppress(Unreachable):  # it is tried again next time
                    await self._witnesses.settle(
                        self._bucket, listed, time.time() - self._settings.expiry / 2
                    )
            finally:
                self._settled.set()
            await asyncio.sleep(_PROBE_SECONDS_WHEN_DOWN)
            while self.link.is_up and time.monotonic() < began + _PROBE_SECONDS:
                await asyncio.sleep(_PROBE_SECONDS_WHEN_DOWN)


def _log_failure(work: Future[Any]) -> None:
    if not work.cancelled() and work.exception():
        log.error("remote cache: internal error", exc_info=work.exception())
