"""Conversion refuses whatever it might get subtly wrong."""

from keepwarm.errors import SetupError


class NotConvertible(SetupError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"it has no GGUF file, and can't be converted: {reason}. Use a GGUF repository")
