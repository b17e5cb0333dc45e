"""Tokens and their logits, in the layout that the engine's samplers work on."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from keepwarm.engine.constraint import Logits

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates:
    def __init__(self, tokens: NDArray[np.integer], logits: Logits) -> None:
        self._rows = np.zeros(len(tokens), _CANDIDATE)
        self._rows["id"], self._rows["logit"] = tokens, logits
        data = self._rows.ctypes.data_as(llama_cpp.llama_token_data_p)
        self._array = llama_cpp.llama_token_data_array(data=data, size=len(tokens), selected=-1, sorted=False)

    def apply(self, sampler: "llama_cpp.llama_sampler_p") -> "Candidates":
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(self._array))
        return self

    @property
    def logits(self) -> Logits:
        return self._rows["logit"]

    @property
    def selected(self) -> int:
        return int(self._rows["id"][self._array.selected])
