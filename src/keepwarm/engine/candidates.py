"""Tokens and their logits, in the layout that the engine's samplers work on."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from keepwarm.engine.constraint import Logits

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates:
    """One buffer, filled again for each draw."""

    def __init__(self, capacity: int) -> None:
        rows = np.empty(capacity, _CANDIDATE)
        self._ids, self.logits = rows["id"], rows["logit"]
        self._array = llama_cpp.llama_token_data_array(data=rows.ctypes.data_as(llama_cpp.llama_token_data_p))

    def apply(
        self, sampler: "llama_cpp.llama_sampler_p", tokens: NDArray[np.integer], logits: Logits
    ) -> None:
        array, count = self._array, len(tokens)
        self._ids[:count], self.logits[:count] = tokens, logits
        array.size, array.selected, array.sorted = count, -1, False
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))

    @property
    def selected(self) -> int:
        return int(self._ids[self._array.selected])
