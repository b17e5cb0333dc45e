"""Reading a plan's remote state, ahead of its loading as far as RAM's budget has room."""

from concurrent.futures import Future

from keepwarm.cache.lease import Lease
from keepwarm.cache.offer import RemoteBlob
from keepwarm.cache.sequences import State
from keepwarm.cache.tiers.tiers import Tiers
from keepwarm.settings import MIB
from keepwarm.store.record import Damaged, Unreadable

_AHEAD_BYTES = 256 * MIB


class Fetcher:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._borrowed: dict[Future[State], int] = {}  # the bytes of RAM's budget that each read has

    def read_ahead(self, lease: Lease) -> None:
        """The next load is read even if RAM is full, since it passes straight on to the engine."""
        for blob in _remote_loads(lease):
            if blob in lease.reads:
                continue
            if not (has_room := self._has_room(blob.size)) and blob is not lease.loads[0].blob:
                return
            lease.reads[blob] = read = blob.read()
            if has_room and self._tiers.lend(blob.size):
                self._borrowed[read] = blob.size

    def state(self, lease: Lease, blob: RemoteBlob) -> State | None:
        """None if it has not arrived. Raises Unreadable if it will not, or not in time."""
        account, offer = lease.account, lease.query.offer
        assert offer
        if not lease.reads[blob].done():
            if offer.is_late(
                sum(each.size for each in _remote_loads(lease) if not _has_arrived(lease, each))
            ):
                account.too_slow = offer.position
                raise Unreadable
            return None
        try:
            return self._take(lease, blob).result()
        except Damaged:
            account.damaged = max(account.damaged, offer.position)
            raise

    def stop(self, lease: Lease) -> None:
        for blob in [blob for blob in lease.reads if isinstance(blob, RemoteBlob)]:
            self._take(lease, blob).cancel()

    def _has_room(self, size: int) -> bool:
        """Nothing is evicted for a read."""
        ram = self._tiers.ram
        free = ram.limit - ram.used - self._tiers.leaving
        return size <= min(free, _AHEAD_BYTES - sum(self._borrowed.values()))

    def _take(self, lease: Lease, blob: RemoteBlob) -> Future[State]:
        read = lease.reads.pop(blob)
        self._tiers.take_back(self._borrowed.pop(read, 0))
        return read


def _remote_loads(lease: Lease) -> list[RemoteBlob]:
    return [load.blob for load in lease.loads if isinstance(load.blob, RemoteBlob)]


def _has_arrived(lease: Lease, blob: RemoteBlob) -> bool:
    return blob in lease.reads and lease.reads[blob].done()
