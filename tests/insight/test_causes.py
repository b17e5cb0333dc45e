"""Each cause, provoked on the real server. `ask` checks that the causes add up."""

import pytest

from keepwarm.insight.lines import BudgetWatch
from tests.insight.traffic import CHAT, ask, damage, history, post, say, words
from tests.support.server import serve


def test_new(server):
    first = ask(server, messages := history())
    assert first["miss"] is None and first["causes"]["new"] > first["prompt"] - 8
    turn = ask(server, [*messages, say("assistant", words(9)), say("user", words(9))])
    assert turn["miss"] is None and turn["causes"]["new"] > 18 and turn["saved_seconds"] > 0
    assert "to resume" in server.log.splitlines()[-1] and "no_checkpoint" not in server.log.splitlines()[-1]
    chat = ask(server, [messages[0], say("user", words(40))])
    assert chat["miss"] is None and chat["change"] is None and chat["restored"] > 120


def test_changed(server):
    first = ask(server, messages := history())
    messages[3] = say("user", "Secretly " + messages[3]["content"])
    cache = ask(server, [*messages, say("assistant", words(30)), say("user", words(30))])
    change = cache["change"]
    assert (change["kind"], change["role"], change["message"]) == ("edited", "user", 3)
    assert change["after"].startswith("Secretly") and change["shared"].endswith("user\n")
    assert cache["miss"]["cause"] == "changed"
    assert abs(change["position"] + cache["causes"]["changed"] - first["prompt"]) < 12
    assert 60 < cache["causes"]["new"] < 90
    assert "message 3 (user) changed" in server.log and "Secretly" not in server.log


def test_excerpts_are_logged_on_request_on_one_line(locked):
    ask(locked, messages := history(), "eve")
    messages[3] = say("user", "One\nerror: two\u2028\x1b[31m " + messages[3]["content"])
    ask(locked, messages, "eve")
    assert r"now comes 'One\nerror: two\u2028\x1b[31m" in locked.log.splitlines()[-1]


def test_no_checkpoint(server):
    start = words(300)
    ask(server, [say("user", f"{start} one")])
    cache = ask(server, [say("user", f"{start} {words(50)}")])
    assert cache["miss"]["cause"] == "no_checkpoint" and cache["causes"]["no_checkpoint"] >= 300


def test_evicted(tiny_model):
    with serve(tiny_model("hybrid"), "--cache-ram", 1, "--cache-disk", 0, "-np", 1) as server:
        chats = [[say("user", words(1300))] for _ in range(7)]
        caches = [ask(server, chat) for chat in chats * 2][7:]
        assert {cache["miss"]["cause"] for cache in caches if cache["miss"]} == {"evicted"}
        assert all(cache["causes"].get("new", 0) < 8 for cache in caches)
        assert server.log.count("a larger cache would have saved") == 1


def test_below_threshold(tiny_model):
    with serve(tiny_model("hybrid"), "--cache-ram-reuse-n-min", 1000) as server:
        ask(server, messages := history())
        cache = ask(server, [messages[0], say("user", words(20))])
        assert cache["miss"]["cause"] == "below_threshold" and cache["causes"]["below_threshold"] > 120


def test_corrupt(tiny_model, tmp_path):
    with serve(tiny_model("hybrid"), "--cache-dir", tmp_path) as server:
        ask(server, messages := history())
    damage(tmp_path)
    with serve(tiny_model("hybrid"), "--cache-dir", tmp_path) as server:
        cache = ask(server, messages)
        assert cache["miss"]["cause"] == "corrupt" and cache["causes"]["corrupt"] > cache["prompt"] - 8


def test_disabled(server, tiny_model):
    ask(server, messages := history())
    cache = ask(server, messages, cache_prompt=False)
    assert cache["causes"] == {"disabled": cache["prompt"]} and "cache_prompt" in cache["miss"]["remedy"]
    with serve(tiny_model("hybrid"), "--cache-ram", 0) as off:
        ask(off, messages)
        assert "--cache-ram" in ask(off, messages)["miss"]["remedy"]
        assert "--cache-ram 0" in off.client.post("/cache/pin", json={"messages": messages}).text


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/v1/responses", "/v1/completions", "/completion"])
def test_every_protocol_carries_the_account(server, route):
    text = words(20)
    body = {"messages": [say("user", text)], "max_tokens": 1}
    body |= (
        {"input": text}
        if "responses" in route
        else {}
        if route in (CHAT, "/v1/messages")
        else {"prompt": text}
    )
    assert post(server, route, body)["cache"]["causes"]["new"] >= 15
    assert '"cache":{"prompt":' in server.client.post(route, json=body | {"stream": True}).text


def test_the_budget_warning_is_rare(caplog):
    now = 0.0
    watch = BudgetWatch(lambda: now)
    watch.observe({"evicted": 5000, "new": 50_000}, 0.01)
    assert not caplog.records
    for _ in range(100):
        now += 10
        watch.observe({"evicted": 9000}, 0.01)
    assert len(caplog.records) == 2
