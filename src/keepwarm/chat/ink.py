"""How client text is written into a template: as it is, or masked and flagged.

A rendering with masks shows which control tokens are the template's own, and its flags show where
each message landed. Both are lone surrogates, which no cleaned text holds, so none can be forged.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

FLAG = "\udbf7"  # on either side of a label
_FIRST_MASK = 0xDA00
_SURROGATE = re.compile("[\ud800-\udfff]")


def clean(text: str) -> str:
    """Lone surrogates have no UTF-8 form."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return _SURROGATE.sub("\ufffd", text)
    return text


def flag(label: str = "") -> str:
    return FLAG + label + FLAG


class Masks:
    """Hides each character of client text at which a control token could begin.

    Hiding whole spellings would not do: templates join fields, and cut words out of them.
    """

    def __init__(self, controls: Iterable[str], source: str) -> None:
        spellings = sorted(controls)
        prefixes = {spelling[:end] for spelling in spellings for end in range(1, len(spelling) + 1)}
        # Templates look for tags such as </think> in the content, so those stay legible.
        self.tags = tuple(
            tag
            for tag in sorted(set(re.findall(r"<[^\s<>'\"]+>|\[[^\s\[\]'\"]+\]", source)))
            if tag not in prefixes and not tag.startswith(tuple(spellings))
        )
        self._masks = []
        for number, first in enumerate(sorted({spelling[0] for spelling in spellings})):
            if first.isalnum() or first.isspace():  # too common to hide everywhere
                rule = f"(?={_any_rest(first, spellings)})"
            else:
                rule = f"(?!{_any_rest(first, self.tags)})"
            self._masks.append((first, re.compile(re.escape(first) + rule), chr(_FIRST_MASK + number)))
        # A template that writes '</' + name + '>' begins a spelling, which a name could finish.
        begun = prefixes.intersection(re.findall(r"(?=([^\w\s'\"{%][^\s'\"{%]*)['\"{%])", source))
        self._endings = tuple(
            {
                spelling[len(start) :]
                for start in begun
                for spelling in spellings
                if spelling.startswith(start)
            }
            - {""}
        )
        self._partial_endings = {ending[:end] for ending in self._endings for end in range(1, len(ending))}

    def hide(self, text: str) -> str:
        if self._endings:
            core = text.strip()
            if core in self._partial_endings or core.startswith(self._endings):
                text = text.replace(core, flag() + core, 1)
        for first, pattern, mask in self._masks:
            if first in text:
                text = pattern.sub(mask, text)
        return text

    def reveal(self, text: str) -> str:
        for first, _, mask in self._masks:
            text = text.replace(mask, first)
        return text

    def unescape(self, text: str) -> str:
        """Printing a dict, or ASCII-only JSON, spells a surrogate out."""
        if "\\ud" in text:
            for character in (FLAG, *(mask for _, _, mask in self._masks)):
                text = text.replace(f"\\u{ord(character):x}", character)
        return text


def _any_rest(first: str, words: Iterable[str]) -> str:
    return "|".join(re.escape(word[1:]) for word in words if word[0] == first) or "(?!)"


Flags = Mapping[str, list[tuple[int, str]]]  # for a field's name: offsets in it, in order, with their labels


class Ink:
    def __init__(self, masks: Masks | None = None, flags: Flags | None = None) -> None:
        self._masks, self._flags = masks, flags or {}

    def with_flag(self, field: str, offset: int, label: str) -> "Ink":
        return Ink(self._masks, {**self._flags, field: [*self._flags.get(field, ()), (offset, label)]})

    def text(self, text: str, field: str = "") -> str:
        text = clean(text)
        if self._masks is None and field not in self._flags:
            return text
        hidden = self._masks.hide(text) if self._masks else text
        added = len(hidden) - len(text)  # a flag at the start, or nothing
        for offset, label in reversed(self._flags.get(field, ())):
            hidden = hidden[: offset + added] + flag(label) + hidden[offset + added :]
        return hidden

    def value(self, value: Any, *, sort: bool = False) -> Any:
        """A copy of JSON data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict | Mapping):
            keys = sorted(value) if sort else value
            return {self.value(key): self.value(value[key], sort=sort) for key in keys}
        if isinstance(value, list | tuple):
            return [self.value(item, sort=sort) for item in value]
        return value
