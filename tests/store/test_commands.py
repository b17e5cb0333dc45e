import time

import pytest

from keepwarm.cli.app import parse
from keepwarm.errors import SetupError
from keepwarm.settings import MIB
from keepwarm.store.pins import Pin
from tests.store.support import disk_size, flip, holds, keys, put, put_chain, snapshot, wait_for

ACTIONS = ["ls", "stats", "verify", "prune", "clear"]


@pytest.fixture
def cache(place, capsys):
    def run(*words, status=0):
        arguments = parse(["cache", *words, "--cache-dir", str(place.folder)])
        assert arguments.run(arguments) == status
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_ls_and_stats_describe_the_tree_and_nothing_private(place, cache):
    store, fields = place.open("[bold]a"), {"size": 1024, "namespace": "secret"}
    head = put(store, None, range(1000), used=time.time(), **fields)
    put(store, head, [], start=900, **fields)
    tail = put(store, head, range(200), used=time.time() - 7300, **fields)
    put(store, tail, [], **fields)
    put(store, head, range(50), start=300, used=time.time(), **fields)
    store.save_pin(Pin("secret", "secret", b"", "secret")).result()

    listing, stats = cache("ls"), cache("stats")
    assert listing[1:3] == [
        "[bold]a.gguf (f16/f16) 350 300 0 1 KiB just now",
        "[bold]a.gguf (f16/f16) 1,200 300 2 2 KiB 2 hours ago",
    ]
    assert stats[1] == "[bold]a.gguf (f16/f16) 2 1,250 2 5 KiB just now" and stats[2].endswith("1 pin")
    assert "secret" not in str(listing + stats)


def test_verify_names_and_removes_damage(place, cache):
    store = place.open()
    chain = put_chain(store, 1, 3)
    assert cache("verify") == ["Checked 3 records (2.9 KiB): all sound."]
    flip(place.file(chain[1]))
    assert cache("verify", status=1)[0] == f"{place.file(chain[1])} fails its checksum"
    cache("verify")
    assert set(wait_for(store.take_lost)) == keys(chain[1:])


def test_verify_reports_a_damaged_index(place, cache):
    put(place.open(), None, [1])
    place.index.write_bytes(b"rubbish" * 99)
    assert "index" in cache("verify", status=1)[0]


def test_prune_by_age_keeps_what_recent_state_builds_on(place, cache):
    store = place.open()
    head, _ = put_chain(store, 1, 2, used=time.time() - 3 * 86400)
    recent = put(store, head, [5], used=time.time() - 86400)
    assert cache("prune")[0].startswith("Removed 0 records")
    cache("prune", "--older-than", "2")
    assert store.records() == [head, recent]


def test_prune_by_size(place, cache):
    store = place.open()
    chain = put_chain(store, 1, 5, size=MIB)
    cache("prune", "--max-size", "3")
    assert store.records() == chain[:2] and disk_size(place.folder) <= 3 * MIB
    cache("prune", "--max-size", "0")
    assert store.records() == []


def test_clear_beside_running_servers(place, cache, warnings):
    first, second = place.open("first"), place.open("second")
    gone, kept = put_chain(first, 1, 2), put(second, None, range(7000, 7020))
    second.save_pin(Pin("id", "", kept.tokens, "")).result()
    with pytest.raises(SetupError, match="third"):
        cache("clear", "--model", "third")
    cache("clear", "--model", "FIRST")
    assert set(wait_for(first.take_lost)) == keys(gone) and holds(second, kept)

    cache("clear")
    assert not any(content and kept.tokens in content for _, content in snapshot(place.folder).values())
    assert holds(second, put(second, None, [1])) and not warnings()


@pytest.mark.parametrize("action", ACTIONS)
def test_a_missing_folder_is_not_created(place, cache, action):
    assert cache(action) == [f"There is no cache in {place.folder}."]
    assert not place.folder.exists()


@pytest.mark.parametrize("action", ACTIONS)
def test_a_newer_format_is_refused(place, cache, action):
    place.root.mkdir(parents=True)
    (place.root / "VERSION").write_text("2\n")
    before = snapshot(place.folder)
    with pytest.raises(SetupError, match="version 2"):
        cache(action)
    assert snapshot(place.folder) == before


@pytest.mark.parametrize("amount", ["nan", "-1", "soon"])
def test_a_bad_amount_is_named(cache, amount):
    with pytest.raises(SetupError, match=amount):
        cache("prune", f"--older-than={amount}")
