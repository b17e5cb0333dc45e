"""What a folder holds, for people: counts, sizes and ages, but never a prompt's text."""

from collections import Counter
from typing import NamedTuple

from keepwarm.store.index import Index
from keepwarm.store.record import Record
from keepwarm.store.session import Session


class StoredModel(NamedTuple):
    identity: bytes
    name: str
    records: list[Record]  # parents first


class StoredPrompt(NamedTuple):
    """A path from the root to a tip. Prompts that begin alike share records."""

    key: bytes
    tokens: int
    shared_tokens: int
    checkpoints: int
    size: int  # of the records that no other prompt shares
    used: float


def identities(index: Index) -> list[bytes]:
    return [
        row[0] for row in index.query("SELECT DISTINCT identity FROM records WHERE typeof(identity) = 'blob'")
    ]


def model_names(index: Index) -> dict[bytes, str]:
    known = dict(index.query("SELECT identity, CAST(ifnull(name, '') AS BLOB) FROM models"))
    return {identity: known.get(identity, b"?").decode("utf-8", "replace") for identity in identities(index)}


def stored_models(session: Session) -> list[StoredModel]:
    names = model_names(session.index)
    return [StoredModel(identity, name, session.index.read(identity)[0]) for identity, name in names.items()]


def stored_prompts(records: list[Record]) -> list[StoredPrompt]:
    forks = Counter(record.parent for record in records if record.tokens)
    checkpoints: dict[bytes, list[Record]] = {}
    for record in records:
        if not record.tokens:
            checkpoints.setdefault(record.parent, []).append(record)

    paths: dict[bytes, StoredPrompt] = {}
    for record in filter(lambda record: record.tokens, records):
        before = paths.get(record.parent, StoredPrompt(b"", 0, 0, 0, 0, 0))
        passed = sum(mark.start > record.start for mark in checkpoints.get(record.parent, ()))
        own = [record, *checkpoints.get(record.key, ())]
        shares = forks[record.parent] > 1 or record.start < before.tokens
        paths[record.key] = StoredPrompt(
            record.key,
            tokens=record.start + len(record.tokens) // 4,
            shared_tokens=record.start if shares else before.shared_tokens,
            checkpoints=before.checkpoints - passed + len(own) - 1,
            size=sum(part.size for part in own) + (0 if shares else before.size),
            used=max(part.used for part in own),
        )
    # A branch from the middle of a record leaves that record's end a tip.
    continued = {r.parent for r in records if r.tokens and r.parent and r.start == paths[r.parent].tokens}
    return [path for key, path in paths.items() if key not in continued]
