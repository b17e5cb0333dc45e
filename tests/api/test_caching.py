"""What clients see of the cache."""

import time

import pytest

from tests.api.support import (
    CHAT,
    GENERATING,
    MESSAGES,
    PROTOCOLS,
    asking,
    counts,
    events,
    saying,
    send,
    tool_loop,
    words,
)

OPENER = 8  # tokens that a repeated chat may evaluate again


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_cached_and_evaluated_add_up_to_the_prompt(server, route, stream):
    body = asking(route, words(100), stream=stream)
    counter = {CHAT: "/v1/chat/completions/input_tokens", MESSAGES: "/v1/messages/count_tokens"}
    if route in PROTOCOLS:
        total = server.client.post(counter.get(route, f"{route}/input_tokens"), json=body).json()[
            "input_tokens"
        ]
    else:
        total = len(server.client.post("/tokenize", json={"content": body["prompt"]}).json()["tokens"])
    cold, warm = send(server, route, body), send(server, route, body)
    for reply in (cold, warm):
        assert sum(counts(route, reply)) == total
        assert counts(route, reply) == (reply["timings"]["cache_n"], reply["timings"]["prompt_n"])
    assert counts(route, cold)[1] > 90
    assert counts(route, warm)[1] <= OPENER


def test_message_start_already_has_the_cached_count(server):
    body = asking(MESSAGES, words(100), stream=True)
    send(server, MESSAGES, body)
    start, *_, delta, _ = events(server.client.post(MESSAGES, json=body).text.splitlines())
    assert counts(MESSAGES, start["message"]) == counts(MESSAGES, delta)
    assert counts(MESSAGES, delta)[0] > 90


def test_protocols_share_the_cache(server):
    system = words(200)
    first, *others = (counts(route, send(server, route, tool_loop(route, system))) for route in PROTOCOLS)
    assert first[1] > 200
    assert all(evaluated <= OPENER and cached + evaluated == sum(first) for cached, evaluated in others)


def test_a_changing_billing_block_costs_nothing(server):
    system, question = words(100), words(10)
    for stamp in ("aaaaa", "bbbbb"):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"
        blocks = [{"type": "text", "text": text} for text in (header, system)]
        reply = send(server, f"{MESSAGES}?beta=true", asking(MESSAGES, question, system=blocks))
    assert counts(MESSAGES, reply)[1] <= OPENER
    plain = send(server, MESSAGES, asking(MESSAGES, question, system=system))
    assert counts(MESSAGES, plain) == counts(MESSAGES, reply)


@pytest.mark.parametrize("route", PROTOCOLS)
def test_a_mark_makes_the_middle_of_a_message_reusable(server, route):
    shared = {"type": "text", "text": words(100), "cache_control": {"type": "ephemeral"}}
    for _ in range(2):
        message = {"role": "user", "content": [shared, {"type": "text", "text": words(50)}]}
        reply = send(server, route, {"messages": [message], "input": [message], "max_tokens": 1})
    assert counts(route, reply)[0] >= 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_overflow_is_a_typed_400_and_the_cache_stays(server, route, stream):
    body = asking(route, words(50))
    send(server, route, body)
    response = server.client.post(route, json=asking(route, words(17_000), stream=stream))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"prompt is too long: {error['n_prompt_tokens']} tokens > 1638")
    assert counts(route, send(server, route, body))[1] <= OPENER


@pytest.mark.parametrize("route", GENERATING)
def test_max_tokens_0_warms_the_prompt(server, route):
    body = asking(route, words(100))
    assert send(server, route, body | {"max_tokens": 0})["timings"]["predicted_n"] == 0
    assert counts(route, send(server, route, body))[1] <= OPENER


def test_a_salt_or_cache_prompt_off_reuses_nothing(server):
    body = asking(CHAT, words(100))
    variants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_prompt": False}, {"cache_salt": "a"}]
    _, *cached = (counts(CHAT, send(server, CHAT, body | fields))[0] for fields in variants)
    assert cached[:3] == [0, 0, 0]
    assert cached[3] > 100


def test_the_reply_is_evaluated_as_it_will_come_back_while_the_client_is_away(server):
    """The template drops the thought, so the answer's tokens move."""
    for pause in (0.3, 1, 5):
        answer = words(40)
        body = asking(CHAT, words(20), grammar=saying(answer), max_tokens=500)
        body["messages"] += [
            send(server, CHAT, body)["choices"][0]["message"],
            {"role": "user", "content": "Why?"},
        ]
        time.sleep(pause)
        if (evaluated := counts(CHAT, send(server, CHAT, body | {"max_tokens": 0}))[1]) < 20:
            break
    assert evaluated < 20


@pytest.mark.parametrize("route", [*GENERATING, "/completion"])
def test_a_flood_of_text_is_refused_with_an_estimate_of_its_length(server, route):
    text = "cache " * 200_000 + "\N{SNOWMAN}" * 200_000  # the snowmen take several tokens each, if counted
    body = {"prompt": text} if route == "/completion" else asking(route, text)
    error = server.client.post(route, json=body).json()["error"]
    assert error["code"] == "context_length_exceeded" and 200_000 < error["n_prompt_tokens"] < 250_000
