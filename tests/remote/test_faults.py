"""A store that is damaged, slow, absent or full costs a miss at most."""

import asyncio
import shutil
import threading

import pytest

from keepwarm.errors import KeepwarmError
from keepwarm.remote import offers
from keepwarm.remote.bucket import ObjectBucket, Unreachable
from tests.remote.support import HEAD, chat, files, finish_uploads, machine
from tests.support.service import ROUNDING, collect, request

PROMPT = chat((300, 1))


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    shared, model = tmp_path_factory.mktemp("shared"), tiny_model("hybrid")
    with machine(model, shared) as first, machine(model, shared) as second:
        yield shared, first, second, first.ask(PROMPT, namespace="reference")


@pytest.fixture
def case(pair, request):
    """The store has PROMPT and nothing else. `case()` asks a server that has never seen it."""
    shared, first, second, cold = pair
    for server in (first, second):
        finish_uploads(server)
        server.service.remote.link.answered(0)
    shutil.rmtree(shared / "keepwarm-remote-1/state", ignore_errors=True)
    first.ask(PROMPT, namespace=request.node.name)
    finish_uploads(first)

    def ask():
        reply = second.ask(PROMPT, namespace=request.node.name)
        assert reply.drift(cold) < ROUNDING
        second.assert_at_rest()
        return reply.finished.cache

    ask.shared, ask.server, ask.namespace = shared, second, request.node.name
    return ask


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped": (flip, "corrupt"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "corrupt"),
    "empty": (lambda path: path.write_bytes(b""), "corrupt"),
    "missing": (lambda path: path.unlink(), "evicted"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_piece_is_a_miss_and_is_uploaded_again(case, damage):
    harm, cause = DAMAGE[damage]
    piece = max(files(case.shared, "pieces"), key=lambda path: (path.stat().st_size, path.name))
    for path in [
        path for path in files(case.shared, "pieces") if path.stat().st_size == piece.stat().st_size
    ]:
        harm(path)
    assert case().causes == {cause: PROMPT.opener, "new": 3}
    finish_uploads(case.server)
    case.server.inspect(lambda scheduler: list(scheduler.cache.clear(lambda name: True)))
    assert case().sources == {"remote": PROMPT.opener}


@pytest.mark.parametrize("swapped", [False, True])
def test_a_wrong_manifest_gives_way_to_an_earlier_one(case, swapped):
    head, whole = sorted(files(case.shared, "manifests"), key=lambda path: path.name)
    shutil.copy(head, whole) if swapped else flip(whole)
    assert case().sources == {"remote": HEAD}


def hang(monkeypatch, method):
    """Returns the list of calls that were cancelled."""
    cancelled = []

    async def never(*_):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(method)

    monkeypatch.setattr(ObjectBucket, method, never)
    return cancelled


def test_a_lookup_that_hangs_is_given_up_and_not_repeated(case, monkeypatch):
    monkeypatch.setattr(offers, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(case.server.service.remote._uploads, "add", lambda stored: None)
    cancelled = hang(monkeypatch, "first_page")
    assert case().restored == 0 and not case.server.service.remote.usage().up
    monkeypatch.setattr(offers, "_PATIENCE_SECONDS", 1e6)
    assert case.server.ask(chat((300, 2))).cached == 0 and cancelled


def test_a_load_that_stalls_is_given_up(case, monkeypatch):
    monkeypatch.setattr("keepwarm.remote.link.STALL_SECONDS", 0.05)
    cancelled = hang(monkeypatch, "read_into")
    assert case().causes == {"slow_remote": PROMPT.opener, "new": 3}
    finish_uploads(case.server)
    assert cancelled


def test_a_link_that_is_known_to_be_slow_is_not_used(case, monkeypatch):
    link = case.server.service.remote.link
    monkeypatch.setattr(link, "rate", lambda **_: 1e-3)
    before = link.downloaded
    assert case().causes == {"slow_remote": PROMPT.opener, "new": 3} and link.downloaded == before


def test_a_client_that_hangs_up_stops_its_load_and_others_are_served_meanwhile(case, monkeypatch):
    cancelled = hang(monkeypatch, "read_into")
    service = case.server.service

    async def give_up():
        stream = service.submit(request(PROMPT, namespace=case.namespace))
        while not service.remote.link._readers:
            await asyncio.sleep(0.005)
        assert (await service.cache.slots(lambda name: True))[0].busy
        stream.cancel()
        while not cancelled:
            await asyncio.sleep(0.005)

    asyncio.run(give_up())
    case.server.assert_at_rest()


@pytest.mark.parametrize("ending", ["arrives", "fails"])
def test_reads_count_against_ram_until_they_end(case, monkeypatch, ending):
    def borrowed():
        return case.server.inspect(lambda scheduler: scheduler.cache._tiers._lent)

    async def held_back(*arguments):
        while not gate.is_set():
            await asyncio.sleep(0.005)
        await read_into(*arguments)

    async def play():
        stream = case.server.service.submit(request(PROMPT, namespace=case.namespace))
        while not borrowed():
            await asyncio.sleep(0.005)
        sizes = [path.stat().st_size for path in files(case.shared, "pieces")]
        assert borrowed() == sum(sizes) - max(sizes, key=sizes.count)  # less the head's own checkpoint
        if ending == "fails":
            case.server.inspect(lambda scheduler: scheduler.abort(KeepwarmError("lost"), trusted=False))
        gate.set()
        await asyncio.gather(collect(stream), return_exceptions=ending == "fails")

    gate, read_into = threading.Event(), ObjectBucket.read_into
    monkeypatch.setattr(ObjectBucket, "read_into", held_back)
    asyncio.run(play())
    assert borrowed() == 0


def test_a_full_store_is_still_read_and_a_stop_does_not_wait_for_it(case, tiny_model, monkeypatch, caplog):
    async def refuse(*_):
        raise Unreachable("No space left on device")

    monkeypatch.setattr(ObjectBucket, "put", refuse)
    with machine(tiny_model("hybrid"), case.shared) as server:
        server.ask(chat((300, 2)))
        server.pause()
        assert server.ask(PROMPT, namespace=case.namespace).cached == PROMPT.opener
    assert "were not uploaded (No space left on device)" in caplog.text


def test_a_share_that_is_not_mounted_is_not_made_and_cannot_be_cleared(tiny_model, tmp_path, caplog):
    with machine(tiny_model("dense"), absent := tmp_path / "mount") as server:
        assert server.ask(PROMPT).cached == 0
        with pytest.raises(KeepwarmError, match="may still hold"):
            asyncio.run(server.service.cache.clear(lambda name: True))
    assert not absent.exists() and caplog.text.count("No such file or directory); requests do without") == 1
