"""The channel from the engine's thread to one request's task on the event loop."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

from keepwarm.errors import KeepwarmError
from keepwarm.scheduler.request import Event, Finished, Progress, Token

# Tokens that come faster than this are sent together: each wake-up of the loop takes a core from the engine.
# It takes it for longer when there are several streams to write, so those rest twice as long.
_REST_SECONDS = 0.05


class Stream:
    """The engine never waits for a reader: events pile up here, at most a context's worth."""

    def __init__(
        self, stream: bool, wake_engine: Callable[[], None], has_company: Callable[[], bool]
    ) -> None:
        self.cancelled = False
        self.progress: Progress | None = None  # the latest
        self.progressed = 0.0  # and when it was sent
        self._stream, self._wake_engine, self._has_company = stream, wake_engine, has_company
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._error: KeepwarmError | None = None
        self.ended = self._resting = False
        self._ready = asyncio.Event()

    @property
    def failed(self) -> bool:
        return self._error is not None

    async def take(self) -> list[Event]:
        """The events since the last call. The last of all is Finished, unless the request fails."""
        while True:
            error = self._error  # read first, so that no event sent before it is missed
            if self._events and self._is_due():
                events = [self._events.popleft() for _ in range(len(self._events))]
                if isinstance(events[-1], Token):
                    self._rest()
                return events
            if error:
                raise error
            await self._ready.wait()
            self._ready.clear()

    def cancel(self) -> None:
        if not self.ended and not self.cancelled:
            self.cancelled = True
            self._wake_engine()

    def send(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress, self.progressed = event, time.monotonic()
        self._events.append(event)
        self.ended = isinstance(event, Finished)
        if self._is_due():
            self._signal()

    def fail(self, error: KeepwarmError) -> None:
        self._error, self.ended = error, True
        self._signal()

    def _is_due(self) -> bool:
        return self.ended or (self._stream and not self._resting)

    def _rest(self) -> None:
        """All streams rest until the same tick, so that one wake-up serves them."""
        self._resting = True
        period = _REST_SECONDS * (2 if self._has_company() else 1)
        self._loop.call_at((round(self._loop.time() / period) + 1) * period, self._stop_resting)

    def _stop_resting(self) -> None:
        self._resting = False
        self._ready.set()

    def _signal(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is listening
            self._loop.call_soon_threadsafe(self._ready.set)
