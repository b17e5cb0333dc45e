"""Results that were computed from clients' text, kept apart for each namespace.

Whatever remembers client text between requests must do it here. In a table that namespaces shared, a quick
reply would show that another client had sent the same text, and /cache/clear would not remove it.
"""

import gc
import marshal
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from blake3 import blake3

CAPACITY_BYTES = 32 * 2**20  # for each kind, so that cheap results never push out the tokens
_ENTRY_BYTES = 400  # the table's own cost


class _Entry(NamedTuple):
    key: Hashable
    value: Any
    size: int


class Memos:
    """All namespaces share the budget, and the least recently used entry goes first. Safe on any thread."""

    def __init__(self, capacity: int = CAPACITY_BYTES) -> None:
        self._used = Counter[str]()
        self._capacity = capacity
        # By kind, then by namespace and hash: a key may be slow to hash and compare, which needs no lock.
        self._tables = defaultdict[str, OrderedDict[tuple[str, int], _Entry]](OrderedDict)
        self._open: WeakValueDictionary[str, Memo] = WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            return self._used.total()

    def of(self, namespace: str) -> "Memo":
        """A request holds on to the result: after a clear it stores nothing, so cleared text stays gone."""
        with self._lock:
            return self._open.setdefault(namespace, Memo(self, namespace))

    def clear(self, chosen: Callable[[str], bool]) -> None:
        with self._lock:
            for namespace in list(filter(chosen, self._open)):
                self._open.pop(namespace, None)
            for kind, table in self._tables.items():
                for place in [place for place in table if chosen(place[0])]:
                    self._used[kind] -= table.pop(place).size

    def _get(self, memo: "Memo", kind: str, key: Hashable) -> Any:
        place = (memo.namespace, hash(key))
        with self._lock:
            if (entry := self._tables[kind].get(place)) is None:
                return None
            self._tables[kind].move_to_end(place)
        return entry.value if entry.key == key else None

    def _put(self, memo: "Memo", kind: str, entry: _Entry) -> None:
        place = (memo.namespace, hash(entry.key))
        with self._lock:
            if self._open.get(memo.namespace) is not memo or entry.size > self._capacity:
                return
            table = self._tables[kind]
            if replaced := table.pop(place, None):
                self._used[kind] -= replaced.size
            table[place] = entry
            self._used[kind] += entry.size
            while self._used[kind] > self._capacity:
                self._used[kind] -= table.popitem(last=False)[1].size


class Memo:
    """One namespace's entries. Each user of it names its own `kind`, so that their keys cannot collide."""

    def __init__(self, memos: Memos, namespace: str) -> None:
        self._memos, self.namespace = memos, namespace

    def get(self, kind: str, key: Hashable) -> Any:
        """None if there is no such entry."""
        return self._memos._get(self, kind, key)

    def put(self, kind: str, key: Hashable, value: Any, size: int) -> None:
        """`size` is the bytes of the key and the value."""
        self._memos._put(self, kind, _Entry(key, value, size + _ENTRY_BYTES))


class Run(tuple[Any, ...]):
    """Messages as a key. Hashing each takes far longer than finding that they are the same objects."""

    def __hash__(self) -> int:
        return hash((self[0], self[len(self) // 2], self[-1]))


def fingerprint(data: Any) -> bytes:
    """A key that tells 1 from 1.0 and from true, and one order of keys from another.

    Raises ValueError for anything but Python's plain data.
    """
    return blake3(marshal.dumps(data, 2)).digest()  # later versions also record what is shared


def footprint(*objects: Any) -> int:
    """About the bytes that the objects hold. They must have no cycle; what they share counts each time."""
    size, level = 0, list(objects)
    while level:
        size += sum(map(sys.getsizeof, level))
        level = [part for part in gc.get_referents(*level) if not isinstance(part, type)]
    return size


NO_MEMO = Memos(capacity=0).of("")  # for text that belongs to no namespace: it remembers nothing
