"""Saving and restoring on the real engine, and the traps that give wrong logits with no error."""

import random

import numpy as np
import pytest

from keepwarm.engine import probe as probing
from keepwarm.engine.context import Chunk, Context
from keepwarm.engine.model import Model
from keepwarm.engine.state import Ranges, Snapshots
from keepwarm.errors import EngineFailure, PoolFull, SetupError
from keepwarm.prompt import as_tokens
from keepwarm.settings import EngineSettings

KINDS = {"dense": "dense", "swa": "sliding-window", "hybrid": "hybrid", "recurrent": "recurrent"}
ROUNDING = 5e-3
SETTINGS = EngineSettings(parallel=3, threads=1, ubatch=64)


def ids(count, seed):
    return as_tokens(random.Random(seed).choices(range(300, 40_000), k=count))


PROMPT, OTHER = ids(300, 1), ids(300, 2)
MIDDLE = 150  # over two windows of the tiny sliding-window model, from either end


class Engine:
    def __init__(self, path):
        self.model = Model(path, SETTINGS)
        self.context = Context(self.model, SETTINGS, 1024)
        self.state = probing.probe(self.context).state

    def run(self, sequence, tokens, start=0, end=None):
        end = end or len(tokens)
        for at in range(start, end, 50):
            (logits,) = self.context.decode([Chunk(sequence, at, tokens[at : min(at + 50, end)], True)])
        return logits.copy()

    def cold(self, tokens):
        logits = self.run(2, tokens)
        self.state.clear(2)
        return logits

    def saved(self, tokens):
        """Evaluate all in sequence 0. Returns two segments and the checkpoint at the middle."""
        self.state.clear(0)
        self.run(0, tokens, 0, MIDDLE)
        checkpoint = self.state.checkpoint(0)
        self.run(0, tokens, MIDDLE)
        spans = [(0, 100), (100, 300)] if self.state.has_rows else []
        return [self.state.rows(0, *span) for span in spans], checkpoint

    def restore(self, sequence, segments, checkpoint, kept=0):
        self.state.keep_rows(sequence, 0, kept)
        for segment, (start, end) in zip(segments, [(0, 100), (100, MIDDLE)], strict=False):
            if end > kept:
                self.state.load_rows(sequence, segment, max(start, kept), end)
        if self.state.has_checkpoints:
            self.state.load_checkpoint(sequence, checkpoint)


@pytest.fixture(params=KINDS)
def engine(request, tiny_model):
    engine = Engine(tiny_model(request.param))
    engine.kind = request.param
    yield engine
    engine.context.close()
    engine.model.close()


def only(*kinds):
    return pytest.mark.parametrize("engine", kinds, indirect=True)


def drift(first, second):
    return np.abs(first - second).max()


def test_the_probe_recognises_each_kind(engine):
    assert engine.state.kind == KINDS[engine.kind]


@pytest.mark.parametrize(("sequence", "kept"), [(0, 0), (0, MIDDLE), (0, 120), (1, 0), (1, MIDDLE), (1, 40)])
def test_a_restore_rewind_or_fork_matches_a_cold_run(engine, sequence, kept):
    branch = PROMPT[:MIDDLE] + OTHER[:20]
    engine.run(1, OTHER)  # a fork must not merge with what the sequence held
    engine.restore(sequence, *engine.saved(PROMPT), kept)
    assert drift(engine.run(sequence, branch, MIDDLE), engine.cold(branch)) < ROUNDING


def test_a_fork_and_its_donor_both_go_on_in_mixed_batches(engine):
    engine.restore(1, *engine.saved(PROMPT), MIDDLE)
    first, second = PROMPT + ids(240, 3), PROMPT[:MIDDLE] + OTHER[:240]
    for step in range(0, 240, 30):
        chunks = [Chunk(index, at, tokens[at : at + 30], True) for index, tokens, at in
                  ((0, first, 300 + step), (1, second, MIDDLE + step))]  # fmt: skip
        warm = [logits.copy() for logits in engine.context.decode(chunks)]
    engine.state.clear(0)
    engine.state.clear(1)
    assert max(drift(warm[0], engine.cold(first)), drift(warm[1], engine.cold(second))) < ROUNDING


@only("dense", "swa", "hybrid")
def test_a_wrong_or_missing_segment_shows_in_the_logits(engine):
    branch = PROMPT[: MIDDLE + 5]
    (wrong, _), _ = engine.saved(OTHER)
    (head, tail), checkpoint = engine.saved(PROMPT)
    cold = engine.cold(branch)
    engine.restore(0, [wrong, tail], checkpoint)
    assert drift(engine.run(0, branch, MIDDLE), cold) > 4 * ROUNDING
    engine.state.clear(0)
    engine.state.load_rows(0, head, 0, 50)
    engine.state.load_rows(0, tail, 100, MIDDLE)
    if engine.state.has_checkpoints:
        engine.state.load_checkpoint(0, checkpoint)
    assert drift(engine.run(0, branch, MIDDLE), cold) > 4 * ROUNDING


@only("swa", "hybrid", "recurrent")
def test_a_wrong_checkpoint_shows_in_the_logits(engine):
    branch = PROMPT[: MIDDLE + 5]
    _, wrong = engine.saved(OTHER)
    engine.restore(0, engine.saved(PROMPT)[0], wrong)
    assert drift(engine.run(0, branch, MIDDLE), engine.cold(branch)) > 4 * ROUNDING


@only("swa")
def test_cutting_a_window_without_a_checkpoint_is_silently_wrong(engine):
    longer = PROMPT + OTHER + ids(300, 3)  # long enough for the window's cells to be recycled
    engine.run(0, longer)
    engine.context.remove(0, MIDDLE)
    try:
        warm = engine.run(0, PROMPT, MIDDLE, MIDDLE + 5)
    except EngineFailure:
        return  # refusing is as good
    assert drift(warm, engine.cold(PROMPT[: MIDDLE + 5])) > 4 * ROUNDING


@only("hybrid", "recurrent")
def test_cutting_recurrent_state_is_an_error(engine):
    engine.run(0, PROMPT)
    with pytest.raises(EngineFailure):
        engine.context.remove(0, MIDDLE)


@only("swa")
def test_a_batch_larger_than_a_micro_batch_never_reaches_the_engine(engine):
    with pytest.raises(ValueError, match="batch of 64"):
        engine.context.decode([Chunk(0, 0, PROMPT[:40], False), Chunk(1, 0, OTHER[:40], False)])


@only("dense", "swa", "hybrid")
def test_a_full_pool_leaves_everything_intact(engine):
    (segment, _), _ = engine.saved(PROMPT)
    engine.run(1, ids(700, 4))
    longer = PROMPT + OTHER[:50]
    with pytest.raises(PoolFull):
        engine.run(0, longer, 300)
    with pytest.raises(PoolFull):
        engine.state.load_rows(2, segment, 0, 10)  # a segment cut short needs room for all of it
    engine.state.clear(1)
    assert drift(engine.run(0, longer, 300), engine.cold(longer)) < ROUNDING


@only("hybrid")
def test_the_engine_refuses_a_truncated_blob_but_not_a_flipped_one(engine):
    _, checkpoint = engine.saved(PROMPT)
    with pytest.raises(EngineFailure, match="refused"):
        engine.state.load_checkpoint(1, checkpoint[:-10])
    flipped = bytearray(checkpoint)
    flipped[-2] ^= 0x40
    engine.state.load_checkpoint(1, bytes(flipped))  # which is why the disk store has checksums
    assert bytes(engine.state.checkpoint(1))[-4:] == flipped[-4:]


@only("dense", "swa", "hybrid")
def test_the_size_of_rows_is_known_before_they_are_copied(engine):
    engine.run(0, PROMPT)
    for span in [(0, 10), (100, 300), (290, 300)]:
        assert engine.state.rows_size(0, *span) == len(engine.state.rows(0, *span))


@only("hybrid")
def test_state_that_does_not_split_cleanly_is_never_copied_by_range(engine, monkeypatch, caplog):
    monkeypatch.setattr(probing, "HEADER", 0)  # so that the checkpoint is not the end of the whole state
    monkeypatch.setattr(Context, "copy", lambda *_: pytest.fail("this would abort the process"))
    assert probing.probe(engine.context).state.kind == "snapshots"
    assert "whole-sequence snapshots" in caplog.text


@only("dense", "swa", "hybrid")
def test_the_probe_falls_back_when_ranges_give_other_logits(engine, monkeypatch):
    load = Ranges.load_rows
    monkeypatch.setattr(
        Ranges, "load_rows", lambda self, at, rows, start, end: load(self, at, rows, start or 2, end)
    )
    assert probing.probe(engine.context).state.kind == "snapshots"


@only("hybrid")
def test_a_model_that_cannot_be_restored_at_all_is_refused(engine, monkeypatch):
    monkeypatch.setattr(Snapshots, "load_checkpoint", lambda self, sequence, state: self.clear(sequence))
    with pytest.raises(SetupError, match="faithfully"):
        probing.probe(engine.context)
