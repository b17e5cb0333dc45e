"""What one server shares, another restores: on the real engine, through a shared folder."""

import asyncio
import shutil

import pytest

from keepwarm.runtime import sharing
from tests.remote.support import HEAD, chat, files, finish_uploads, machine
from tests.support.service import KINDS, ROUNDING, request, together

FIRST, SECOND = (800, 1), (100, 2)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_moves_back_and_forth_and_is_uploaded_once(tiny_model, tmp_path, kind):
    turns = [chat(FIRST), chat(FIRST, SECOND), chat(FIRST, SECOND, (100, 3))]
    with machine(tiny_model(kind), tmp_path) as home, machine(tiny_model(kind), tmp_path) as away:
        home.ask(turns[0])
        finish_uploads(home)
        new_chat = away.ask(chat((50, 9)))
        assert new_chat.finished.cache.sources == {"remote": HEAD}
        moved = away.ask(turns[1])
        finish_uploads(away)
        back = home.ask(turns[2])
        assert (moved.cached, back.cached) == (turns[0].opener, turns[1].opener)
        if kind != "recurrent":  # its checkpoint stands for every token
            assert back.finished.cache.sources["remote"] == SECOND[0]
        if kind == "dense":
            assert away.service.remote.usage().uploaded < home.service.remote.usage().uploaded / 4
        for reply, prompt in ((new_chat, chat((50, 9))), (moved, turns[1]), (back, turns[2])):
            assert reply.drift(home.cold(prompt)) < ROUNDING


def test_a_stop_uploads_what_has_left_ram_and_a_full_ram_still_loads(tiny_model, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    model, prompts = tiny_model("dense"), [chat((1500, seed)) for seed in range(2)]
    with machine(model, shared, ram=2**20 + 2**19, disk=2**26, folder=tmp_path / "own") as first:
        together(first, map(request, prompts))
    with machine(model, shared, ram=1000) as second:
        assert [second.ask(prompt).cached for prompt in prompts] == [prompt.opener for prompt in prompts]


@pytest.fixture(scope="module")
def filled(tiny_model, tmp_path_factory):
    """A store with one conversation in each of two namespaces."""
    with machine(tiny_model("hybrid"), shared := tmp_path_factory.mktemp("shared")) as first:
        first.ask(chat(FIRST), namespace="key:a/")
        first.ask(chat((300, 5)), namespace="key:b/")
    return shared


@pytest.fixture
def shared(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "shared")


def test_namespaces_stay_apart_and_a_clear_takes_only_its_own(tiny_model, shared):
    with machine(tiny_model("hybrid"), shared) as server:
        assert server.ask(chat(FIRST), namespace="key:c/").cached == 0
        assert server.ask(chat((50, 7)), namespace="key:b/", reuse=False).cached == 0
        asyncio.run(server.service.cache.clear(lambda name: name != "key:b/"))
        assert len({path.parent for path in files(shared, "pieces")}) == 1
        assert server.ask(chat(FIRST), namespace="key:a/").cached == 0
        assert server.ask(chat((300, 5)), namespace="key:b/").evaluated == 3


def test_other_weights_find_nothing(tiny_model, shared):
    with machine(tiny_model("swa"), shared) as server:
        assert server.ask(chat(FIRST), namespace="key:a/").cached == 0


def test_requests_that_come_together_download_their_head_once(tiny_model, shared):
    with machine(tiny_model("hybrid"), shared, parallel=2) as server:
        prompts = [chat((80, seed)) for seed in (7, 8)]
        replies = together(server, [request(prompt, namespace="key:a/") for prompt in prompts])
        assert [reply.cached for reply in replies] == [HEAD, HEAD]
        assert sum(reply.finished.cache.sources.get("remote", 0) for reply in replies) == HEAD


@pytest.mark.sampled
@pytest.mark.parametrize("passes", [True, False])
def test_another_build_uses_the_state_only_if_it_passes_the_witness(tiny_model, shared, monkeypatch, passes):
    tried = []
    monkeypatch.setattr(sharing, "build_id", lambda: "other")
    monkeypatch.setattr(sharing, "accepts_witness", lambda witness, *_: not tried.append(witness) and passes)
    with machine(tiny_model("hybrid"), shared) as server:
        assert bool(server.ask(chat(FIRST), namespace="key:a/").cached) == passes
    with machine(tiny_model("hybrid"), shared):
        assert len(tried) == (1 if passes else 2)  # a pass is remembered
    (ours,) = shared.rglob("witnesses/*/other." + "?" * 16)
    assert ours.read_bytes().endswith(tried[0])
