"""Whose state this engine may use: that of each maker whose witness it passes.

A *maker* is an engine build together with the witness that it made. Other hardware rounds differently, so
servers count as one maker only if their witnesses are the same bytes.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

import xxhash

from keepwarm.remote.bucket import Bucket, Listed, Unreachable
from keepwarm.remote.layout import witness_folder
from keepwarm.store.files import seal, unseal
from keepwarm.store.record import Damaged, Gone

log = logging.getLogger(__name__)

_RETRY_SECONDS = 600.0  # after a refusal, since a large model's witness is over 100 MB


class Witnesses:
    def __init__(self, identity: bytes, build: str, own: bytes, passes: Callable[[bytes], bool]) -> None:
        """`passes` tries another maker's witness. It may take a while."""
        self.folder, self.maker = witness_folder(identity), f"{build}.{xxhash.xxh3_64_hexdigest(own)}"
        self.trusted = {self.maker}
        self._own, self._retry_at = own, -math.inf
        self._passes, self._tried = passes, {self.maker}

    async def settle(self, bucket: Bucket, listed: list[Listed], since: float) -> None:
        """Try the new witnesses in `listed`, and leave ours unless it was written after `since`."""
        written = {each.path.rpartition("/")[2]: each.written for each in listed}
        for maker in sorted({name for name in written if "-" not in name} - self._tried):
            note = f"{maker}-passed-by-{self.maker}"
            if note in written or await self._try(bucket, maker, note):
                self.trusted.add(maker)
            self._tried.add(maker)
        is_fresh = self.maker in written and written[self.maker] >= since
        if not is_fresh and time.monotonic() >= self._retry_at:
            path = f"{self.folder}/{self.maker}"
            try:
                await bucket.put(path, seal(path.encode(), self._own))
            except Unreachable:  # a server that may only read leaves none
                self._retry_at = time.monotonic() + _RETRY_SECONDS

    async def _try(self, bucket: Bucket, maker: str, note: str) -> bool:
        log.info("remote cache: checking this engine against the state that another one shares")
        path = f"{self.folder}/{maker}"
        try:
            passed = await asyncio.to_thread(self._passes, unseal(path.encode(), await bucket.get(path)))
        except (Damaged, Gone):
            passed = False
            with suppress(Unreachable):
                await bucket.delete([path])  # its maker then leaves a sound one
        if not passed:
            log.warning("remote cache: this engine cannot use what engine %s shares, and leaves it", maker)
            return False
        with suppress(Unreachable):
            await bucket.put(f"{self.folder}/{note}", b"")
        return True
