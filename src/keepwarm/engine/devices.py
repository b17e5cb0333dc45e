"""The processors that this build of the engine can use."""

from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

import llama_cpp

from keepwarm.engine.ggml import function
from keepwarm.errors import SetupError

_GPU_TYPES = (1, 2)  # dedicated and integrated

_count = function("ggml_backend_dev_count", c_size_t)
_device = function("ggml_backend_dev_get", c_void_p, c_size_t)
_type = function("ggml_backend_dev_type", c_int, c_void_p)
_name = function("ggml_backend_dev_name", c_char_p, c_void_p)
_description = function("ggml_backend_dev_description", c_char_p, c_void_p)
_memory = function("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
_buffer_type = function("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
_buffer_type_name = function("ggml_backend_buft_name", c_char_p, c_void_p)


@dataclass(frozen=True)
class Gpu:
    pointer: int
    name: str
    description: str
    free: int  # bytes
    total: int


def gpus(names: tuple[str, ...] | None = None) -> list[Gpu]:
    """The GPUs with these names, or all of them."""
    found = {gpu.name: gpu for gpu in (_gpu(device) for device in _devices() if _type(device) in _GPU_TYPES)}
    for name in names or ():
        if name not in found:
            raise SetupError(f"--device: there is no {name}; the engine has {', '.join(found) or 'no GPU'}")
    return [found[name] for name in (found if names is None else names)]


def buffer_type(name: str) -> int:
    types: list[int] = [pointer for pointer in map(_buffer_type, _devices()) if pointer]
    found = {_buffer_type_name(pointer).decode(): pointer for pointer in types}
    if name not in found:
        raise SetupError(f"--override-tensor: there is no {name}; the engine has {', '.join(found)}")
    return found[name]


def _devices() -> list[int]:
    llama_cpp.llama_backend_init()
    return [_device(index) for index in range(_count())]


def _gpu(device: int) -> Gpu:
    free, total = c_size_t(), c_size_t()
    _memory(device, byref(free), byref(total))
    return Gpu(device, _name(device).decode(), _description(device).decode(), free.value, total.value)
