"""The fewest tokens that a call could evaluate. It reads the request itself, without the server's help."""

from itertools import takewhile

# What Qwen3.5's template puts around one result, and before the reply. A user's message has less.
AROUND = "<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n"
OPENER = "<|im_start|>assistant\n<think>\n"
_FROM_MODEL = ("reasoning", "function_call", "custom_tool_call")


def news(body):
    """The text of each result and message that follows the model's last reply."""
    entries = reversed(body.get("messages") or body["input"])
    return [text for entry in reversed(list(takewhile(_is_from_client, entries))) for text in _texts(entry)]


def sizes(server, texts):
    """The tokens of the texts, and of their framing."""

    def count(text):
        return len(server.client.post("/tokenize", json={"content": text}).json()["tokens"])

    own = sum(count(text.strip()) for text in texts)
    return own, count("".join(AROUND.format(text.strip()) for text in texts) + OPENER) - own


def _is_from_client(entry):
    return entry.get("role") != "assistant" and entry.get("type") not in _FROM_MODEL


def _texts(entry):
    content = entry.get("content", entry.get("output", ""))
    if isinstance(content, str):
        return [content]
    results = [text for part in content if part["type"] == "tool_result" for text in _texts(part)]
    said = [part["text"] for part in content if "text" in part]
    return results + (["\n".join(said)] if said else [])
