"""Files, hosted tools and past reasoning, from each protocol's spelling to the one conversation model."""

import asyncio
import base64
import json

import pytest
from starlette.exceptions import HTTPException

from keepwarm.api import limits
from keepwarm.api.body_size import BodySize
from keepwarm.chat.conversation import Mark, Message, ToolCall, ToolChoice
from keepwarm.chat.template.media import with_notes_for_media
from keepwarm.errors import InvalidRequest
from tests.api.support import CHAT, MESSAGES, PROTOCOLS, RESPONSES, TOOLS, asking, send
from tests.api.test_translation import HOUR, translate, with_messages

IMAGE_NOTE = "[An image was left out here: this model cannot read images.]"
PDF_NOTE = "[A PDF (a.pdf) was left out here: this model cannot read PDFs.]"
AUDIO_NOTE = "[A recording was left out here: this model cannot read audio.]"
FILE_NOTE = "[A file was left out here: this model cannot read this kind of file.]"
VIDEO_NOTE = "[A video was left out here: this model cannot read video.]"
ENCRYPTED_NOTE = "[Encrypted text was left out here: only the provider that wrote it can read it.]"
PNG = "data:image/png;base64,AAAA"


def encoded(data):
    return base64.b64encode(data).decode()


def source(media_type, data, kind="base64"):
    return {"type": kind, "media_type": media_type, "data": data}


def seen(route, *messages):
    return with_notes_for_media(with_messages(route, *messages)).messages


@pytest.mark.parametrize("route", PROTOCOLS)
@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "image", "source": source("image/png", "AAAA")}, IMAGE_NOTE),
        ({"type": "image", "data": "AAAA", "mimeType": "image/png"}, IMAGE_NOTE),
        ({"type": "image_url", "image_url": {"url": PNG}}, IMAGE_NOTE),
        ({"type": "input_image", "image_url": PNG, "file_id": None}, IMAGE_NOTE),
        ({"type": "input_image", "file_id": "file_1"}, IMAGE_NOTE),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, AUDIO_NOTE),
        ({"type": "document", "title": "a.pdf", "source": source("application/pdf", "AAAA")}, PDF_NOTE),
        ({"type": "file", "file": {"filename": "a.pdf", "file_data": encoded(b"%PDF-1")}}, PDF_NOTE),
        ({"type": "input_file", "file_data": encoded(b"\xff\xd8")}, FILE_NOTE),
        ({"type": "input_file", "file_url": "file:///notes"}, FILE_NOTE),
        ({"type": "document", "title": "T", "context": "C", "source": source("", "é", "text")}, "T\nC\né"),
        ({"type": "document", "source": {"type": "content", "content": [{"text": "é"}]}}, "é"),
        ({"type": "input_file", "filename": "a.ts", "file_data": encoded("é".encode())}, "a.ts\né"),
        ({"type": "file", "file": {"file_data": "data:text/plain,a%20b"}}, "a b"),
        ({"type": "document", "source": source("text/plain", encoded("é".encode("utf-16")))}, "é"),
        ({"type": "input_file", "file_data": base64.urlsafe_b64encode(b"???>>>").decode()}, "???>>>"),
        ({"type": "encrypted_content", "encrypted_content": "Read a.txt"}, "Read a.txt"),
        ({"type": "encrypted_content", "encrypted_content": "gAAAA-_9" * 9}, ENCRYPTED_NOTE),
        ({"type": "input_video_reference", "video_id": "1"}, VIDEO_NOTE),
        ({"type": "search_result", "title": "T", "source": "S", "content": [{"text": "é"}]}, "T\nS\né"),
    ],
)
def test_a_file_is_text_or_a_note_and_marks_keep_their_places(route, part, text):
    before, after = ({"type": "text", "text": word, "cache_control": HOUR} for word in ("a", "b"))
    (message,) = seen(route, {"role": "user", "content": [before, part | {"cache_control": HOUR}, after]})
    ends = (1, len(text) + 2, len(text) + 4)
    assert message == Message("user", f"a\n{text}\nb", marks=tuple(Mark(end, 3600) for end in ends))


def test_an_image_in_a_result_is_the_same_on_every_protocol():
    parts = [{"type": "image_url", "image_url": PNG}]
    results = {
        CHAT: {"role": "tool", "tool_call_id": "1", "content": parts},
        MESSAGES: {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}],
        },
        RESPONSES: {"type": "function_call_output", "call_id": "1", "output": parts},
    }
    for route, result in results.items():
        assert seen(route, result) == (Message("tool", IMAGE_NOTE, tool_call_id="1"),)


@pytest.mark.parametrize("route", PROTOCOLS)
@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "hologram"}, "'hologram' is not supported"),
        ({"type": "image_url", "image_url": 3}, "0.content.0.source: should be an object"),
        ({"type": "file", "file": {"file_data": "data:text/plain;base64,!!!!"}}, "not valid base64"),
        ({"type": "thinking", "thinking": "Hm."}, "only for the assistant"),
    ],
)
def test_a_malformed_part_is_refused(route, part, cause):
    with pytest.raises(InvalidRequest, match=cause):
        with_messages(route, {"role": "user", "content": [part]})


def test_media_and_text_have_separate_limits(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 4000)

    async def read(value, chunk):
        size, data = BodySize(20_000), json.dumps(value).encode()
        for end in range(chunk, len(data) + chunk, chunk):
            await size.check(memoryview(data)[:end])

    pictures = [{"url": PNG + "A/+9" * 1500}, {"data": "A/+9" * 1500}]
    for chunk in (7, 1000, 50_000):
        asyncio.run(read(pictures, chunk))
        with pytest.raises(HTTPException, match="--max-media"):
            asyncio.run(read(pictures * 2, chunk))
        for text in ({"content": "A" * 5000}, {"data": "A b " * 2000}):
            with pytest.raises(HTTPException, match="apart from its media"):
                asyncio.run(read([*pictures, text], chunk))
    with pytest.raises(HTTPException, match="apart from its media"):
        with_messages(CHAT, {"role": "user", "content": [{"type": "file", "data": encoded(b"a" * 5000)}]})


@pytest.mark.parametrize("route", PROTOCOLS)
@pytest.mark.parametrize("kind", ["web_search", "image_generation", "mcp_toolset", "text_editor_20250728"])
def test_a_hosted_tool_is_left_out_unless_it_is_forced(route, kind):
    body = asking(route, "Hi", tools=[{"type": kind}, *TOOLS[route]])
    assert [tool.name for tool in translate(route, body).tools] == ["read"]
    forced = {"type": "tool", "name": kind} if route == MESSAGES else {"type": kind}
    required = {"type": "any"} if route == MESSAGES else "required"
    for fields in ({"tool_choice": forced}, {"tool_choice": required, "tools": [{"type": kind}]}):
        with pytest.raises(InvalidRequest, match="can't run the hosted tool"):
            translate(route, body | fields)
    with pytest.raises(InvalidRequest, match="'funtcion' are not supported"):
        translate(route, body | {"tools": [{"type": "funtcion"}]})


def test_a_lone_hosted_tool_is_refused_only_on_messages():
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    assert translate(RESPONSES, asking(RESPONSES, "Hi", tools=tools)).tools == ()
    with pytest.raises(InvalidRequest, match="can't run the hosted tool 'web_search'"):
        translate(MESSAGES, asking(MESSAGES, "Hi", tools=tools))


def test_deferred_tools_are_listed_when_their_hosted_search_is_left_out():
    tools = [{"type": "tool_search_tool_bm25_20251119"}, TOOLS[MESSAGES][0] | {"defer_loading": True}]
    assert [tool.name for tool in translate(MESSAGES, asking(MESSAGES, "Hi", tools=tools)).tools] == ["read"]


def test_hosted_blocks_are_calls_and_results():
    pdf = {"type": "document", "title": "a.pdf", "source": source("application/pdf", "AAAA")}
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_fetch", "input": {}},
        {
            "type": "web_fetch_tool_result",
            "tool_use_id": "1",
            "content": {"encrypted_index": "x", "page": pdf},
        },
        {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
        {"type": "text", "text": "Done."},
    ]
    assert seen(MESSAGES, {"role": "assistant", "content": blocks}) == (
        Message("assistant", tool_calls=(ToolCall("web_fetch", "{}", "1"),)),
        Message("tool", f'{{"page": ""}}\n{PDF_NOTE}', tool_call_id="1"),
        Message("assistant", "Done."),
    )


@pytest.mark.parametrize(
    ("items", "name", "arguments", "result"),
    [
        (
            [{"type": "web_search_call", "action": "a"}],
            "web_search",
            '{"action": "a"}',
            '{"status": "completed"}',
        ),
        ([{"type": "image_generation_call", "result": "AAAA"}], "image_generation", "{}", IMAGE_NOTE),
        (
            [
                {"type": "video_read_call"},
                {"type": "video_read_call_output", "output": {"frames": [{"image_url": PNG}]}},
            ],
            "video_read",
            "{}",
            f'{{"frames": [{{"image_url": ""}}]}}\n{IMAGE_NOTE}',
        ),
        (
            [
                {"type": "apply_patch_call", "operation": "a"},
                {"type": "apply_patch_call_output", "status": "failed"},
            ],
            "apply_patch",
            '{"operation": "a"}',
            '{"status": "failed"}',
        ),
        (
            [
                {"type": "multi_agent_call", "action": "wait_agent", "arguments": "{}"},
                {"type": "multi_agent_call_output", "output": "é"},
            ],
            "wait_agent",
            "{}",
            "é",
        ),
        ([{"type": "mcp_call", "name": "ask", "arguments": "{}", "output": "é"}], "ask", "{}", "é"),
        (
            [
                {"type": "computer_call", "action": "a"},
                {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": PNG}},
            ],
            "computer",
            '{"action": "a"}',
            IMAGE_NOTE,
        ),
    ],
)
def test_hosted_items_are_calls_and_results(items, name, arguments, result):
    assert seen(RESPONSES, *(item | {"id": "1"} for item in items)) == (
        Message("assistant", tool_calls=(ToolCall(name, arguments, "1"),)),
        Message("tool", result, tool_call_id="1"),
    )


@pytest.mark.parametrize("route", PROTOCOLS)
@pytest.mark.parametrize(
    "fields",
    [
        *({name: "Hm."} for name in ("reasoning_content", "reasoning", "reasoning_text", "thinking")),
        {"reasoning_content": "", "reasoning": "Hm.", "thinking": "Hm."},
        {"reasoning": True, "reasoning_details": [None], "thinking": "Hm."},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}, {"text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"text": "Yes."}]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"text": "Yes."}]},
    ],
)
def test_reasoning_is_read_in_any_spelling(route, fields):
    reply = {"role": "assistant", "content": "Yes.", **fields}
    assert with_messages(route, reply).messages == (Message("assistant", "Yes.", "Hm."),)


def test_older_calls_and_refusals_are_history():
    assert with_messages(
        CHAT,
        {"role": "assistant", "function_call": {"name": "read", "arguments": "{}"}},
        {"role": "function", "name": "read", "content": "empty"},
        {"role": "assistant", "refusal": "No."},
    ).messages == (
        Message("assistant", tool_calls=(ToolCall("read", "{}"),)),
        Message("tool", "empty"),
        Message("assistant", "No."),
    )


def test_a_system_message_is_cleared_by_the_next_user_message():
    user = {"role": "user", "content": "Hi"}
    past, kept, current = (
        {"role": "system", "content": text, "clear_at": when}
        for text, when in (("past", "next_user_message"), ("kept", "never"), ("current", "next_user_message"))
    )
    messages = with_messages(MESSAGES, user, past, kept, user, current).messages
    assert [message.content for message in messages] == ["Hi", "kept", "Hi", "current"]
    with pytest.raises(InvalidRequest, match="only for system messages"):
        with_messages(MESSAGES, user | {"clear_at": "never"})


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_choice_and_not_the_list(route, mode):
    def tools(*names):
        return [json.loads(json.dumps(TOOLS[route][0]).replace("read", name)) for name in names]

    def allowing(*names):
        allowed = {"mode": mode, "tools": tools(*names)}
        choice = {"type": "allowed_tools", "allowed_tools": allowed, **allowed}
        return translate(route, asking(route, "Hi", tools=tools("read", "write"), tool_choice=choice))

    assert len(allowing("write").tools) == 2
    assert allowing("write").tool_choice == ToolChoice(mode, allowed=frozenset({"write"}))
    with pytest.raises(InvalidRequest, match="'absent', which is not among the tools"):
        allowing("absent")


def test_tools_are_added_and_removed_where_the_history_says():
    def changing(*changes):
        blocks = [{"type": f"tool_{verb}", "tool": tool} for verb, tool in changes]
        turns = {"role": "user", "content": "Hi"}, {"role": "system", "content": blocks}
        return with_messages(MESSAGES, *turns, tools=[TOOLS[MESSAGES][0] | {"defer_loading": True}])

    read = {"type": "tool_reference", "name": "read"}
    write = {"type": "tool_definition", "definition": {"name": "write", "description": "Write"}}
    added = changing(("addition", read), ("addition", write))
    assert not added.tools and [tool.name for tool in added.all_tools] == ["read", "write"]
    assert all(f'"description": "{word}"' in added.messages[1].content for word in ("Read", "Write"))
    removed = changing(("addition", write), ("removal", read))
    assert removed.tool_choice.allowed == {"write"}
    assert removed.messages[1].content.endswith("The tool read is no longer available.")


def test_an_update_adds_removes_replaces_and_restores_tools():
    def after(*changes):
        updates = ({"type": "configuration_update", "tools": change} for change in changes)
        declared = [read, space | {"tools": [read, write]}]
        asked = with_messages(RESPONSES, {"role": "user", "content": "Hi"}, *updates, tools=declared)
        return [tool.name + tool.description for tool in asked.tools]

    read, write = ({"type": "function", "name": name} for name in ("read", "write"))
    space = {"type": "namespace", "name": "n"}
    assert after({"add": [write, read | {"description": "!"}], "remove": [space]}) == ["read!", "write"]
    assert after({"remove": [read | {"namespace": "n"}, {"type": "web_search"}]}) == ["read", "n__write"]
    assert after({"replace": []}, {"add": [{"reference": space}]}) == ["n__read", "n__write"]
    with pytest.raises(InvalidRequest, match="times at most"):
        after(*[{"remove": [read] * limits.TOOLS}] * 5)


def test_notices_and_other_agents_messages_are_history_and_compacting_is_refused():
    trigger = {"type": "compaction_trigger"}
    messages = with_messages(
        RESPONSES,
        trigger,
        {"type": "current_time_reminder", "id": "1", "current_time": "noon"},
        {"type": "reasoning_deadline", "id": "2", "deadline": "one", "reason": "updated"},
        {"type": "agent_message", "author": "a", "recipient": "b", "content": [{"text": "Go."}]},
    ).messages
    assert messages == (
        Message("system", "The time is noon."),
        Message("system", "The deadline for this turn is one."),
        Message("user", "[A message from a to b]\nGo."),
    )
    with pytest.raises(InvalidRequest, match="can't compact"):
        with_messages(RESPONSES, {"role": "user", "content": "Hi"}, trigger)


@pytest.mark.sampled
@pytest.mark.parametrize("route", PROTOCOLS)
def test_a_reply_names_the_tools_that_were_left_out(server, route):
    body = asking(route, "Hi", tools=TOOLS[route], max_tokens=1)
    assert "left_out_tools" not in send(server, route, body)
    body["tools"] = [*TOOLS[route], {"type": "bash_20250124"}]
    assert send(server, route, body)["left_out_tools"] == ["bash_20250124"]
