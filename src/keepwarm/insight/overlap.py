"""How much of an earlier prompt comes back after the point where a new one leaves it.

A full diff of two long prompts would take seconds. A fixed number of searches takes a millisecond or two.
"""

from typing import NamedTuple

import numpy as np

from keepwarm.prompt import Tokens, common_prefix

WINDOW = 12  # tokens; a run this long seldom recurs by chance
_SMALLEST_WINDOW = 4
_SAMPLES = 16
_CANDIDATES = 8


class Overlap(NamedTuple):
    share: float = 0.0  # of the samples of the earlier tokens that recur
    reach: int = 0  # where the last of them ends in the new tokens
    ending: int = 0  # how many of the earlier tokens' last stand unbroken before `reach`


def overlap(earlier: Tokens, later: Tokens) -> Overlap:
    window = max(min(WINDOW, len(earlier) // 3), _SMALLEST_WINDOW)
    if len(earlier) <= window:
        return Overlap()
    text, last = later.tobytes(), len(earlier) - window
    starts = sorted({1 + (last - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)})
    ends = [end for start in starts if (end := _end_of(earlier[start : start + window], text))]
    ending, reach = _best_ending(earlier, later, text, window)
    return Overlap(len(ends) / len(starts), reach or max(ends, default=0), ending)


def count(token: int, tokens: Tokens) -> int:
    return int(np.count_nonzero(np.frombuffer(tokens, np.intc) == token))


def _best_ending(earlier: Tokens, later: Tokens, text: bytes, window: int) -> tuple[int, int]:
    """Tool results often end alike, so a longer ending is looked for first, and then in a few places."""
    backwards = earlier[::-1]
    for length in (window * 16, window * 4, window):
        ends: list[int] = []
        while length < len(earlier) and len(ends) < _CANDIDATES:
            if not (end := _end_of(earlier[-length:], text, ends[-1] if ends else 0)):
                break
            ends.append(end)
        if ends:
            return max((common_prefix(backwards, later[end - 1 :: -1]), end) for end in ends)
    return 0, 0


def _end_of(run: Tokens, text: bytes, start: int = 0) -> int:
    """Where the run first ends, or 0 if it is not there."""
    found = text.find(run.tobytes(), start * run.itemsize)
    return found // run.itemsize + len(run) if found >= 0 and not found % run.itemsize else 0
