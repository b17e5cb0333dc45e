"""Tokens' bytes to text that is safe to send."""

import codecs


class TextStream:
    """Holds back an unfinished character, and whatever may be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stop: str | None = None  # the one that was met

    def feed(self, piece: bytes, *, final: bool = False) -> str:
        text = self._held + self._decoder.decode(piece, final)
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            index, self.stop = min(found)
            return text[:index]
        safe = (
            len(text)
            if final
            else min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        )
        self._held = text[safe:]
        return text[:safe]


def _possible_start(text: str, stop: str) -> int:
    index = text.find(stop[0], max(len(text) - len(stop), 0))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
