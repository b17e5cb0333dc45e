"""Finding what the store has of a prompt, and adding to it."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from keepwarm.cache.node import Blob
from keepwarm.cache.sequences import State
from keepwarm.prompt import Tokens
from keepwarm.remote.bucket import Bucket, Unreachable
from keepwarm.remote.layout import BLOCK_TOKENS, Manifest, Names, Piece, checksum
from keepwarm.remote.stored import Stored
from keepwarm.store.record import Damaged, Gone

_FIRST_BLOCKS, _MOST_AT_ONCE = 4, 32


class Found(NamedTuple):
    names: Names
    path: str
    manifest: Manifest


class Catalogue:
    """Any call may raise Unreachable."""

    def __init__(self, bucket: Bucket, identity: bytes, maker: str, trusted: Container[str]) -> None:
        """`trusted` are the makers whose state this engine can use."""
        self._bucket, self._identity, self._maker, self._trusted = bucket, identity, maker, trusted

    async def find(self, namespace: str, tokens: Tokens, beyond: int = 0) -> Found | None:
        """The deepest manifest of these tokens, if it is past `beyond`.

        A conversation's last turn is near its end, so the search starts there, in rounds that double.
        """
        names = Names(self._identity, namespace, tokens)
        blocks = range(len(tokens) // BLOCK_TOKENS, beyond // BLOCK_TOKENS - 1, -1)
        count = _FIRST_BLOCKS
        while blocks:
            pages = await asyncio.gather(*(self._bucket.first_page(names.block(i)) for i in blocks[:count]))
            listed = [(names.position_of(each.path), each.path) for page in pages for each in page]
            for position, path in sorted(listed, reverse=True):
                if position > beyond and (manifest := await self._read(path)):
                    return Found(names, path, manifest)
            blocks, count = blocks[count:], min(2 * count, _MOST_AT_ONCE)
        return None

    async def publish(self, stored: Stored, read: Callable[[Blob], Awaitable[State]], since: float) -> int:
        """Upload what the store lacks, or has had since before `since`. Returns the bytes of state sent.

        Servers cut a prompt's rows in different places, so ours go on from whatever the store has.
        Pieces go before the manifests that name them. `read` may raise Unreadable.
        """
        names, sent = Names(self._identity, stored.namespace, stored.tokens), 0

        async def send(blob: Blob, start: int) -> Piece:
            nonlocal sent
            state = await read(blob)
            piece = Piece(start, blob.end, blob.size, checksum(state), self._maker, names.digest(start))
            await self._bucket.put(names.piece(piece), state)
            sent += blob.size
            return piece

        rows, reach = await self._usable_rows(stored, since) if stored.rows else ([], len(stored.tokens))
        added = [load for load in stored.rows if load.end > reach]
        if added:
            reach = added[0].start
            rows = [piece for piece in rows if piece.start < reach]
            rows += [await send(load.blob, load.start) for load in added]
        starts = {**dict.fromkeys(load.end for load in added if stored.starts_anywhere), **stored.starts}
        for position, blob in sorted(starts.items()):
            path = names.manifest(position, self._maker)
            if position > reach or not await self._is_fresh(path, since):
                checkpoint = await send(blob, position) if blob else None
                manifest = Manifest(position, [piece for piece in rows if piece.start < position], checkpoint)
                await self._bucket.put(path, manifest.encode(path))
        return sent

    async def _usable_rows(self, stored: Stored, since: float) -> tuple[list[Piece], int]:
        """The leading pieces that the store has of these rows, and how far they reach."""
        if not (found := await self.find(stored.namespace, stored.tokens)):
            return [], 0
        rows = found.manifest.rows
        fresh = await self._count_fresh(map(found.names.piece, rows), since)
        return rows[:fresh], rows[fresh].start if fresh < len(rows) else found.manifest.position

    async def _count_fresh(self, paths: Iterable[str], since: float) -> int:
        turns = asyncio.Semaphore(_MOST_AT_ONCE)

        async def is_fresh(path: str) -> bool:
            async with turns:
                return await self._is_fresh(path, since)

        return sum(takewhile(bool, await asyncio.gather(*map(is_fresh, paths))))

    async def _is_fresh(self, path: str, since: float) -> bool:
        try:
            return (await self._bucket.describe(path)).written >= since
        except Gone:
            return False

    async def _read(self, path: str) -> Manifest | None:
        if path.rpartition("-")[2] not in self._trusted:
            return None
        with suppress(Gone):
            try:
                manifest = Manifest.decode(path, await self._bucket.get(path))
            except Damaged:
                await discard(self._bucket, [path])
                return None
            return manifest if all(piece.maker in self._trusted for piece in manifest.pieces) else None
        return None


async def discard(bucket: Bucket, paths: list[str]) -> None:
    """Remove what is of no use, so that the next upload replaces it. A store that is only read keeps it."""
    with suppress(Unreachable):
        await bucket.delete(paths)
