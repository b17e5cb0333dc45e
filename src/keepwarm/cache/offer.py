"""State that other machines have shared. It is in no tree: it goes straight into a slot."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from keepwarm.cache.node import Blob
from keepwarm.cache.sequences import State


class RemoteBlob(Blob):
    __slots__ = ("read",)

    def __init__(self, start: int, end: int, size: int, read: Callable[[], Future[State]]) -> None:
        """`read` resolves to the verified state, or raises Unreadable. Cancelling it stops the transfer."""
        super().__init__([], start, end, size)
        self.read = read


@dataclass(frozen=True)
class Offer:
    """All that it takes to restore one position of a request's prompt."""

    position: int
    rows: list[RemoteBlob]  # in order. Each is used up to the next one's start, and the last up to `position`
    checkpoint: RemoteBlob | None
    pays: bool = True  # False: evaluating is sooner
    is_late: Callable[[int], bool] = lambda size: False  # whether that is so by now, with `size` bytes to go
