"""Loading a build's back ends, where they are separate libraries."""

import ctypes
import logging
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache

import keepwarm.engine.log  # noqa: F401  or ggml would print what it loads
from keepwarm.engine.amx import withdraw_amx
from keepwarm.engine.ggml import function
from keepwarm.engine.library import FOLDER
from keepwarm.errors import SetupError

log = logging.getLogger(__name__)

_CPU = 0
_GPU_BACKENDS = ("cuda", "hip", "opencl", "sycl", "vulkan")


@cache
def start_engine() -> None:
    """Call this before using a device or a model."""
    load_backends()
    withdraw_amx()
    function("llama_backend_init", None)()


def load_backends() -> None:
    """Left with none, `llama_backend_init` would run whatever libraries it finds in the working directory."""
    if function("ggml_backend_reg_count", c_size_t)():
        return  # they are linked in, as in the source build
    function("ggml_backend_load_all_from_path", None, c_char_p)(bytes(FOLDER))
    if not function("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU):
        raise SetupError(
            f"no CPU back end loads: {_load_error('cpu') or f'{FOLDER} has none for this machine'}"
        )
    for name in _GPU_BACKENDS:
        if error := _load_error(name):
            log.warning("engine: its %s back end does not load: %s", name, error)


def _load_error(backend: str) -> OSError | None:
    """A release build does not say why it skips one. Most often, a library that it needs is missing."""
    files = (file for file in FOLDER.glob(f"*ggml-{backend}*") if file.suffix in (".so", ".dll"))
    try:
        if file := min(files, default=None):
            ctypes.CDLL(str(file), winmode=0)  # on Windows, search as ggml does
    except OSError as error:
        return error
    return None
