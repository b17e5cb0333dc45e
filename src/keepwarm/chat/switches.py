"""The variables that steer a template: thinking, effort and the client's own."""

from typing import Any

from keepwarm.chat.conversation import Conversation
from keepwarm.chat.template import Template
from keepwarm.errors import InvalidRequest

RESERVED = frozenset(
    {
        "messages",
        "tools",
        "add_generation_prompt",
        "bos_token",
        "eos_token",
        "raise_exception",
        "strftime_now",
    }
)


def switches(conversation: Conversation, template: Template) -> dict[str, Any]:
    if reserved := RESERVED.intersection(conversation.template_kwargs):
        raise InvalidRequest(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
    thinking, effort = conversation.thinking, conversation.reasoning_effort
    if thinking is None and effort is not None:
        thinking = effort != "none"
    found: dict[str, Any] = {}
    if thinking is not None:
        found |= {"enable_thinking": thinking, "thinking": thinking}
    if effort not in (None, "none"):
        found["reasoning_effort"] = effort
    return found | dict(conversation.template_kwargs)
