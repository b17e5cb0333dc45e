"""Finding what each image part of a request is, at the cost of a hash for one that was seen before."""

import base64
import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from blake3 import blake3

from keepwarm.cancellation import stop_if_cancelled
from keepwarm.chat.conversation import Conversation, Media, Message, Picture
from keepwarm.chat.images import sources
from keepwarm.chat.images.pixels import decode, file_of
from keepwarm.chat.template.memo import Memo
from keepwarm.engine.projector import Projector
from keepwarm.engine.tiles import Tile
from keepwarm.errors import ContextOverflow, InvalidRequest, UnusableImage
from keepwarm.prompt import Image
from keepwarm.settings import Settings
from keepwarm.store.documents import Shelf

DOWNLOAD_SECONDS = 20.0  # for all of one request's URLs
_NAME_CHARACTERS = 200
_TOO_MANY_BYTES = "the request's images are larger than --max-media"


class _Place(NamedTuple):
    """A message's, in its conversation."""

    history: bytes  # a digest of the messages up to it and with it
    is_answered: bool
    is_last: bool


class ImageReader:
    """For one request."""

    def __init__(self, projector: Projector, settings: Settings, shelf: Shelf, memo: Memo) -> None:
        self._projector, self._settings, self._shelf, self._memo = projector, settings.images, shelf, memo
        self._seconds_left, self._bytes_left = DOWNLOAD_SECONDS, settings.http.max_media
        self._cells = 0

    def read(self, conversation: Conversation, context: int | None = None) -> Conversation:
        """Gives each image part its image, or the reason why it has none.

        The client can mend only what its user has just attached, so only that is refused. Given the
        context's size, it refuses early what is far too long for it.
        """
        messages = list(conversation.messages)
        for index, place in _places(messages).items():
            message = messages[index]
            parts = (self._part(message, number, place, context) for number in range(len(message.media)))
            messages[index] = replace(message, media=tuple(parts))
        return replace(conversation, messages=tuple(messages))

    def image(self, data: str) -> Image:
        """From a file in base64. Raises UnusableImage."""
        file_digest, width, height = self._facts(data)
        projector, memo = self._projector, self._memo
        digest = bytes.fromhex(file_digest) + projector.digest
        tokens = projector.tokens(digest, size := (width, height))

        def encode() -> dict[int, Tile]:
            return projector.encode(tokens, size, memo.get("pixels", file_digest) or decode(file_of(data))[1])

        return Image(digest, size, tokens, data, encode)

    def _part(self, message: Message, number: int, place: _Place, context: int | None) -> Media:
        stop_if_cancelled()
        if (media := message.media[number]).kind != "image":
            return media
        try:
            if message.role not in ("user", "tool"):
                raise UnusableImage("only users and tools can show images")
            image = self.image(media.data or self._fetched(media.url, place))
        except UnusableImage as error:
            if not place.is_last or message.role != "user":
                return replace(media, problem=str(error))
            name = f" ({media.name[:_NAME_CHARACTERS]})" if media.name else ""
            count = sum(each.kind == "image" for each in message.media[: number + 1])
            raise InvalidRequest(f"image {count}{name} of the last message cannot be used: {error}") from None
        self._cells += len(image.tokens)
        if context and self._cells > 2 * context:
            raise ContextOverflow(self._cells, context)
        return Picture("image", name=media.name, offset=media.offset, image=image)

    def _facts(self, data: str) -> tuple[str, int, int]:
        """The file's digest and its size. Damage shows only in decoding, so each file is decoded once."""
        # Every turn hashes every image, and on many CPUs SHA-256 would take ten times as long.
        key = blake3(data.encode("utf-8", "replace")).hexdigest()
        if not (known := self._shelf.get("image", key)):
            try:
                size, pixels = decode(file := file_of(data))
                known = json.dumps((digest := hashlib.sha256(file).hexdigest(), *size)).encode()
                self._memo.put("pixels", digest, pixels, len(pixels))  # a new image is about to be encoded
            except UnusableImage as error:
                known = json.dumps(str(error)).encode()
            self._shelf.put("image", key, known)
        if isinstance(facts := json.loads(known), str):
            raise UnusableImage(facts)
        return facts[0], facts[1], facts[2]

    def _fetched(self, url: str, place: _Place) -> str:
        """A message that was answered keeps what its URL gave, if that is remembered: the file may change."""
        if not url:
            raise UnusableImage("its data is not in the request")
        if self._bytes_left < 0:
            raise UnusableImage(_TOO_MANY_BYTES)
        key = (url, place.history)
        if not (place.is_answered and (known := self._memo.get("image URLs", key))):
            try:
                known = base64.b64encode(self._fetch(url)).decode(), ""
            except UnusableImage as error:
                known = "", str(error)
            self._memo.put("image URLs", key, known, len(url) + len(known[0]))
        data, problem = known
        self._bytes_left -= len(data)
        if problem or self._bytes_left < 0:
            raise UnusableImage(problem or _TOO_MANY_BYTES)
        return str(data)

    def _fetch(self, url: str) -> bytes:
        settings, started = self._settings, time.monotonic()
        if url.lower().startswith("file://"):
            return sources.read_file(url, settings.folder)
        if not (settings.fetches_urls or settings.fetches_private_urls):
            raise UnusableImage("the server fetches no URLs (see --media-allow-urls)")
        try:
            return sources.download(url, self._seconds_left, private=settings.fetches_private_urls)
        finally:
            self._seconds_left -= time.monotonic() - started


def _places(messages: Sequence[Message]) -> dict[int, _Place]:
    """Of the messages with media, by index. A history leaves out instructions, which often change."""
    spoken = [index for index, message in enumerate(messages) if message.role != "system"]
    last = spoken[-1] if spoken else 0
    # A last message of the assistant's is only the start of a reply.
    reply = max((index for index in spoken[:-1] if messages[index].role == "assistant"), default=0)
    has_urls = any(media.url for message in messages for media in message.media)
    history, places = hashlib.sha256(), {}
    for index, message in enumerate(messages):
        if has_urls and message.role != "system":
            fields = (message.role, message.content, message.tool_calls, message.tool_call_id)
            history.update(repr(fields).encode())
        if message.media:
            places[index] = _Place(history.digest(), index < reply, index == last)
    return places
