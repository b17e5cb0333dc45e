"""Measures a body as it arrives. Media has a limit of its own, so screenshots don't use up that of text."""

import asyncio
import re

from starlette.exceptions import HTTPException

from keepwarm.api import limits
from keepwarm.settings import MIB

# The start of a string that holds a file: a data URL, or the value of a field that takes bare base64.
# Short values count as text, which also keeps the number of matches small.
_OPENING = re.compile(
    rb'"(?:data:[^",]{0,200};base64,|(?:data|file_data|base64|result)"\s{0,16}:\s{0,16}")(?=[\w+/\\-]{256})'
)
_LONGEST_OPENING = 512
_BASE64 = re.compile(rb"[\w+/=\\-]*")  # with the backslashes of JSON's escapes


class BodySize:
    def __init__(self, max_media: int) -> None:
        self._max_media = max_media
        self._scanned = self._media = 0
        self._in_media = False

    def check_declared(self, length: int) -> None:
        if length > limits.BODY_BYTES + self._max_media:
            raise HTTPException(
                413,
                f"the body is larger than {limits.BODY_BYTES} bytes of text "
                f"and {self._max_media} of media (--max-media)",
            )

    async def check(self, data: memoryview) -> None:
        """Takes all that has arrived so far. A body within the limit of text is never scanned."""
        if len(data) <= limits.BODY_BYTES:
            return
        while self._scanned + MIB < len(data):
            self._scan(data, self._scanned + MIB)
            await asyncio.sleep(0)
        self._scan(data, len(data))
        if len(data) - self._media > limits.BODY_BYTES:
            raise limits.too_much_text()
        if self._media > self._max_media:
            raise HTTPException(413, f"the body's media is larger than {self._max_media} bytes (--max-media)")

    def _scan(self, data: memoryview, end: int) -> None:
        while self._scanned < end:
            if self._in_media:
                run = _BASE64.match(data, self._scanned, end)
                assert run
                self._media += run.end() - self._scanned
                self._scanned, self._in_media = run.end(), run.end() == end
            elif opening := _OPENING.search(data, self._scanned, end):
                self._scanned, self._in_media = opening.end(), True
            else:
                self._scanned = max(self._scanned, end - _LONGEST_OPENING)  # one may have been cut in two
                return
