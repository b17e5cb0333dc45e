"""Find out, on the loaded model, which way of saving state gives back the same logits."""

import logging
from dataclasses import dataclass

import numpy as np

from keepwarm.engine.constraint import Logits
from keepwarm.engine.context import Chunk, Context
from keepwarm.engine.state import HEADER, Ranges, Snapshots
from keepwarm.errors import EngineFailure, SetupError
from keepwarm.prompt import as_tokens

log = logging.getLogger(__name__)

_CUT, _MIDDLE, _END = 3, 8, 12
_TOLERANCE = 0.02  # the replay has the same shape, so it is all but exact; one wrong token gives 0.1


@dataclass(frozen=True)
class Probed:
    state: Snapshots
    checkpoint_bytes: int  # of a sequence long enough to fill its window


def probe(context: Context) -> Probed:
    try:
        if _splits_cleanly(context) and (probed := _trial(context, Ranges(context))):
            return probed
    except EngineFailure as error:
        log.debug("saving by range failed: %s", error)
    log.warning(
        "this model's state cannot be saved by range: using whole-sequence snapshots, which take more room"
    )
    if probed := _trial(context, Snapshots(context)):
        return probed
    raise SetupError("the engine does not restore this model's state faithfully, so it cannot be cached")


def _splits_cleanly(context: Context) -> bool:
    """Where the checkpoint is not the end of the whole state, a range copy aborts the process."""
    _evaluate(context, 0, 0, _CUT)
    whole, partial = bytes(context.get(0)), bytes(context.get(0, partial=True))
    context.remove(0)
    return whole.endswith(partial[HEADER:])


def _trial(context: Context, state: Snapshots) -> Probed | None:
    """Go back to the middle of a short prompt in each way that the cache does, and compare its end."""
    state.clear(0)
    _evaluate(context, 0, 0, _MIDDLE)
    checkpoint = state.checkpoint(0)
    expected = _evaluate(context, 0, _MIDDLE, _END)
    growth = max(state.checkpoint_size(0) - len(checkpoint), 0) // (_END - _MIDDLE)
    head, tail = (state.rows(0, *span) if state.has_rows else b"" for span in ((0, _CUT), (_CUT, _END)))

    faithful = True
    for sequence, kept in ((0, _MIDDLE), (state.count - 1, _CUT + 1), (0, 0)):
        state.keep_rows(sequence, 0, kept)
        if state.has_rows and kept < _CUT:
            state.load_rows(sequence, head, 0, _CUT)
        if state.has_rows and kept < _MIDDLE:
            state.load_rows(sequence, tail, max(kept, _CUT), _MIDDLE)
        if state.has_checkpoints:
            state.load_checkpoint(sequence, checkpoint)
        faithful &= bool(np.allclose(_evaluate(context, sequence, _MIDDLE, _END), expected, 0, _TOLERANCE))
    for sequence in range(state.count):
        state.clear(sequence)
    size = len(checkpoint) + growth * max(context.model.window - _MIDDLE, 0)
    return Probed(state, size if state.has_checkpoints else 0) if faithful else None


def _evaluate(context: Context, sequence: int, start: int, end: int) -> Logits:
    stride = max(context.model.vocabulary.size // (2 * _END), 1)
    for position in range(start, end, context.batch_size):
        tokens = as_tokens((index + 1) * stride for index in range(position, end)[: context.batch_size])
        (logits,) = context.decode([Chunk(sequence, position, tokens, True)])
    assert logits is not None
    return logits.copy()
