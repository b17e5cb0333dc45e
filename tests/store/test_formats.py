"""Each released format version has a small store in formats/, which every later release must open whole.

`python -m tests.store.test_formats` writes the current version's. Never rewrite a released one.
"""

import shutil
import tempfile
from pathlib import Path

import pytest

from keepwarm.store import upkeep
from keepwarm.store.folder import FORMAT_VERSION, Folder
from keepwarm.store.pins import Pin
from tests.store.support import Place, holds, make_record, state_of

FORMATS = Path(__file__).parent / "formats"
PIN = Pin("tools", "team é", b"\1\0\0\0\n\0\0\0", "the tool list")


def contents(store):
    head = make_record(store, None, range(1024), size=5000, used=1.7e9, traits=3)
    return [
        head,
        make_record(store, None, [1, 2], size=0, namespace="team é"),
        make_record(store, head, [5, 6, 7], start=100, size=64),
        make_record(store, head, [], size=300),
    ]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_store_of_each_version_opens_whole(place, warnings, version):
    shutil.copytree(FORMATS / f"v{version}", place.root)
    store = place.open()
    assert store.records() == contents(store)
    assert all(holds(store, record) for record in contents(store))
    assert store.pins() == [PIN]
    assert upkeep.verify(Folder(place.folder)).faults == [] and not warnings()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Place(Path(scratch)) as place:
        store = place.open()
        for record in contents(store):
            store.write(record, state_of(record))
        store.save_pin(PIN)
        store.close()
        shutil.copytree(place.root, FORMATS / f"v{FORMAT_VERSION}", ignore=shutil.ignore_patterns("lock"))
