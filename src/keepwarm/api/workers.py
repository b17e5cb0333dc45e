"""The threads that parse, render and tokenise, so that the event loop is not held up."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Receive

from keepwarm.api import body
from keepwarm.cancellation import Cancelled, run_until
from keepwarm.errors import ShuttingDown
from keepwarm.settings import MIB

log = logging.getLogger(__name__)

T = TypeVar("T")

# The most bytes of input that each pool takes, and its threads. Work queues only behind work of its own size.
# Large work gets few threads, since each takes a share of the GIL and much memory.
_POOLS = {64 * 1024: 8, MIB: 4, math.inf: 2}


class Workers:
    """For the event loop's thread."""

    def __init__(self) -> None:
        self._pools = {most: ThreadPoolExecutor(threads, "prepare") for most, threads in _POOLS.items()}
        self._unfinished: set[Event] = set()
        self._closed = False

    async def read(self, request: Request, work: Callable[[bytes], T]) -> T:
        """Reads the request's body and gives it to `work`. Raises `Cancelled` if the client leaves first."""
        data = await body.read(request)
        return await unless_gone(request, self.run(len(data), lambda: work(data)))

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is about the bytes that `work` reads. Cancelling the caller stops the work."""
        cancelled = Event()
        try:
            if not self._closed:
                return await asyncio.wrap_future(self._submit(size, work, cancelled))
        except Cancelled:
            pass  # the caller still waits, so it was `close` that stopped the work
        finally:
            cancelled.set()
        raise ShuttingDown("the server is shutting down")

    def run_here(self, work: Callable[[], T]) -> T:
        """For work that is too brief for a thread. It too must not use a model that has been freed."""
        if self._closed:
            raise ShuttingDown("the server is shutting down")
        return work()

    def start(self, size: int, work: Callable[[], None]) -> None:
        """For work whose result nobody waits for."""
        if not self._closed:
            self._submit(size, work, Event()).add_done_callback(_log_failure)

    def close(self) -> None:
        """Stops all work and waits for it, so that the model can then be freed."""
        self._closed = True
        for cancelled in self._unfinished.copy():
            cancelled.set()
        for pool in self._pools.values():
            pool.shutdown()

    def _submit(self, size: int, work: Callable[[], T], cancelled: Event) -> Future[T]:
        pool = next(pool for most, pool in self._pools.items() if size <= most)
        self._unfinished.add(cancelled)
        future = pool.submit(run_until, cancelled, work)
        future.add_done_callback(lambda _: self._unfinished.discard(cancelled))
        return future


def _log_failure(future: Future[None]) -> None:
    if (error := future.exception()) and not isinstance(error, Cancelled):
        log.error("work in the background failed unexpectedly", exc_info=error)


def workers_of(request: Request) -> Workers:
    workers: Workers = request.app.state.workers
    return workers


async def unless_gone(request: Request, work: Coroutine[None, None, T]) -> T:
    """Cancels the work and raises `Cancelled` if the client leaves first. The body must have been read."""
    result, left = asyncio.create_task(work), asyncio.create_task(hang_up(request.receive))
    try:
        await asyncio.wait((result, left), return_when=asyncio.FIRST_COMPLETED)
        if left.done():
            raise Cancelled
        return result.result()
    finally:
        left.cancel()
        result.cancel()


async def hang_up(receive: Receive) -> None:
    """Returns when the client has closed its connection."""
    while (await receive())["type"] != "http.disconnect":
        pass
