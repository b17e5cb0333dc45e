"""One conversation in each protocol's spelling, and ways to read each one's reply."""

import json
import random

CHAT, MESSAGES, RESPONSES = PROTOCOLS = "/v1/chat/completions", "/v1/messages", "/v1/responses"
GENERATING = (*PROTOCOLS, "/v1/completions", "/completion")
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = {
    CHAT: [
        {"type": "function", "function": {"name": "read", "description": "Read", "parameters": PATH_SCHEMA}}
    ],
    MESSAGES: [{"name": "read", "description": "Read", "input_schema": PATH_SCHEMA}],
    RESPONSES: [{"type": "function", "name": "read", "description": "Read", "parameters": PATH_SCHEMA}],
}
WORDS = ["build", "test", "file", "cache", "token", "slot", "state", "model", "server", "error", "value"]


def words(count):
    """Text that no other request has begun with."""
    return " ".join(_random.choices(WORDS, k=count))


_random = random.Random(0)


def saying(text, thought="Hm."):
    """A grammar that makes the model think, then say the text."""
    before, after = (json.dumps(part, ensure_ascii=False) for part in (f"{thought}\n", f"\n\n{text}"))
    return f"root ::= {before} </think> {after}"


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def asking(route, text, **fields):
    """The smallest body for a generating route."""
    if route == RESPONSES:
        body = {"input": text}
    elif route in PROTOCOLS:
        body = {"messages": [{"role": "user", "content": text}]}
    else:
        body = {"prompt": text}
    return {**body, "max_tokens": 2, "temperature": 0, **fields}


def tool_loop(route, system):
    """Instructions, a question, a thought with a remark and a call, and the call's result."""
    question, arguments = {"role": "user", "content": "Open it."}, '{"path": "a.txt"}'
    if route == CHAT:
        call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": arguments}}
        reply = {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "1", "content": "empty"}
        body = {"messages": [{"role": "developer", "content": system}, question, reply, result]}
    elif route == MESSAGES:
        blocks = [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "text", "text": "On it."},
            {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a.txt"}},
        ]
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": "empty"}],
        }
        body = {"system": system, "messages": [question, {"role": "assistant", "content": blocks}, result]}
    else:
        items = [
            question,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
            {"type": "function_call", "call_id": "1", "name": "read", "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": "empty"},
        ]
        body = {"instructions": system, "input": items}
    return {**body, "tools": TOOLS[route], "max_tokens": 2}


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def send(server, route, body, **options):
    """The reply; of a stream, the object that holds its totals."""
    response = server.client.post(route, json=body, **options)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    objects = [event.get("response", event) for event in events(response.text.splitlines())]
    (totals,) = [item for item in objects if "timings" in item]
    return totals


def counts(route, reply):
    """Prompt tokens that were cached, and evaluated, by the protocol's own fields."""
    usage = reply.get("usage")
    if route == "/completion":
        return reply["timings"]["cache_n"], reply["tokens_evaluated"] - reply["timings"]["cache_n"]
    if route == MESSAGES:
        return usage["cache_read_input_tokens"], usage["input_tokens"] + usage["cache_creation_input_tokens"]
    side = "input" if route == RESPONSES else "prompt"
    cached = usage[f"{side}_tokens_details"]["cached_tokens"]
    return cached, usage[f"{side}_tokens"] - cached
