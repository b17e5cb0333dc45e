"""Carrying out a plan: putting its state in a slot, without waiting for the disk."""

import contextlib
import logging
from collections import deque

from keepwarm.cache.lease import Lease
from keepwarm.cache.node import Blob
from keepwarm.cache.offer import RemoteBlob
from keepwarm.cache.rewinding import Load, Rewinding
from keepwarm.cache.sequences import Sequences, State
from keepwarm.cache.slots.fetch import Fetcher
from keepwarm.cache.slots.save import Saver
from keepwarm.cache.tiers.eviction import Eviction, WritesPending
from keepwarm.cache.tiers.tiers import Tiers
from keepwarm.cache.work import Work
from keepwarm.errors import EngineFailure, PoolFull
from keepwarm.settings import MIB
from keepwarm.store.record import Damaged, Unreadable

log = logging.getLogger(__name__)

_READS, _READ_BYTES = 4, 64 * MIB  # reading runs ahead of loading by the larger of the two


class PlanFailed(Exception):
    """The slot is sound, but the request needs another plan, which starts no deeper than `limit`."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit


class Restorer:
    def __init__(self, sequences: Sequences, rewinding: Rewinding, tiers: Tiers, saver: Saver) -> None:
        self._sequences, self._rewinding, self._tiers, self._saver = sequences, rewinding, tiers, saver
        self._fetcher = Fetcher(tiers)

    def begin(self, lease: Lease) -> None:
        """Give the slot what the engine already has. Nothing is loaded yet."""
        plan, slot, query = lease.plan, lease.slot, lease.query
        lease.loads, lease.reads, lease.sources = deque(plan.loads), {}, plan.sources()
        self._sequences.expect(slot.id, query.prompt.tokens)
        if plan.extends:
            return
        donor = plan.donor or slot
        try:
            if plan.cuts:
                self._sequences.cut(slot.id, plan.kept)
            else:
                self._sequences.keep_rows(slot.id, donor.id, plan.kept)
        except EngineFailure as error:
            log.warning("resident state could not be reused: %s", error)
            self._saver.wipe(slot)
            raise PlanFailed(0) from error
        slot.runs, slot.live = plan.runs(), not plan.loads
        self._saver.replace(slot, query.namespace, query.prompt.tokens[: plan.kept])

    def proceed(self, lease: Lease) -> Work:
        """Load one more blob, if it has arrived. Done once the slot stands at the plan's position."""
        if lease.loads:
            self._read_ahead(lease)
            self._fetcher.read_ahead(lease)
            load = lease.loads[0]
            if (state := self._state(lease, load.blob)) is None:
                if self._tiers.disk and self._tiers.disk.has_stalled_read:
                    lease.account.undelivered = max(lease.account.undelivered, lease.plan.position)
                    raise PlanFailed(_before(load))
                return Work.WAITING
            self._load(lease, load, state)
            lease.loads.popleft()
        if lease.loads:
            return Work.MORE
        self._settle(lease)
        lease.slot.tokens += lease.query.prompt.tokens[lease.position : lease.plan.position]
        lease.slot.live = True
        self._saver.sync(lease.slot)
        return Work.DONE

    def abandon(self, lease: Lease) -> None:
        """Take out the rows of a restore, or of an image's span, that will not be finished."""
        if not (lease.loads or lease.begun):
            return
        self.stop_reading(lease)
        lease.loads.clear()
        lease.begun = 0
        try:
            self._sequences.keep_rows(lease.slot.id, lease.slot.id, lease.position)
        except EngineFailure:
            self._saver.wipe(lease.slot)
        lease.slot.live = self._rewinding.is_whole(lease.position)

    def stop_reading(self, lease: Lease) -> None:
        self._fetcher.stop(lease)

    def _settle(self, lease: Lease) -> None:
        try:
            self._sequences.settle(lease.slot.id)
        except EngineFailure as error:
            log.warning("restored state was refused, and will be computed again: %s", error)
            self._saver.wipe(lease.slot)
            raise PlanFailed(0) from error

    def _read_ahead(self, lease: Lease) -> None:
        if not self._tiers.disk or self._tiers.disk.has_stalled_read:
            return
        ahead = sum(blob.size for blob in lease.reads)
        for blob, _, _ in lease.loads:
            if blob.state is None and blob.key and blob not in lease.reads:
                # The next load is always read: it may have left RAM after later ones filled the window.
                is_next = blob is lease.loads[0].blob
                if not is_next and len(lease.reads) >= _READS and ahead + blob.size > _READ_BYTES:
                    return
                lease.reads[blob] = self._tiers.disk.read(blob)
                ahead += blob.size

    def _state(self, lease: Lease, blob: Blob) -> State | None:
        if isinstance(blob, RemoteBlob):
            try:
                return self._fetcher.state(lease, blob)
            except Unreadable as error:
                raise PlanFailed from error
        read = lease.reads.get(blob)
        if not blob.nodes or (not read and blob.state is None and not blob.key):
            raise PlanFailed
        if not read:
            return blob.state
        if not read.done():
            return None
        try:
            state = lease.reads.pop(blob).result()
        except Unreadable as error:
            lease.account.damaged = max(
                lease.account.damaged, lease.plan.position if isinstance(error, Damaged) else 0
            )
            self._tiers.lose(blob)
            raise PlanFailed from error
        with contextlib.suppress(WritesPending):  # the disk still has it
            if blob.state is None and Eviction(self._tiers, blob).make_cheaply():
                self._tiers.add(blob, state)
        return state

    def _load(self, lease: Lease, load: Load, state: State) -> None:
        slot = lease.slot
        try:
            if load.blob.is_checkpoint:
                self._sequences.load_checkpoint(slot.id, state)
            else:
                self._sequences.load_rows(slot.id, state, load.start, load.end)
        except EngineFailure as error:
            # The engine keeps what it had loaded, and would decode from it without complaint.
            self._saver.wipe(slot)
            if isinstance(error, PoolFull):
                raise PlanFailed(_before(load)) from error
            log.warning("saved state was refused, and will be computed again: %s", error)
            lease.account.damaged = max(lease.account.damaged, lease.plan.position)
            self._tiers.lose(load.blob)
            raise PlanFailed from error


def _before(load: Load) -> int:
    """The deepest start that does not need this load."""
    return load.end - 1 if load.blob.is_checkpoint else load.start
