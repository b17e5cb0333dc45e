import os
import random
import resource
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from keepwarm.settings import MIB
from keepwarm.store import upkeep
from keepwarm.store.folder import Folder
from keepwarm.store.pins import Pin
from keepwarm.store.record import Damaged, Unreadable
from tests.store.support import Place, flip, holds, keys, make_record, put, put_chain, snapshot, state_of

FILE_DAMAGE = {
    "flipped": lambda path, other: flip(path, 500),
    "flipped header": lambda path, other: flip(path, 0),
    "truncated": lambda path, other: os.truncate(path, 700),
    "emptied": lambda path, other: os.truncate(path, 0),
    "extended": lambda path, other: os.truncate(path, 5000),
    "torn": lambda path, other: path.write_bytes(path.read_bytes()[:512].ljust(1024, b"\0")),
    "swapped": lambda path, other: shutil.copy(other, path),
    "missing": lambda path, other: path.unlink(),
}
INDEX_DAMAGE = {
    "rubbish": lambda path: path.write_bytes(b"rubbish" * 999),
    "truncated": lambda path: os.truncate(path, 6000),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": lambda path: path.unlink(),
    "marked read-only": lambda path: flip(path, 18, 4),
    "renamed column": lambda path: flip(path, path.read_bytes().index(b"traits")),
}


@pytest.mark.parametrize("kind", FILE_DAMAGE)
def test_damaged_files_give_one_warning_and_can_be_written_again(place, warnings, kind):
    store = place.open()
    sound, *damaged = put_chain(store, 1, 3)
    for record in damaged:
        FILE_DAMAGE[kind](place.file(record), place.file(sound))
        with pytest.raises(Damaged):
            store.read(record.key).result()
    for record in damaged:
        assert store.write(record, state_of(record)).result()
    assert [holds(store, record) for record in store.records()] == [True] * 3
    assert len(warnings()) == 1


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("kind", INDEX_DAMAGE)
def test_a_damaged_index_starts_afresh_and_leaks_no_files(place, warnings, kind, while_open):
    store = place.open()
    put_chain(store, 1, 3)
    if not while_open:
        store.close()
    INDEX_DAMAGE[kind](place.index)
    store = store if while_open else place.open()
    record = put(store, None, [2])
    assert store.records() == [record]
    assert list((place.root / "state").iterdir()) == [place.file(record)]
    (warning,) = warnings()
    assert "index" in warning


@pytest.mark.parametrize(
    "edit",
    [
        "tokens = x'01000000'",
        "start = 5",
        "start = -1",
        "size = 0",
        "namespace = x'62'",
        "parent = x''",
        "used = NULL",
    ],
)
def test_a_wrong_entry_is_dropped_with_what_builds_on_it(place, warnings, edit):
    first, second, third = put_chain(place.open(), 1, 3)
    with closing(sqlite3.connect(place.index)) as database, database:
        database.execute(f"UPDATE records SET {edit} WHERE key = ?", (second.key,))
    assert place.open().records() == [first]
    assert not place.file(second).exists() and not place.file(third).exists()
    assert len(warnings()) == 1


def test_a_damaged_pin_is_dropped_alone(place, warnings):
    store = place.open()
    for name in "ab":
        store.save_pin(Pin(name, "", b"\1\0\0\0", "")).result()
    flip(next((place.root / "pins").iterdir()))
    assert len(store.pins()) == 1 and len(warnings()) == 1


def test_a_folder_deleted_under_a_server_comes_back(place):
    store = place.open()
    put(store, None, [1])
    shutil.rmtree(place.folder)
    record = put(store, None, [2])
    assert place.open().records() == [record]


@contextmanager
def files_limited_to(size):
    """Writes past this size fail half way, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("room", "size"), [(MIB, 2 * MIB), (2000, 1000)], ids=["for state", "for the index"])
def test_a_full_disk_refuses_writes_until_there_is_room(place, warnings, room, size):
    store = place.open()
    old = put(store, None, [0])
    refused = [make_record(store, None, [token], size=size) for token in (1, 2, 3)]
    with files_limited_to(room):
        results = [store.write(record, state_of(record)).result() for record in refused]
        assert holds(store, old)
    assert results == [False] * 3
    new = put(store, None, [4], size=size)
    assert keys(store.records()) == {old.key, new.key}
    assert set((place.root / "state").iterdir()) == {place.file(old), place.file(new)}
    (warning,) = warnings()
    assert "cannot write" in warning


@contextmanager
def as_ordinary_user():
    """Root ignores permissions."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_read_only_folder_still_serves(place, warnings):
    put(place.open(), None, [1])  # an ordinary user may be unable to import what this needs
    with as_ordinary_user(), tempfile.TemporaryDirectory() as scratch, Place(Path(scratch)) as place:
        store = place.open()
        chain = put_chain(store, 1, 3)
        store.close()
        for path in place.folder.rglob("*"):
            path.chmod(0o500 if path.is_dir() else 0o400)
        before = snapshot(place.folder)

        store = place.open()
        assert store.records() == chain and all(holds(store, record) for record in chain)
        assert store.write(make_record(store, None, [2], size=1), b"x").result() is False
        store.delete([chain[-1].key])
        store.close()
        assert snapshot(place.folder) == before
    (warning,) = warnings()
    assert "cannot write" in warning


def test_another_users_folder_is_not_trusted(place, warnings, monkeypatch):
    place.open().close()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert place.open() is None
    assert "another user" in warnings()[0]


def mutate(path, rng):
    content = bytearray(path.read_bytes())
    # Most of an index is padding, so aim near the bytes that say something.
    at = rng.choice([position for position, byte in enumerate(content) if byte] or [0])
    match rng.choice(["flip"] * 5 + ["cut", "zero", "noise", "move"]) if content else "noise":
        case "flip":
            content[at] ^= 1 << rng.randrange(8)
        case "cut":
            del content[at:]
        case "zero":
            content[at : at + 64] = bytes(64)
        case "noise":
            content[at : at + 16] = rng.randbytes(16)
        case "move":
            content[at : at + 200] = content[(source := rng.randrange(len(content))) : source + 200]
    path.write_bytes(content)


def test_no_mutation_makes_the_store_fail_or_lie(place, caplog):
    store = place.open()
    chains = [put_chain(store, seed, 4, size=100) for seed in range(6)]
    truth = {record.key: record for chain in chains for record in chain}
    store.save_pin(pin := Pin("id", "", b"\1\0\0\0", "label"))
    store.close()
    original = shutil.copytree(place.root, place.path / "original")
    survivors = 0
    for seed in range(int(os.environ.get("KEEPWARM_FUZZ_ROUNDS", 60))):
        rng = random.Random(seed)
        shutil.rmtree(place.root)
        shutil.copytree(original, place.root)
        files = sorted(path for path in place.root.rglob("*") if path.is_file() and path.name != "VERSION")
        for _ in range(rng.randint(1, 4)):
            mutate(rng.choice([place.index, place.index, rng.choice(files)]), rng)

        store = place.open(cap=MIB)
        for record in store.records():
            assert record[:6] == truth[record.key][:6], seed
            try:
                assert holds(store, record), seed
                survivors += 1
            except Unreadable:
                pass
        assert store.pins() in ([pin], [])
        big = make_record(store, None, [99], size=700_000)  # to make it evict
        store.write(big, state_of(big))
        store.close()
        upkeep.verify(Folder(place.folder))
        assert upkeep.verify(Folder(place.folder)).faults == [], seed
        assert not [record for record in caplog.records if record.levelname == "ERROR"], seed
    assert survivors
