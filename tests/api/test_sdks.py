"""The providers' own SDKs against the real server."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.api.support import CHAT, MESSAGES, PATH_SCHEMA, RESPONSES, TOOLS, saying, words, xml_call
from tests.support.server import serve

CALLS = saying(f"On it.\n\n{xml_call('read', path='é.txt')}\n{xml_call('read', path='b.txt')}")
ARGUMENTS = [{"path": "é.txt"}, {"path": "b.txt"}]
ANSWER = saying("Both are empty 🙂")

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed_or_not
def test_chat_tool_round_trip(openai_client, stream):
    def ask(messages, grammar):
        options = {
            "model": "x",
            "messages": messages,
            "tools": TOOLS[CHAT],
            "extra_body": {"grammar": grammar},
        }
        if not stream:
            return openai_client.chat.completions.create(**options)
        with openai_client.chat.completions.stream(
            **options, stream_options={"include_usage": True}
        ) as events:
            return events.get_final_completion()

    messages = [{"role": "user", "content": words(20)}]
    first = ask(messages, CALLS)
    reply = first.choices[0].message
    assert (first.choices[0].finish_reason, reply.content, reply.reasoning_content) == (
        "tool_calls",
        "On it.",
        "Hm.",
    )
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == ARGUMENTS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "empty"} for call in reply.tool_calls]
    second = ask([*messages, reply, *results], ANSWER)
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == (
        "stop",
        "Both are empty 🙂",
    )
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 8


@streamed_or_not
def test_messages_tool_round_trip(anthropic_client, stream):
    def ask(messages, grammar):
        options = {"model": "x", "max_tokens": 500, "messages": messages, "tools": TOOLS[MESSAGES]}
        if not stream:
            return anthropic_client.beta.messages.create(**options, extra_body={"grammar": grammar})
        with anthropic_client.messages.stream(**options, extra_body={"grammar": grammar}) as events:
            return events.get_final_message()

    messages = [{"role": "user", "content": words(20)}]
    first = ask(messages, CALLS)
    thought, text, *uses = first.content
    assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "On it.")
    assert thought.signature
    assert [use.input for use in uses] == ARGUMENTS
    prompt = anthropic_client.messages.count_tokens(model="x", messages=messages, tools=TOOLS[MESSAGES])
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == prompt.input_tokens
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "empty"} for use in uses]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(messages, ANSWER)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Both are empty 🙂")
    assert second.usage.cache_read_input_tokens >= prompt.input_tokens - 8


def respond(client, stream, items, grammar, tools, **options):
    options |= {"model": "x", "input": items, "tools": tools, "extra_body": {"grammar": grammar}}
    if not stream:
        return client.responses.create(**options)
    with client.responses.stream(**options) as events:
        return events.get_final_response()


@streamed_or_not
def test_responses_tool_round_trip(openai_client, stream):
    items = [{"role": "user", "content": words(20)}]
    first = respond(openai_client, stream, items, CALLS, TOOLS[RESPONSES])
    thought, _, *calls = first.output
    assert (first.status, thought.summary[0].text, first.output_text) == ("completed", "Hm.", "On it.")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "empty"} for call in calls]
    second = respond(openai_client, stream, [*items, *first.output, *results], ANSWER, TOOLS[RESPONSES])
    assert second.output_text == "Both are empty 🙂"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 8


@streamed_or_not
def test_custom_and_namespace_tools_come_back_as_declared(openai_client, stream):
    tools = [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "x"},
        },
        {"type": "namespace", "name": "files", "description": "Files", "tools": TOOLS[RESPONSES]},
        {"type": "web_search"},
    ]
    patch = '*** Begin "Patch"\n+x'
    grammar = saying(f"{xml_call('patch', input=patch)}\n{xml_call('files__read', path='a')}")
    items = [{"role": "user", "content": words(20)}]
    first = respond(openai_client, stream, items, grammar, tools)
    _, custom, nested = first.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (nested.type, nested.namespace, nested.name) == ("function_call", "files", "read")
    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": nested.call_id, "output": "empty"},
    ]
    assert (
        respond(openai_client, stream, [*items, *first.output, *results], ANSWER, tools).status == "completed"
    )


@streamed_or_not
def test_a_response_cut_short_says_so_and_has_its_usage(openai_client, stream):
    response = respond(openai_client, stream, "Hi", ANSWER, [], max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 2


def test_replies_validate_against_the_sdk_types(server):
    fields = {"grammar": CALLS, "max_tokens": 500}
    question = [{"role": "user", "content": "Hi"}]
    for route, body, whole, event in [
        (
            CHAT,
            {"messages": question},
            openai.types.chat.ChatCompletion,
            openai.types.chat.ChatCompletionChunk,
        ),
        (MESSAGES, {"messages": question}, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (
            RESPONSES,
            {"input": "Hi"},
            openai.types.responses.Response,
            openai.types.responses.ResponseStreamEvent,
        ),
    ]:
        body |= {"tools": TOOLS[route], **fields}
        whole.model_validate_json(server.client.post(route, json=body).text)
        lines = server.client.post(route, json=body | {"stream": True}).text.splitlines()
        frames = [line[6:] for line in lines if line.startswith("data: {") and '"ping"' not in line]
        assert len([*map(pydantic.TypeAdapter(event).validate_json, frames)]) > 5


def test_a_named_tool_is_called_with_arguments_that_fit(openai_client):
    schema = PATH_SCHEMA | {"properties": {"path": {"enum": ["a", "b"]}}, "additionalProperties": False}
    reply = openai_client.chat.completions.create(
        model="x",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[
            {"type": "function", "function": {"name": name, "parameters": schema}} for name in ("ls", "cat")
        ],
        tool_choice={"type": "function", "function": {"name": "cat"}},
        parallel_tool_calls=False,
        reasoning_effort="none",
        max_tokens=300,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "cat"
    assert json.loads(call.function.arguments)["path"] in ("a", "b")


def test_a_trained_model_holds_a_chat_from_the_cache(smollm2):
    turns = [
        ("What is the capital of France?", "Paris"),
        ("What is the capital of Italy?", "Rome"),
        ("And of Japan?", "Tokyo"),
    ]
    with serve(smollm2, "-c", 1024) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        messages, earlier = [], 0
        for question, answer in turns:
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(model="x", messages=messages, temperature=0, max_tokens=12)
            messages.append(reply.choices[0].message)
            assert answer in reply.choices[0].message.content
            assert reply.usage.prompt_tokens_details.cached_tokens >= earlier
            earlier = reply.usage.prompt_tokens
