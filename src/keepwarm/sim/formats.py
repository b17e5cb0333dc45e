"""Telling a trace's format from its first object."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from keepwarm.errors import SetupError
from keepwarm.sim.blocks import BlockTrace, Workload
from keepwarm.sim.documents import read_documents
from keepwarm.sim.published import read_conversations, read_mooncake
from keepwarm.sim.recording import VERSION_KEY, Recording
from keepwarm.sim.trace import Trace


def read_trace(paths: Sequence[Path], workload: Workload) -> Trace:
    documents = itertools.chain.from_iterable(map(read_documents, paths))
    if not (first := next(documents, None)):
        raise SetupError(f"{paths[0]} is empty")
    documents = itertools.chain([first], documents)
    trace: Trace
    if VERSION_KEY in first.value:
        _refuse(workload, Workload._fields, "a recording, which is replayed as it happened")
        trace = Recording(documents)
    elif "requests" in first.value:
        _refuse(workload, ["block_size"], "a kv-cache-tester trace, which gives its own")
        trace = BlockTrace(read_conversations(documents, workload))
    elif first.value.keys() & {"hash_ids", "input_length"}:
        _refuse(workload, ["lanes", "skip", "conversations"], "a Mooncake trace, which has no conversations")
        if len(paths) > 1:
            raise SetupError("give one Mooncake trace at a time: the ids of two files cannot be compared")
        trace = BlockTrace(read_mooncake(documents, workload))
    else:
        raise first.error("not a Mooncake trace, a kv-cache-tester trace or the start of a recording")
    if not len(trace):
        filtered = workload.max_input or workload.skip
        raise SetupError("no request passes the filters" if filtered else f"{paths[0]} holds no request")
    return trace


def _refuse(workload: Workload, names: Iterable[str], kind: str) -> None:
    for name in names:
        if getattr(workload, name) is not None:
            raise SetupError(f"--{name.replace('_', '-')} does not apply to {kind}")
