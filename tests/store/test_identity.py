import dataclasses
import os
import time

import gguf
import numpy as np
import pytest

from keepwarm.settings import EngineSettings
from keepwarm.store import identity
from tests.store.support import put
from tests.support.gguf_files import finish

ROPE_FIELDS = [f.name for f in dataclasses.fields(EngineSettings) if f.name.startswith(("rope_", "yarn_"))]


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "b"},
        {"state_format": "2"},
        {"key_type": "q8_0"},
        {"value_type": "q8_0"},
        {"flash_attention": "off"},
        *({name: 3} for name in ROPE_FIELDS),
    ],
    ids=str,
)
def test_what_shapes_state_keeps_it_apart(place, change):
    record = put(place.open(), None, [1])
    assert place.open(**change).records() == []
    assert place.open().records() == [record]


def test_the_name_and_other_settings_do_not_matter(place):
    record = put(place.open(), None, [1])
    renamed = (place.path / "a.gguf").rename(place.path / "renamed.gguf")
    assert place.open(model=renamed, context=99, parallel=9, threads=9, ubatch=9).records() == [record]


def test_every_part_of_a_split_model_counts(place):
    parts = [place.path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for part in parts:
        part.write_text("same")
    before = place.open(model=parts[0]).identity
    parts[2].write_text("diff")
    assert place.open(model=parts[0]).identity != before


def test_weights_are_read_once_but_a_disguised_edit_is_seen(place, monkeypatch):
    reads, read, now = [], identity._read, time.time()
    monkeypatch.setattr(identity, "_read", lambda parts: reads.append(parts) or read(parts))
    monkeypatch.setattr(time, "time", lambda: now + 60)
    before = place.open().identity
    assert place.open().identity == before and len(reads) == 1

    model = place.path / "a.gguf"
    status = model.stat()
    while model.stat().st_ctime_ns == status.st_ctime_ns:
        model.write_text("weights z")
        os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert place.open().identity != before


def test_long_rope_state_depends_on_which_side_of_its_threshold_the_context_is(place, warnings):
    model = place.path / "phi.gguf"
    writer = gguf.GGUFWriter(model, "phi3")
    writer.add_context_length(131072)
    writer.add_rope_scaling_orig_ctx_len(4096)
    writer.add_tensor("rope_factors_long.weight", np.ones(8, np.float32))
    finish(writer)
    small, edge, past, own = (place.open(model=model, context=size).identity for size in (512, 4096, 4097, 0))
    assert small == edge != past == own
    assert place.open(model=model, context=None) is None
    assert "-c" in warnings()[0]
