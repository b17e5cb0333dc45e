"""Moving sequence state in and out of the engine.

Rows belong to one token each and can be cut anywhere. A checkpoint is the rest of the state (a sliding
window, or recurrent state), and is valid at one position only.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

from keepwarm.engine.context import Chunk, Context
from keepwarm.prompt import as_tokens

HEADER = 8  # every blob starts with a magic number and a sequence id


class Snapshots:
    """The way that works on every architecture: each checkpoint is the whole sequence."""

    kind = "snapshots"
    has_rows = False
    has_checkpoints = True
    _partial = False

    def __init__(self, context: Context) -> None:
        self._context = context
        self.count = context.sequences
        # Recurrent state has a fixed size, whatever the length of the sequence.
        self.cells = None if llama_cpp.llama_model_is_recurrent(context.model.pointer) else context.size

    def clear(self, sequence: int) -> None:
        self._context.remove(sequence)

    def checkpoint_size(self, sequence: int) -> int:
        return self._context.state_size(sequence, partial=self._partial)

    def checkpoint(self, sequence: int) -> memoryview:
        return self._context.get(sequence, partial=self._partial)

    def load_checkpoint(self, sequence: int, state: bytes | memoryview) -> None:
        self._context.put(sequence, state, partial=self._partial)

    def keep_rows(self, sequence: int, donor: int, length: int) -> None:
        self.clear(sequence)

    def rows_size(self, sequence: int, start: int, end: int) -> int:
        return 0

    def rows(self, sequence: int, start: int, end: int) -> memoryview:
        return memoryview(b"")

    def load_rows(self, sequence: int, state: bytes | memoryview, start: int, end: int) -> None:
        """There are no rows to load."""


class Ranges(Snapshots):
    """Rows by range, apart from checkpoints, so that prompts share what they have in common."""

    _partial = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        scratch = context.scratch
        self._blank = bytes(context.get(scratch, partial=True))
        context.decode([Chunk(scratch, 0, as_tokens([0]), False)])
        self.has_rows = context.state_size(scratch) > context.state_size(scratch, partial=True)
        self.has_checkpoints = len(self._blank) > HEADER
        # A blank drops recurrent state but not a window, which only another window replaces.
        windowed = self.has_checkpoints and context.model.window > 0
        self._eraser = context.get(scratch, partial=True) if windowed else self._blank
        context.remove(scratch)
        if not self.has_checkpoints:
            self.kind = "dense"
        elif not self.has_rows:
            self.kind = "recurrent"
        else:
            self.kind = (
                "hybrid" if llama_cpp.llama_model_is_hybrid(context.model.pointer) else "sliding-window"
            )

    def keep_rows(self, sequence: int, donor: int, length: int) -> None:
        """Leave `sequence` with the donor's first rows, shared, and no state that a checkpoint would give."""
        context = self._context
        length = length if self.has_rows else 0
        if donor != sequence or not length:
            context.remove(sequence)  # a copy would merge with what is there
        if not length:
            return
        if donor != sequence:
            context.copy(donor, sequence)
        if self.has_checkpoints:
            # A shared window is never recycled, and recurrent state refuses to be cut.
            context.put(sequence, self._eraser, partial=True)
        context.remove(sequence, length)

    def rows_size(self, sequence: int, start: int, end: int) -> int:
        with self._isolated(sequence, start, end) as scratch:
            whole = self._context.state_size(scratch)
            return whole - self._context.state_size(scratch, partial=True) + len(self._blank)

    def rows(self, sequence: int, start: int, end: int) -> memoryview:
        with self._isolated(sequence, start, end) as scratch:
            state = self._context.get(scratch)
            partial = self._context.state_size(scratch, partial=True)
        if partial == len(self._blank):
            return state
        return memoryview(b"".join((state[: len(state) - partial + HEADER], self._blank[HEADER:])))

    def load_rows(self, sequence: int, state: bytes | memoryview, start: int, end: int) -> None:
        """Add part of a segment. The whole of it needs room in the pool while it loads."""
        context = self._context
        try:
            context.put(context.scratch, state)
            context.copy(context.scratch, sequence, start, end)
        finally:
            context.remove(context.scratch)

    @contextmanager
    def _isolated(self, sequence: int, start: int, end: int) -> Iterator[int]:
        context = self._context
        try:
            context.copy(sequence, context.scratch, start, end)
            if self.has_checkpoints:
                context.put(context.scratch, self._blank, partial=True)  # a copy brings the recurrent state
            yield context.scratch
        finally:
            context.remove(context.scratch)
