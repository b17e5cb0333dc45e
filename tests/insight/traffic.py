"""Requests for the tests of this package. Every reply's account is checked to add up."""

import random
import time

CHAT = "/v1/chat/completions"
_random = random.Random(0)
_WORDS = (
    "build test file cache token slot state model server error value branch merge patch line module "
    "class method return import query table index row column user order price ticket flight seat bag"
)


def words(count):
    """Text that no other request has had."""
    return " ".join(_random.choices(_WORDS.split(), k=count))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def history(turns=3, system=None):
    """Instructions and some turns, ending with the user's."""
    messages = [say("system", system or words(120)), say("user", words(40))]
    for _ in range(turns):
        messages += [say("assistant", words(40)), say("user", words(40))]
    return messages


def tool(name, description=None):
    properties = {"path": {"type": "string"}, "limit": {"type": "integer"}}
    function = {"name": name, "description": description or words(30)}
    return {
        "type": "function",
        "function": function | {"parameters": {"type": "object", "properties": properties}},
    }


def post(server, route, body, key=None):
    response = server.client.post(route, json=body, headers=bearer(key))
    assert response.status_code == 200, response.text
    return response.json()


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def ask(server, messages, key=None, **fields):
    """The `cache` object of a chat request."""
    reply = post(server, CHAT, {"messages": messages, "max_tokens": 1, **fields}, key)
    cache = reply["cache"]
    assert sum(cache["causes"].values()) == cache["evaluated"] == reply["timings"]["prompt_n"]
    assert sum(cache["sources"].values()) == cache["restored"] == reply["timings"]["cache_n"]
    assert cache["restored"] + cache["evaluated"] == cache["prompt"] == reply["usage"]["prompt_tokens"]
    assert all(count > 0 for count in (*cache["causes"].values(), *cache["sources"].values()))
    return cache


def look_up(server, messages, key=None, **fields):
    return post(server, "/cache/lookup", {"messages": messages, **fields}, key)["cache"]


def state(server, key=None):
    return server.client.get("/cache", headers=bearer(key)).json()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def damage(folder):
    files = list(folder.rglob("state/*"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
