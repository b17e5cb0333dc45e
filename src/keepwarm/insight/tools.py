"""How a list of tools changed, read from two renderings of it, whatever the template."""

import re
from itertools import islice
from typing import Literal, NamedTuple

from keepwarm.insight.excerpt import shared_length

_LEADS = (12, 6)  # characters that a template writes before each tool's name
_TRIES = 4


class ToolChange(NamedTuple):
    kind: Literal["tools_reordered", "tool_added", "tool_removed", "tool_edited"]
    tool: str
    familiar: bool  # whether the two lists are mostly the same tools


def compare_tools(was: str, now: str, names: list[str]) -> ToolChange | None:
    """`names` are the tools in `now`. None if the texts part before any tool, or show no names."""
    if not (declaration := _declaration(now, names)):
        return None
    cut = shared_length(was, now)
    old, new = _declared(was, declaration), _declared(now, declaration)
    familiar = 2 * len(old.keys() & new.keys()) >= max(len(old), len(new))
    reached = [name for name, (start, _) in new.items() if start <= cut]
    for (before, old_span), (after, new_span) in zip(old.items(), new.items(), strict=False):
        if before != after:
            if after not in old:
                return ToolChange("tool_added", after, familiar)
            if before not in new:
                return ToolChange("tool_removed", before, familiar)
            return ToolChange("tools_reordered", after, familiar)
        last = after == next(reversed(new)) or before == next(reversed(old))
        if reached[-1:] == [after] and cut < min(old_span[1], new_span[1]):
            if last and len(old) != len(new):
                break  # one list ends here
            span = slice(new_span[0], min(old_span[1], new_span[1]))
            same_letters = sorted(was[span]) == sorted(now[span])
            return ToolChange("tools_reordered" if same_letters else "tool_edited", after, familiar)
    if len(new) > len(old):
        return ToolChange("tool_added", list(new)[len(old)], familiar)
    return ToolChange("tool_removed", list(old)[len(new)], familiar) if len(old) > len(new) else None


def _declaration(text: str, names: list[str]) -> re.Pattern[str] | None:
    """Descriptions mention other tools, so a name counts only after the text that introduces them all."""
    names = [name for name in names[:_TRIES] if name]
    for length in _LEADS if names else ():
        for match in islice(re.finditer(rf"\b{re.escape(names[0])}\b", text), _TRIES):
            lead = text[max(match.start() - length, 0) : match.start()]
            if lead and all(lead + name in text for name in names):
                return re.compile(re.escape(lead) + r"([\w.:/-]{1,128})")
    return None


def _declared(text: str, declaration: re.Pattern[str]) -> dict[str, tuple[int, int]]:
    """Each tool's stretch of the text, from its name to the next one's introduction."""
    matches = list(declaration.finditer(text))
    ends = [*(match.start() for match in matches[1:]), len(text)]
    spans: dict[str, tuple[int, int]] = {}
    for match, end in zip(matches, ends, strict=False):
        spans.setdefault(match[1], (match.start(1), end))
    return spans
