"""Where checkpoints go. Each one splits a batch, so there are few."""

from collections.abc import Callable, Iterable

from keepwarm.prompt import Prompt, Tokens

STRIDE_TOKENS = 8192  # the longest stretch of prefill without one
NEAR_TOKENS = 32  # evaluating this many again costs less than another checkpoint
_LINE_TOKENS = 64


def landmarks(prompt: Prompt) -> set[int]:
    """The positions that the prompt's own structure calls for."""
    places = {prompt.opener, *prompt.heads, *(marker.position for marker in prompt.markers)}
    return places | {prompt.last_user} if prompt.last_user else places


def fork_place(tokens: Tokens, fork: int, places: Iterable[int], ends_line: Callable[[int], bool]) -> int:
    """Where to keep a checkpoint for prompts that part at `fork`: one of `places`, if that is near.

    Otherwise it is the start of the line, since a clock's digits will change further left later.
    """
    starts = range(fork, max(fork - _LINE_TOKENS, 0), -1)
    line = next((position for position in starts if ends_line(tokens[position - 1])), fork)
    return max((place for place in places if line - NEAR_TOKENS < place <= fork), default=line)
