"""llama.cpp's own messages: passed to `logging`, and kept to explain a failed call."""

import ctypes
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

log = logging.getLogger("keepwarm.engine")

_GGML_ERROR = 4
_capture = threading.local()


def _receive(level: int, text: bytes, _: object) -> None:
    line = text.decode("utf-8", "replace").strip()
    if level == _GGML_ERROR and (errors := getattr(_capture, "errors", None)) is not None:
        errors.append(line)
    if line.strip("."):
        log.debug("%s", line)


_callback = llama_cpp.llama_log_callback(_receive)
llama_cpp.llama_log_set(_callback, ctypes.c_void_p(0))


@contextmanager
def engine_errors() -> Iterator[list[str]]:
    """Collect the errors that the engine reports on this thread."""
    _capture.errors = errors = list[str]()
    try:
        yield errors
    finally:
        _capture.errors = None
