"""The engine's own grammars."""

import weakref

import llama_cpp
import numpy as np

from keepwarm.engine.candidates import Candidates
from keepwarm.engine.constraint import Logits
from keepwarm.engine.log import engine_errors
from keepwarm.engine.vocabulary import Vocabulary
from keepwarm.errors import InvalidRequest


class Gbnf:
    def __init__(self, vocabulary: Vocabulary, text: str) -> None:
        if not text.strip() or "\0" in text:
            raise InvalidRequest("the grammar is empty or holds a NUL character")
        with engine_errors() as errors:
            sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.pointer, text.encode("utf-8", "replace"), b"root"
            )
        if not sampler:
            raise InvalidRequest(
                f"the grammar is not valid GBNF: {errors[0][:300] if errors else 'it does not parse'}"
            )
        self._sampler = sampler
        weakref.finalize(self, llama_cpp.llama_sampler_free, sampler)

    def allows(self, token: int) -> bool:
        return bool(
            Candidates(np.array([token]), np.zeros(1, np.float32)).apply(self._sampler).logits[0] == 0
        )

    def mask(self, logits: Logits) -> None:
        logits[:] = Candidates(np.arange(len(logits)), logits).apply(self._sampler).logits

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, token)
