"""The only way into the cache. For one thread, which it never makes wait for the disk or the network.

A request is planned, given a lease on a slot, prepared, advanced batch by batch, and closed.

Invariants:
- a slot's tokens are exactly those whose state the engine holds for it, less an unfinished image's span;
- no node, and so no state, begins or ends inside such a span;
- every node's rows are in RAM, on disk or in a slot, and every leaf is in a slot or can be restored;
- RAM, pending writes included, and the disk stay within their budgets;
- what a waiting or running request will restore from is held, and never evicted.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from keepwarm.cache.lease import Lease
from keepwarm.cache.misses.account import Account
from keepwarm.cache.misses.history import History
from keepwarm.cache.node import Blob
from keepwarm.cache.observer import Observer, Observers
from keepwarm.cache.outcome import Outcome
from keepwarm.cache.plan import Plan, Planner, Query
from keepwarm.cache.policy.pinning import Pinning
from keepwarm.cache.policy.protection import Protection
from keepwarm.cache.policy.retention import Retention, Visit
from keepwarm.cache.rewinding import rewinding_of
from keepwarm.cache.sequences import Sequences
from keepwarm.cache.slots.pool import Pool, keeps_state, peak
from keepwarm.cache.slots.restore import PlanFailed, Restorer
from keepwarm.cache.slots.save import Saver
from keepwarm.cache.slots.slot import Footprint, cells_used
from keepwarm.cache.tiers.eviction import WritesPending
from keepwarm.cache.tiers.tiers import Tiers
from keepwarm.cache.usage import CacheUsage
from keepwarm.cache.work import Work
from keepwarm.cells import edge_before
from keepwarm.prompt import Tokens, common_prefix
from keepwarm.settings import CacheSettings
from keepwarm.store.record import Store

FLUSH_SECONDS = 2.0  # of rest before a flush: a checkpoint superseded sooner never reaches the disk

Claim = list[Blob]


class PrefixCache:
    def __init__(
        self,
        sequences: Sequences,
        settings: CacheSettings,
        clock: Callable[[], float],
        store: Store | None = None,
        ends_line: Callable[[int], bool] = lambda token: False,
        wake: Callable[[], None] = lambda: None,
        observer: Observer | None = None,
    ) -> None:
        """`wake` is called, from another thread, when the disk has read or written something."""
        self._ends_line, self._observer = ends_line, Observers([observer] if observer else [])
        self._enabled, self._batch = settings.ram != 0, sequences.batch
        self.rewinding = rewinding_of(sequences)
        self._tiers = tiers = Tiers(settings, self.rewinding, clock, store, wake)
        self._protection = Protection(tiers, clock, settings.max_shared_prefixes)
        self._retention = Retention(tiers, self._protection, clock)
        self._history = History()
        self._saver = Saver(sequences, self.rewinding, tiers)
        self.tree, self.slots = tiers.tree, self._saver.slots  # others may only read these
        self._pool = Pool(sequences, self._saver)
        self._planner = Planner(self.rewinding, sequences, settings, self.slots)
        self._restorer = Restorer(sequences, self.rewinding, tiers, self._saver)
        self.pins = Pinning(tiers, self._protection, self.rewinding, self.slots)
        self._leases: list[Lease] = []

    def add_observer(self, observer: Observer) -> None:
        self._observer.all.append(observer)

    # Questions. Nothing changes.

    def plan(self, query: Query) -> Plan:
        """What a request would restore now."""
        return self._planner.plan(query, self.tree.match(query.namespace, query.prompt.tokens))

    def preview(self, query: Query) -> Outcome:
        """How a request would fare now, if every load succeeded."""
        match = self.tree.match(query.namespace, query.prompt.tokens)
        plan = self._planner.plan(query, match)
        account = Account.open(self._history, query, match, plan.matched, self._enabled)
        return account.settle(plan, plan.sources())

    def has_room(self, query: Query, plan: Plan) -> bool:
        """Whether a slot is free, and the pool can take this request beside those that are running."""
        return self._pool.has_room(query, plan)

    def at_risk(self, query: Query, plan: Plan) -> list[tuple[str, Tokens]]:
        """The namespace and tokens of each prompt that this request may displace, and is stored nowhere."""
        return [(slot.namespace, slot.tokens) for slot in self._pool.endangered(query, plan)]

    def usage(self) -> CacheUsage:
        """It reads a few numbers, so any thread may ask."""
        cells = cells_used(Footprint(slot.runs, len(slot.tokens)) for slot in self.slots)
        return CacheUsage(cells, *self._tiers.usage(), self._tiers.evicted_bytes)

    # A waiting request

    def claim(self, query: Query, plan: Plan) -> Claim:
        """Keep what the request will restore from, until the claim is released."""
        path = self.tree.match(query.namespace, query.prompt.tokens[: plan.position]).path
        rows = dict.fromkeys(node.rows for node in path if node.rows)
        return self._tiers.hold([*rows, *(load.blob for load in plan.loads if load.blob.is_checkpoint)])

    def release(self, claim: Claim) -> None:
        self._tiers.release(claim)

    def share(self, lease: Lease, query: Query) -> int:
        """Have a prefill leave a point that `query` can start from. Returns it, or 0 for none."""
        ours, theirs = lease.query.prompt.tokens, query.prompt.tokens
        if not query.reuse or query.namespace != lease.query.namespace:
            return 0
        start = max(lease.position, lease.plan.position)
        shared = min(common_prefix(ours, theirs), edge_before(theirs, len(theirs) - 1))
        if shared > start and not self.rewinding.starts_anywhere:
            shared = lease.placement.add_fork(shared, start) if self._enabled else 0
        return shared if shared > lease.position else 0

    def make_way(self, query: Query) -> Work:
        """Copy out a piece of what opening this request would displace, so that `open` is quick."""
        try:
            slots = self._pool.displaced(query, self.plan(query))
            return Work.MORE if any(map(self._saver.save_displaced, slots)) else Work.DONE
        except WritesPending:
            self._tiers.note_waiting()
            return Work.WAITING

    # A running request

    def open(self, query: Query) -> Lease:
        """Take a slot. Call `prepare` whenever the lease is not ready."""
        self._protection.sweep()
        tokens = query.prompt.tokens
        match = self.tree.match(query.namespace, tokens)
        plan = self._planner.plan(query, match)
        self._planner.explain(query, match, plan)
        account = Account.open(self._history, query, match, plan.matched, self._enabled)
        asked = 0 if query.anticipated else query.prompt.opener
        placement = self.rewinding.placement(query.prompt, self._ends_line)
        visit = Visit(
            query.prompt, asked, account.seen, account.last_turn > 0, placement.places, query.asked_at
        )
        lease = Lease(query, self._pool.choose(query, plan), plan, visit, account, placement)
        if self._enabled and not query.anticipated:
            placement.add_landmarks()
            lease.fork = match.length if match.length < len(tokens) and match.branches() else 0
        self._observer.opened(lease)
        self._leases.append(lease)
        lease.slot.busy = True
        try:
            self._begin(lease)
            if not query.anticipated:
                self._saver.wipe_saved()
        except BaseException:
            self.fail(lease)
            raise
        return lease

    def prepare(self, lease: Lease) -> Work:
        """Do a piece of the restore, or take a checkpoint that had to wait. A failed load is planned anew."""
        if not lease.restored:
            try:
                if (work := self._restorer.proceed(lease)) is not Work.DONE:
                    return work
            except PlanFailed as failure:
                self._replan(lease, failure.limit)
                return Work.MORE
            self._start(lease)
        elif lease.owes_checkpoint:
            self._checkpoint(lease)
        return Work.DONE if lease.ready else Work.WAITING

    def advance(self, lease: Lease, tokens: Tokens) -> None:
        """Record evaluated tokens that the engine keeps. A prompt's must not pass `lease.next_stop`."""
        lease.advance(tokens)
        if not lease.begun and lease.placement.is_due(lease.position):
            self._checkpoint(lease)

    def close(self, lease: Lease, *, parked: bool = False) -> None:
        """Leave the slot idle, its state intact. A parked request will ask for all of it again."""
        self._restorer.abandon(lease)
        if parked:
            lease.visit = replace(lease.visit, asked=lease.position)
        self._visit(lease)
        if not lease.query.anticipated:
            opener = lease.query.prompt.opener
            tokens = lease.slot.tokens[:opener]
            self._history.remember(lease.query.namespace, tokens, whole=lease.position >= opener)
        self._observer.ended(lease, "parked" if parked else "done")
        self._end(lease)

    def note_answered(self, query: Query) -> None:
        """A request's reply called no tool, so a next turn will have to wait for a person."""
        match = self.tree.match(query.namespace, query.prompt.tokens[: query.prompt.opener])
        self._retention.note_answered([node for node in match.path if node.end <= match.length])
        self._observer.answered(query)

    def fail(self, lease: Lease) -> None:
        """End a lease whose sequence can no longer be trusted."""
        self._observer.ended(lease, "failed")
        self._saver.wipe(lease.slot)
        self._end(lease)

    def vacate(self) -> bool:
        """Free the pool of the idle slot that was used longest ago. False if there is none."""
        if slot := next(iter(self._pool.idle()), None):
            self._saver.save(slot)
            self._saver.wipe(slot)
        return slot is not None

    def reset(self) -> None:
        """Empty and free every slot, after a failure that may have left any of them wrong."""
        for lease in self._leases[:]:
            self._end(lease)
        for slot in self.slots:
            self._saver.wipe(slot)

    # Upkeep

    def poll(self) -> None:
        """Take in what the disk has finished."""
        self._tiers.poll()

    def lend_ram(self, size: int) -> bool:
        """Give part of RAM's budget to another use, until it is returned. False if it cannot be had now."""
        return self._tiers.lend(size)

    def return_ram(self, size: int) -> None:
        self._tiers.take_back(size)

    def include_running(self) -> None:
        """Have `save_some` copy out what running requests have evaluated so far, too."""
        for lease in self._leases:
            if lease.restored:
                self._visit(lease)
                lease.slot.saved = 0

    def save_some(self) -> Work:
        """Copy one more piece out of the engine. Done once all that fits is out."""
        try:
            work = Work.MORE if any(map(self._saver.save_some, self.slots)) else Work.DONE
        except WritesPending:
            work = Work.WAITING
        self._observer.saved(everything=work is Work.DONE)
        return work

    def flush(self) -> bool:
        """Start writing what a next turn would start from. False if the disk takes no writes just now."""
        return self._tiers.flush()

    def clear(self, chosen: Callable[[str], bool]) -> Iterator[None]:
        """Forget the chosen namespaces, except for what running requests have in the engine.

        Other calls may be made at each yield. What they add is removed at the end, with no pause.
        """
        yield from self._clear(chosen)
        for _ in self._clear(chosen):
            pass

    def shut_down(self) -> Iterator[None]:
        """Start writing to disk all that is worth keeping. It yields whenever it must wait for the disk."""
        if not self._tiers.begin_shutdown():
            return
        for slot in self._pool.idle():
            while slot.tokens:
                try:
                    if not self._saver.save_displaced(slot):
                        self._saver.wipe(slot)
                except WritesPending:
                    yield
        self._tiers.write_everything()

    def _clear(self, chosen: Callable[[str], bool]) -> Iterator[None]:
        for slot in self.slots:
            if not slot.busy and chosen(slot.namespace):
                self._saver.wipe(slot)
        for namespace in filter(chosen, {*self.tree.roots, *self._history.tree.roots}):
            yield from self._history.clear(namespace)
            yield from self._tiers.clear(namespace)

    def _begin(self, lease: Lease) -> None:
        plan, slot = lease.plan, lease.slot
        lease.held = self._tiers.hold([load.blob for load in plan.loads])
        if not keeps_state(lease.query, plan, slot):
            self._saver.save(slot)
        slot.restart_saving()
        slot.reserved = peak(lease.query, plan)
        try:
            self._restorer.begin(lease)
        except PlanFailed as failure:
            return self._replan(lease, failure.limit)
        while not self._pool.holds(self.slots) and self.vacate():
            pass

    def _replan(self, lease: Lease, limit: int | None) -> None:
        self._restorer.abandon(lease)
        self._tiers.release(lease.held)
        match = self.tree.match(lease.query.namespace, lease.query.prompt.tokens)
        limit = lease.plan.position if limit is None else limit
        # The slot is taken, so an idle one cannot simply go on: it can only lend its rows.
        lease.plan = self._planner.own_plan(lease.query, match, limit, may_extend=False)
        self._begin(lease)

    def _start(self, lease: Lease) -> None:
        """Settle the account of a finished restore, and place the checkpoints that depend on it."""
        plan, placement = lease.plan, lease.placement
        source = [blob for blob in lease.held if blob.is_checkpoint]
        held, lease.held = lease.held, self._tiers.hold(source)
        self._tiers.release(held)
        lease.restored, placement.last = True, plan.position
        if self._enabled:
            self._place(lease)
        lease.outcome = lease.account.settle(plan, lease.sources)
        self._visit(lease)
        if placement.is_due(plan.position):
            self._checkpoint(lease)

    def _place(self, lease: Lease) -> None:
        placement, account, start = lease.placement, lease.account, lease.plan.position
        if lease.fork >= start:
            placement.add_fork(lease.fork, start)
        placement.expect_edits(start, self._batch)
        if account.earlier and lease.query.is_awaited:
            placement.expect_repeat(account.seen, account.earlier, start)

    def _checkpoint(self, lease: Lease) -> None:
        self._visit(lease)
        essential = lease.position == lease.query.prompt.opener and lease.query.is_awaited
        try:
            self._saver.checkpoint(lease.slot, essential=essential, source=next(iter(lease.held), None))
            lease.owes_checkpoint, lease.placement.last = False, lease.position
        except WritesPending:
            if lease.position > len(lease.query.prompt.tokens):  # a stream does not wait for the disk
                lease.placement.last = lease.position
                return
            self._tiers.note_waiting()
            lease.owes_checkpoint = True

    def _visit(self, lease: Lease) -> None:
        self._saver.sync(lease.slot)
        if lease.slot.node:
            self._retention.visit(lease.slot.node, lease.visit)

    def _end(self, lease: Lease) -> None:
        self._restorer.stop_reading(lease)
        self._tiers.release(lease.held)
        lease.slot.busy, lease.slot.reserved = False, 0
        lease.slot.restart_saving()
        self._leases.remove(lease)
