"""Removing objects: those that are too old or too many, and those of cleared namespaces.

Any server may do either at any time. A reader that misses a piece only evaluates the prompt.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from keepwarm.errors import KeepwarmError
from keepwarm.remote.bucket import Bucket, ObjectBucket, Unreachable
from keepwarm.remote.layout import STATE, WITNESSES, namespace_of
from keepwarm.remote.stored import Stored
from keepwarm.settings import RemoteSettings

SWEEPS_PER_CAP = 16  # a server sweeps each time that it has uploaded this share of the cap, and frees as much


class Swept(NamedTuple):
    size: int
    lifetime: float  # how long a new object can expect to stay


def fits(stored: Stored, settings: RemoteSettings) -> bool:
    """A larger prompt would push out everything else, and then its own beginning."""
    return stored.size <= settings.size / 2


async def sweep(bucket: Bucket, settings: RemoteSettings, now: float) -> Swept:
    """The oldest go first. What is in use is written again halfway through its lifetime, and so stays."""
    objects = [each async for page in bucket.pages(STATE) for each in page]
    objects.sort(key=lambda each: each.written, reverse=True)
    size, limit = sum(each.size for each in objects), settings.size * (1 - 1 / SWEEPS_PER_CAP)
    # A witness must outlast the state that it vouches for.
    witnesses = [each async for page in bucket.pages(WITNESSES) for each in page]
    unwanted = [each.path for each in witnesses if each.written < now - 2 * settings.expiry]
    while objects and (size > limit or objects[-1].written < now - settings.expiry):
        size -= objects[-1].size
        unwanted.append(objects.pop().path)
    await bucket.delete(unwanted)
    if size < limit / 2:
        return Swept(size, settings.expiry)
    return Swept(size, min((now - objects[-1].written) * limit / size, settings.expiry))


class NotCleared(KeepwarmError):
    def __init__(self, reason: object) -> None:
        super().__init__(f"the remote cache could not be cleared ({reason}), and may still hold the prompts")


async def erase(bucket: ObjectBucket, chosen: Callable[[str], bool]) -> None:
    """Remove the chosen namespaces' state, whichever model or server made it. Raises NotCleared."""
    try:
        for folder in await bucket.folders(STATE):
            if (namespace := namespace_of(folder)) is not None and chosen(namespace):
                await bucket.empty(folder)
    except Unreachable as error:
        raise NotCleared(error) from None


def clear_store(url: str, chosen: Callable[[str], bool]) -> None:
    """`erase`, for a process that has no model."""
    asyncio.run(erase(ObjectBucket(url), chosen))
