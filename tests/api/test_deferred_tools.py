"""Tools that a client loads in mid-conversation, as Claude Code's ToolSearch does."""

import json

from keepwarm.api.body import parse
from keepwarm.api.protocols.messages import MessagesBody
from tests.api.support import MESSAGES, TOOLS, counts, saying, send, words, xml_call

SCHEMA = {"type": "object", "properties": {"seconds": {"type": "integer"}}, "required": ["seconds"]}
WAIT = {"name": "wait", "description": "Wait", "input_schema": SCHEMA, "defer_loading": True}


def loading(*names):
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": references}]},
    ]


def test_loading_a_tool_keeps_the_cache_and_makes_it_callable(server):
    question = {"role": "user", "content": words(100)}
    before = send(server, MESSAGES, {"messages": [question], "tools": TOOLS[MESSAGES], "max_tokens": 1})
    body = {"messages": [question, *loading("wait")], "tools": [WAIT, *TOOLS[MESSAGES]], "max_tokens": 200}
    after = send(server, MESSAGES, body | {"grammar": saying(xml_call("wait", seconds=5))})
    assert counts(MESSAGES, after)[0] > sum(counts(MESSAGES, before)) - 8
    assert after["content"][-1]["input"] == {"seconds": 5}


def test_only_the_first_reference_declares_a_tool():
    body = {"messages": loading("wait", "wait", "gone"), "tools": [WAIT]}
    conversation = parse(MessagesBody, json.dumps(body).encode()).to_conversation()
    declared = {"description": "Wait", "name": "wait", "parameters": SCHEMA}
    assert not conversation.tools
    assert conversation.messages[-1].content.splitlines() == [
        f"<function>{json.dumps(function)}</function>"
        for function in (declared, {"name": "wait"}, {"name": "gone"})
    ]
