"""Where in its turn the model stands when it starts to generate."""

from dataclasses import dataclass

from keepwarm.chat.conversation import Conversation
from keepwarm.chat.reply.syntax import Reasoning, ReplyFormat


@dataclass(frozen=True)
class Opening:
    inside: Reasoning | None = None  # the reasoning block that is open
    reasoned: bool = False  # a block is already closed
    framed: bool = False  # the content's opening markup is already written
    text: str = ""  # what the open block, or else the content, holds so far


def read_opening(format: ReplyFormat, conversation: Conversation, opener: str) -> Opening:
    markup, content, meant = opener, "", False
    last = conversation.messages[-1] if conversation.messages else None
    if last and last.role == "assistant" and not last.tool_calls and (written := last.content.strip()):
        # A marker in the middle of continued content is only text; one at its start is meant.
        meant = any(written.startswith(block.open) for block in format.reasoning)
        if not meant:
            at = opener.rfind(written)
            markup, content = (opener[:at], opener[at:]) if at >= 0 else (opener, last.content)
    framed = bool(format.frame.open) and format.frame.open in markup
    for block in format.reasoning:
        _, opened, rest = markup.rpartition(block.open)
        close = next((close for close in block.closes if close in rest), None)
        if close and (opened or not block.anywhere):
            after = rest.rpartition(format.frame.open if framed else close)[2]
            return Opening(None, True, framed, after.lstrip() if meant else content)
        if opened:
            return Opening(block, text=(rest + content).lstrip())
    return Opening(None, False, framed, content)
