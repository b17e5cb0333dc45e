"""Constraints through the real server. The weights are random, so only the grammar gives a reply sense."""

import json

import jsonschema
import pytest

from tests.support.server import serve

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("rain", "sun")]


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model("hybrid")) as server:
        yield server


def ask(server, **fields):
    # Left alone, the model would never close its reasoning.
    [close] = server.client.post("/tokenize", json={"content": "</think>"}).json()["tokens"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 600}
    bias = {} if "chat_template_kwargs" in fields else {"logit_bias": {close: 100}}
    return server.client.post("/v1/chat/completions", json={**body, **bias, **fields})


@pytest.mark.parametrize("switches", [{}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_named_tool_is_called_once_with_valid_arguments(server, switches):
    choice = {"type": "function", "function": {"name": "sun"}}
    [reply] = ask(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **switches).json()[
        "choices"
    ]
    [call] = reply["message"]["tool_calls"]
    assert (reply["finish_reason"], call["function"]["name"]) == ("tool_calls", "sun")
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_an_answer_fits_its_schema(server):
    format = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    [reply] = ask(server, response_format=format).json()["choices"]
    assert reply["finish_reason"] == "stop"
    jsonschema.validate(json.loads(reply["message"]["content"]), SCHEMA)


def test_a_bad_schema_is_a_400(server):
    format = {"type": "json_schema", "json_schema": {"name": "trip", "schema": {"type": "text"}}}
    response = ask(server, response_format=format)
    assert response.status_code == 400 and "text" in response.json()["error"]["message"]
