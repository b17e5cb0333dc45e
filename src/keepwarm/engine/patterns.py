"""A regular expression for a set of words."""

import re
from collections.abc import Iterable
from itertools import groupby


def longest_of(words: Iterable[str]) -> str:
    """Matches the longest word. It is shaped as a trie: some vocabularies have thousands of controls."""
    ordered = sorted(set(words))
    if len(ordered) <= 1:
        return re.escape(ordered[0]) if ordered else "(?!)"
    if (first := ordered[0][:1]) == ordered[-1][:1]:
        return re.escape(first) + longest_of(word[1:] for word in ordered)
    branches = [longest_of(group) for _, group in groupby(ordered, key=lambda word: word[:1])]
    return f"(?:{'|'.join(reversed(branches))})"  # the empty word last
