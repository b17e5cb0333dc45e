"""Calls into ggml, for which llama-cpp-python has no bindings."""

import ctypes
from typing import Any

from llama_cpp._ggml import libggml


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))
