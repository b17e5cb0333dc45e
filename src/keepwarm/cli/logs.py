"""Where log lines go, and how they look."""

import logging
from pathlib import Path

from keepwarm.errors import SetupError


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}"


def configure_logging(level: int, file: Path | None = None) -> None:
    """`level` is for keepwarm's own lines. Libraries get to say no more than warnings."""
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if file:
        try:
            handlers.append(logging.FileHandler(file, encoding="utf-8", errors="backslashreplace"))
        except OSError as error:
            raise SetupError(f"--log-file: cannot write {file}: {error.strerror}") from error
    for handler in handlers:
        handler.setFormatter(_Formatter())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=handlers, force=True)
    logging.getLogger("keepwarm").setLevel(level)
