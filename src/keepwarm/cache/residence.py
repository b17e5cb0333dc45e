"""What the engine's slots hold, and copying it out before it is lost."""

import logging
from collections.abc import Iterator

from keepwarm.cache.node import Blob, Node, Rank
from keepwarm.cache.sequences import Sequences
from keepwarm.cache.slot import Slot
from keepwarm.cache.storage import Storage
from keepwarm.errors import EngineFailure
from keepwarm.prompt import Tokens, as_tokens

log = logging.getLogger(__name__)

SEGMENT_TOKENS = 1024


class Residence:
    def __init__(self, sequences: Sequences, storage: Storage) -> None:
        self._sequences, self._storage = sequences, storage
        self.slots = [Slot(index) for index in range(sequences.count)]

    def sync(self, slot: Slot) -> None:
        """Enter in the tree whatever the slot has gained."""
        if len(slot.tokens) > (slot.node.end if slot.node else 0):
            above = slot.node or self._storage.tree.root(slot.namespace)
            for node in (gained := self._storage.tree.insert(above, slot.tokens[above.end :])):
                node.residents += 1
            slot.node = gained[-1]

    def replace(self, slot: Slot, namespace: str, tokens: Tokens) -> None:
        """Record that the slot holds these tokens now. State that only it held is forgotten."""
        left = slot.node
        slot.namespace, slot.tokens, slot.node = namespace, tokens, None
        self.sync(slot)
        if left:
            for node in (path := left.path()):
                node.residents -= 1
            self._storage.prune(path)

    def wipe(self, slot: Slot) -> None:
        self._sequences.clear(slot.id)
        self.replace(slot, "", as_tokens())
        slot.live, slot.runs = True, []

    def is_saved(self, slot: Slot) -> bool:
        if not slot.node or (self._sequences.has_checkpoints and slot.live and not slot.node.checkpoint):
            return False
        return slot.saved == slot.node.end and all(node.rows for node in slot.node.path())

    def save(self, slot: Slot) -> None:
        """Copy out all that fits of a slot that is about to lose it."""
        slot.saved = None
        while self.save_some(slot, displacing=True):
            pass

    def save_some(self, slot: Slot, *, displacing: bool = False) -> bool:
        """Copy out one more piece of an idle slot. False when nothing is left to do."""
        if not slot.node or slot.saved == slot.node.end:
            return False
        if slot.saved is None:
            slot.saved = 0
            if self._sequences.has_checkpoints and slot.live:
                self.checkpoint(slot)
            return True
        path = slot.node.path()
        run = self._next_run(path, slot.saved)
        # While the engine has the rows, the checkpoints are worth more than a copy of them.
        held = self._storage.hold(
            [kept for node in path if (kept := node.checkpoint) and not kept.superseded]
        )
        saved = bool(run) and self._save_rows(slot, run, displacing)
        self._storage.release(held)
        saved = saved or (bool(run) and displacing and self._save_rows(slot, run, displacing))
        slot.saved = run[-1].end if saved else slot.node.end
        return saved

    def checkpoint(self, slot: Slot, *, essential: bool = False, source: Blob | None = None) -> Blob | None:
        """Keep a checkpoint where the slot stands. An essential one may displace its own ancestors."""
        node = slot.node
        if not node or node.checkpoint:
            return node.checkpoint if node else None
        blob = Blob([node], node.end, node.end, self._sequences.checkpoint_size(slot.id))
        if self._make_room(blob, self.slots) or (essential and self._insist(blob, source)):
            try:
                self._storage.add(blob, self._sequences.checkpoint(slot.id))
            except EngineFailure as error:
                log.warning("a checkpoint was not kept: %s", error)
        return node.checkpoint

    def _make_room(self, blob: Blob, staying: list[Slot]) -> bool:
        """Before RAM loses anything of worth, it gives up its copies of rows that these slots hold."""
        storage = self._storage
        if not storage.is_backed and storage.could_hold(blob) and not storage.ram.is_crowded(blob):
            copies = self._copies(staying, keep=set() if blob.is_checkpoint else set(blob.nodes[0].path()))
            while not storage.make_room(blob, Rank.SPECULATIVE) and (copy := next(copies, None)):
                storage.evict(copy)
        return storage.make_room(blob)

    def _copies(self, slots: list[Slot], keep: set[Node]) -> Iterator[Blob]:
        for slot in slots:
            for node in reversed(slot.node.path() if slot.node else []):
                rows = node.rows
                if node in keep or (rows and rows.worth >= Rank.PROTECTED):
                    break
                if rows and rows in self._storage.ram and rows.nodes[-1] is node and not rows.holds:
                    yield rows

    def _insist(self, blob: Blob, source: Blob | None) -> bool:
        """Give up what a conversation misses least, so that its restore point keeps moving."""
        storage = self._storage
        if not storage.could_hold(blob):
            return False
        path = [node for node in blob.nodes[0].path() if not node.pins]
        own = [node.checkpoint for node in path if node.checkpoint and node.checkpoint is not source]
        middle = [checkpoint for checkpoint in own[1:] if checkpoint.worth < Rank.PROTECTED]
        rows = [node.rows for node in reversed(path) if node.rows and node.rows.nodes[-1].residents]
        last = [*reversed(own), *([source] if source and source.nodes and source.worth < Rank.PINNED else [])]
        for ceiling, victims in ((None, middle), (None, rows), (Rank.PROTECTED, last)):
            if storage.make_room(blob, ceiling):
                return True
            for victim in victims:
                # Only this request may be holding it.
                spoken_for = victim.holds > (victim is source)
                if (
                    victim in storage.ram
                    and not spoken_for
                    and (victim.is_checkpoint or not storage.ram.is_crowded(blob))
                ):
                    storage.evict(victim)
                    if storage.make_room(blob, ceiling):
                        return True
        return False

    def _next_run(self, path: list[Node], start: int) -> list[Node]:
        """The first nodes after `start` that need a segment of their own, and lead somewhere."""
        wanted = len(path)
        while wanted and self._sequences.has_checkpoints and not _leads_somewhere(path, wanted - 1):
            wanted -= 1
        run: list[Node] = []
        for node in path[:wanted]:
            if node.start < start:
                continue
            if not _needs_segment(node, path) or (node.rows and node.rows.nodes[0] not in (node, *run)):
                if run:
                    break
            elif not run and len(node.tokens) > SEGMENT_TOKENS:
                return [node.split(node.start + SEGMENT_TOKENS)]
            elif not run or _joins(run, node):
                run.append(node)
            else:
                break
        return run

    def _save_rows(self, slot: Slot, run: list[Node], displacing: bool) -> bool:
        sequences, start, end = self._sequences, run[0].start, run[-1].end
        try:
            blob = Blob(
                run, start, end, sequences.rows_size(slot.id, start, end) if sequences.has_rows else 0
            )
            if displacing or self._storage.is_backed or blob.worth >= Rank.PROTECTED:
                found = self._make_room(blob, [other for other in self.slots if other is not slot])
            else:
                # Rows that the engine keeps can wait: the next request will show what must not go for them.
                found = self._storage.make_room(blob, Rank.SPECULATIVE)
            if not found:
                return False
            self._storage.add(blob, sequences.rows(slot.id, start, end) if sequences.has_rows else b"")
        except EngineFailure as error:
            log.warning("rows were not kept: %s", error)
            return False
        return True


def _leads_somewhere(path: list[Node], index: int) -> bool:
    """Whether a checkpoint, or another branch, is at the end of this node."""
    return bool(path[index].checkpoint) or len(path[index].children) > (index < len(path) - 1)


def _needs_segment(node: Node, path: list[Node]) -> bool:
    """A path that shares only the start of a segment saves it again, or that would keep the rest alive."""
    if not (rows := node.rows):
        return True
    if rows.holds or node.end > (middle := (rows.start + rows.end) // 2):
        return False
    return not any(other.end > middle and other in path for other in rows.nodes)


def _joins(run: list[Node], node: Node) -> bool:
    """A segment ends wherever eviction may want to cut."""
    last = run[-1]
    alike = (last.standing, last.guards, last.pins, last.rows) == (
        node.standing,
        node.guards,
        node.pins,
        node.rows,
    )
    return alike and not last.checkpoint and node.end - run[0].start <= SEGMENT_TOKENS
