"""Keeping weights away from the engine's AMX kernels, which give wrong logits or crash: docs/hardware.md.

`--no-repack` would do that too, but it also gives up the CPU's other fast layouts.
"""

from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p
from itertools import takewhile

from keepwarm.engine.ggml import function

_CPU = 0
_LayoutsOf = CFUNCTYPE(POINTER(c_void_p), c_void_p)


def withdraw_amx() -> None:
    """Take it out of the CPU's null-ended array of layouts, which the engine reads at each model's load."""
    cpu = function("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU)
    back_end = function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(cpu)
    find = function("ggml_backend_reg_get_proc_address", _LayoutsOf, c_void_p, c_char_p)
    layouts = find(back_end, b"ggml_backend_dev_get_extra_bufts")(cpu)
    name = function("ggml_backend_buft_name", c_char_p, c_void_p)
    kept = [layout for layout in takewhile(bool, layouts) if name(layout) != b"AMX"]
    for index, layout in enumerate([*kept, None]):
        layouts[index] = layout
