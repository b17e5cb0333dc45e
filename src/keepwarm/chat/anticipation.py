"""The conversation that a client will send next, as far as it can be known."""

from dataclasses import replace

from keepwarm.chat.conversation import Conversation, Message

_UNKNOWN = "unknown"


def next_conversation(conversation: Conversation, reply: Message) -> Conversation:
    """The reply, then a stand-in for each tool result or for the user's message."""
    if not _returns_reasoning(conversation, reply):
        reply = replace(reply, reasoning="")
    results = [Message("tool", _UNKNOWN, tool_call_id=call.id) for call in reply.tool_calls]
    coming = results or [Message("user", _UNKNOWN)]
    return replace(conversation, messages=(*conversation.messages, reply, *coming))


def _returns_reasoning(conversation: Conversation, reply: Message) -> bool:
    earlier = [message for message in conversation.messages if message.role == "assistant"]
    # Some clients return the reasoning of tool calls and not that of answers.
    alike = [message for message in earlier if bool(message.tool_calls) == bool(reply.tool_calls)]
    if earlier:
        return any(message.reasoning for message in alike or earlier)
    # No evidence. Agents, which bring tools, return reasoning; chat scripts keep only the answer.
    return bool(conversation.tools)
