"""What a cache can restore, as a set of marks that hold no text.

A mark is a 64-bit hash of a namespace and a prefix. It is a sum over the prefix's tokens, so a node's marks
follow from its parent's, and a prompt's come from one pass. Marks only steer: a collision costs a miss.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from keepwarm.cache.node import Node
from keepwarm.cache.prefix_cache import PrefixCache
from keepwarm.prompt import Tokens

GRAIN_TOKENS = 256  # rows can be restored up to any position; one in this many is marked

Marks = NDArray[np.uint64]


def prefix_marks(namespace: str, tokens: Tokens, start: int = 0, above: int = 0) -> Marks:
    """The mark of each prefix that ends in `tokens`, which follow `start` tokens whose mark is `above`."""
    terms = np.arange(start, start + len(tokens), dtype=np.uint64)
    scratch = np.empty_like(terms)  # fresh memory costs more than the arithmetic
    terms <<= np.uint64(32)
    terms |= np.frombuffer(tokens, np.uint32)
    terms ^= np.uint64(xxhash.xxh3_64_intdigest(namespace.encode("utf-8", "surrogatepass")))
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
        terms *= np.uint64(multiplier)
        terms ^= np.right_shift(terms, np.uint64(31), out=scratch)
    terms[:1] += np.uint64(above)
    return np.cumsum(terms, out=scratch)


def at_grain(marks: Marks, start: int = 0) -> list[int]:
    chosen: list[int] = marks[GRAIN_TOKENS - 1 - start % GRAIN_TOKENS :: GRAIN_TOKENS].tolist()
    return chosen


class Changes(NamedTuple):
    added: list[int]
    removed: list[int]


class _Entry(NamedTuple):
    end: int  # the mark of the node's end, restorable or not
    marks: tuple[int, ...]


class Summary:
    """For the cache's own thread. An update looks only at the nodes that changed."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._tree = cache, cache.storage.tree
        self._entries: dict[Node, _Entry] = {}
        self._counts = Counter[int]()  # after a split, two nodes can vouch for one mark
        self._tips: set[Node] = set()
        self._tree.changed = set(self._tree.nodes())

    def update(self) -> Changes:
        """What has changed since the last call; all there is, the first time."""
        tips = {slot.node for slot in self._cache.slots if slot.node and slot.live and not slot.busy}
        changed = (self._tree.changed or set()) | (tips ^ self._tips)
        self._tips, self._tree.changed = tips, set()
        shift = Counter[int]()
        for node in changed:
            if old := self._entries.pop(node, None):
                shift.subtract(old.marks)
        for node in changed:
            for unknown in self._unknown_path(node):
                entry = self._entries[unknown] = self._describe(unknown)
                shift.update(entry.marks)
        return self._apply(shift)

    def _unknown_path(self, node: Node) -> list[Node]:
        path = []
        while node.parent and node not in self._entries and node.attached:
            path.append(node)
            node = node.parent
        return path[::-1]

    def _describe(self, node: Node) -> _Entry:
        above = self._entries[node.parent].end if node.parent and node.start else 0
        marks = prefix_marks(node.namespace, node.tokens, node.start, above)
        end = int(marks[-1])
        if not self._cache.storage.needs_checkpoints:
            return _Entry(end, (*at_grain(marks, node.start), end))
        return _Entry(end, (end,) if node.checkpoint or node in self._tips else ())

    def _apply(self, shift: Counter[int]) -> Changes:
        changes = Changes([], [])
        for mark, step in shift.items():
            before = self._counts.pop(mark, 0)
            if after := before + step:
                self._counts[mark] = after
            if bool(before) != bool(after):
                (changes.added if after else changes.removed).append(mark)
        return changes
