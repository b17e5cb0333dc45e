"""The fewest tokens that a call could evaluate. It reads the request itself, without the server's help."""

import json
from itertools import takewhile

# What Qwen3.5's template puts around one result, and before the reply. A user's message has less.
AROUND = "<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n"
OPENER = "<|im_start|>assistant\n<think>\n"
_FROM_MODEL = ("reasoning", "function_call", "custom_tool_call")


def news(body):
    """The text of each result and message that follows the model's last reply."""
    entries = reversed(body.get("messages") or body["input"])
    fresh = reversed(list(takewhile(_is_from_client, entries)))
    return [text for entry in fresh for text in _texts(entry, body.get("tools", ()))]


def has_replies(body):
    """Some clients ask for a summary in one message, which quotes the history."""
    return not all(map(_is_from_client, body.get("messages") or body["input"]))


def sizes(server, texts):
    """The tokens of the texts, and of their framing."""

    def count(text):
        return len(server.client.post("/tokenize", json={"content": text}).json()["tokens"])

    own = sum(count(text.strip()) for text in texts)
    return own, count("".join(AROUND.format(text.strip()) for text in texts) + OPENER) - own


def _is_from_client(entry):
    return entry.get("role") != "assistant" and entry.get("type") not in _FROM_MODEL


def _texts(entry, tools):
    content = entry.get("content", entry.get("output")) or ""
    if isinstance(content, str):
        return [content]
    results = [text for part in content if part["type"] == "tool_result" for text in _texts(part, tools)]
    said = [part["text"] for part in content if "text" in part]
    said += [_declaration(part["tool_name"], tools) for part in content if part["type"] == "tool_reference"]
    has_picture = any("image" in part["type"] for part in content)  # alone, it still has its framing
    return results + (["\n".join(said)] if said or has_picture else [])


def _declaration(name, tools):
    """In the form that Claude Code's ToolSearch tells the model to expect."""
    (tool,) = [tool for tool in tools if tool["name"] == name]
    function = {"description": tool["description"], "name": name, "parameters": tool["input_schema"]}
    return f"<function>{json.dumps(function, ensure_ascii=False)}</function>"
