import asyncio
import os
import time

from keepwarm.remote.bucket import ObjectBucket, Unreachable
from keepwarm.remote.upkeep import sweep
from keepwarm.remote.witnesses import Witnesses
from keepwarm.runtime import sharing
from keepwarm.settings import RemoteSettings
from tests.remote.support import machine


def settle(witnesses, folder, since=1):
    async def run():
        bucket = ObjectBucket(folder.as_uri())
        await witnesses.settle(bucket, await bucket.first_page(witnesses.folder), since)

    asyncio.run(run())
    return witnesses


def test_one_build_is_checked_unless_its_witnesses_are_the_same_bytes(tmp_path):
    tried = []

    def start(witness):
        return settle(Witnesses(b"model", "build", witness, tried.append), tmp_path)

    first, twin = start(b"from one machine"), start(b"from one machine")
    assert first.maker in twin.trusted and not tried
    assert first.maker not in start(b"from other hardware").trusted and tried == [b"from one machine"]


def test_a_witness_expires_unless_its_maker_still_runs(tmp_path):
    settings, now = RemoteSettings(tmp_path.as_uri()), time.time()
    running, _ = (settle(Witnesses(b"model", "build", own, bool), tmp_path) for own in (b"one", b"other"))
    for path in tmp_path.rglob("witnesses/*/*"):
        os.utime(path, (0, now - 3 * settings.expiry))
    content = next(tmp_path.rglob(running.maker)).read_bytes()
    running._passes = lambda witness: False  # so that it leaves no note
    settle(running, tmp_path, now - settings.expiry / 2)
    asyncio.run(sweep(ObjectBucket(settings.url), settings, now))
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("witnesses/*/*")} == {
        running.maker: content
    }


def test_a_lost_witness_is_replaced_but_not_at_once_after_a_refusal(tmp_path, monkeypatch):
    async def refuse(*_):
        raise Unreachable("403 Forbidden")

    witnesses = settle(Witnesses(b"model", "build", b"own", bool), tmp_path)
    (path := next(tmp_path.rglob(witnesses.maker))).unlink()
    settle(witnesses, tmp_path)
    assert path.read_bytes().endswith(b"own")
    path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(ObjectBucket, "put", refuse)
        settle(witnesses, tmp_path)
    settle(witnesses, tmp_path)
    assert not path.exists()


def test_a_witness_that_cannot_be_tried_does_not_stop_the_tier(tiny_model, tmp_path, monkeypatch, caplog):
    def no_room(*_):
        raise BlockingIOError

    with machine(tiny_model("dense"), tmp_path):
        pass
    monkeypatch.setattr(sharing, "build_id", lambda: "other")
    monkeypatch.setattr(sharing, "accepts_witness", no_room)
    with machine(tiny_model("dense"), tmp_path):
        assert list(tmp_path.rglob("witnesses/*/other.*")) and not list(tmp_path.rglob("*-passed-by-*"))
    assert "cannot use what engine" in caplog.text and "internal error" not in caplog.text
