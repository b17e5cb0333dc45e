"""Grammars and JSON Schemas as a Constraint, through llguidance."""

import threading
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from keepwarm.engine.constraint import Logits
from keepwarm.engine.vocabulary import Vocabulary
from keepwarm.errors import InvalidRequest

_LIMITS = LLParserLimits(verbose_errors=False)
# Forcing would tie a reply to one tokenisation, and make `mask` stricter than `allows`.
_OPTIONS = '%llguidance {"no_forcing": true}\n'

_tokenizers: WeakKeyDictionary[Vocabulary, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


class Guidance:
    """A Lark grammar over the generated text. Build it off the event loop.

    A control token in `spelled` counts as its spelling, so a marker can be one token or several. No other
    control token is allowed. `written` is text that the prompt already holds.
    """

    def __init__(
        self, vocabulary: Vocabulary, grammar: str, spelled: frozenset[int] = frozenset(), written: str = ""
    ) -> None:
        tokenizer = _tokenizer(vocabulary)
        self._enders = vocabulary.enders
        self._banned = (vocabulary.controls - spelled) | self._enders
        self._matcher = LLMatcher(tokenizer, _OPTIONS + grammar, log_level=0, limits=_LIMITS)
        self._check()
        tokens = tokenizer.greedy_tokenize(written)
        if self._matcher.try_consume_tokens(tokens) < len(tokens):
            raise InvalidRequest(
                "the assistant message to continue doesn't begin an answer that fits the schema"
            )
        self._matcher.compute_bitmask()  # some faults show only now
        self._check()

    def allows(self, token: int) -> bool:
        if token in self._enders:
            return self._matcher.is_accepting()
        return token not in self._banned and self._matcher.validate_tokens([token]) == 1

    def mask(self, logits: Logits) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        allowed[list(self._banned)] = False
        allowed[list(self._enders)] = self._matcher.is_accepting()
        logits[~allowed] = -np.inf

    def accept(self, token: int) -> None:
        if token not in self._enders:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InvalidRequest(f"the schema can't be enforced: {reason[:300]}")


class _Pieces:
    """A vocabulary in the shape that llguidance reads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        self.special_token_ids = sorted(vocabulary.enders)
        self.eos_token_id = min(vocabulary.enders, default=0)
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing asks for a tokenisation


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    with _building:
        if vocabulary not in _tokenizers:
            _tokenizers[vocabulary] = LLTokenizer(TokenizerWrapper(_Pieces(vocabulary)))
        return _tokenizers[vocabulary]
