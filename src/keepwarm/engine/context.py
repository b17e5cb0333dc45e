"""The engine's pool of sequences: decoding, and the raw calls on their state. For one thread only.

Every place in a sequence is given as a count of tokens. The engine's own positions, which fall behind that
count after some images, are worked out here.
"""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from keepwarm.cells import Spans
from keepwarm.engine.header import read_tensor_sizes
from keepwarm.engine.log import engine_errors
from keepwarm.engine.model import Model, lacks_memory
from keepwarm.engine.params import context_params
from keepwarm.engine.tiles import Tile, decode_tile
from keepwarm.errors import EngineFailure, NotEnoughMemory, PoolFull, SetupError
from keepwarm.prompt import Tokens
from keepwarm.scope import AdapterSet
from keepwarm.settings import EngineSettings

Logits = NDArray[np.float32]
Vectors = NDArray[np.float32]

_NO_ROOM = 1
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class Chunk(NamedTuple):
    """Tokens that continue one sequence from `position`."""

    sequence: int
    position: int
    tokens: Tokens
    wants_logits: bool
    guesses: Sequence[int] = ()  # evaluated after the tokens, each with logits
    tile: Tile | None = None  # if the tokens are cells of an image's span. Such a chunk is a batch by itself

    @property
    def end(self) -> int:
        """The position after its tokens, where its guesses start."""
        return self.position + len(self.tokens)

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.guesses)


class Context:
    def __init__(self, model: Model, settings: EngineSettings, tokens: int) -> None:
        if llama_cpp.llama_model_has_encoder(model.pointer) or llama_cpp.llama_model_is_diffusion(
            model.pointer
        ):
            raise SetupError(f"{model.path} generates no text token by token; an encoder needs --embeddings")
        params = self._params(settings, tokens)
        self.architecture = model.metadata.get("general.architecture", "")
        # Its sparse attention needs flash attention, and turns dense if the pool is for several sequences.
        self.is_solitary = self.architecture == "minimax-m3" and settings.flash_attention != "off"
        if self.is_solitary:
            params.n_seq_max = 1
        params.n_outputs_max = min(params.n_seq_max + settings.guesses, params.n_batch)
        with engine_errors() as errors:
            pointer = llama_cpp.llama_init_from_model(model.pointer, params)
        if not pointer:
            refusal = NotEnoughMemory if lacks_memory(errors) else SetupError
            raise refusal(f"cannot create a context of {tokens} tokens: {'; '.join(errors[:2])}")
        memory = llama_cpp.llama_get_memory(pointer)
        if not memory:
            llama_cpp.llama_free(pointer)
            raise SetupError(f"{model.path} keeps no state between tokens; an encoder needs --embeddings")
        self.model, self._pointer, self._memory = model, pointer, memory
        self.size: int = llama_cpp.llama_n_ctx(pointer)
        # The engine aborts on a position past the end of a learned table, such as GPT-2 has.
        if self.size > model.trained_context > 0 and "position_embd.weight" in read_tensor_sizes(model.path):
            self.size = model.trained_context
        self.batch_size: int = llama_cpp.llama_n_ubatch(pointer)
        self.sequences = 1 if self.is_solitary else settings.parallel
        self.scratch = settings.parallel  # a spare sequence, which a solitary context lacks
        self.outputs = min(params.n_outputs_max, self.batch_size)  # the most rows of logits in a batch
        self.undo_depth: int = llama_cpp.llama_n_rs_seq(pointer)  # only some architectures are given any
        self.spans = [Spans()] * (settings.parallel + 1)  # of each sequence's prompt
        self._adapters: AdapterSet = ()

        self._batch = batch = llama_cpp.llama_batch_init(self.batch_size, 0, 1)
        self._tokens, self._positions, self._outputs = batch.token, batch.pos, batch.logits
        for index in range(self.batch_size):
            batch.n_seq_id[index] = 1
        self._owners = [batch.seq_id[index] for index in range(self.batch_size)]

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._pointer)

    def decode(self, chunks: Sequence[Chunk]) -> list[Logits | None]:
        """Where wanted, a row of logits for the last token and each guess. The next decode overwrites them.

        PoolFull leaves every sequence intact. After any other failure, clear those in the batch.
        """
        total = sum(chunk.size for chunk in chunks)
        # More would be split inside the engine, which corrupts a sliding window when sequences mix.
        if total > self.batch_size:
            raise ValueError(f"{total} tokens in a batch of {self.batch_size}")
        if not all(chunk.tokens for chunk in chunks):
            raise ValueError("a chunk has no tokens")
        if (rows := sum(chunk.wants_logits + len(chunk.guesses) for chunk in chunks)) > self.outputs:
            raise ValueError(f"{rows} rows of logits, where the engine has room for {self.outputs}")
        with engine_errors() as errors:
            status = self._process_tile(*chunks) if chunks and chunks[0].tile else self._process(chunks)
        if status == _NO_ROOM:
            raise PoolFull("the context pool is full")
        if status:
            raise EngineFailure(f"the engine failed to decode ({status}): {'; '.join(errors[:2])}")
        start, outputs = 0, []
        for chunk in chunks:
            last = start + len(chunk.tokens) - 1
            outputs.append(self._logits(last, 1 + len(chunk.guesses)) if chunk.wants_logits else None)
            start += chunk.size
        return outputs

    def use_adapters(self, adapters: AdapterSet) -> None:
        """For every sequence of the batches that follow."""
        if adapters != self._adapters:
            self.model.adapt(self._pointer, adapters)
            self._adapters = adapters

    def give_vectors(self) -> None:
        """From now on, keep each token's last hidden state, which an MTP head drafts from."""
        llama_cpp.llama_set_embeddings_nextn(self._pointer, True, False)

    def vectors(self, count: int) -> Vectors:
        """Those of the last batch's first tokens. The next decode overwrites them."""
        return _as_rows(llama_cpp.llama_get_embeddings_nextn(self._pointer), count, self.model.width)

    def wait(self) -> None:
        """A GPU is still at work when a decode that wants no logits returns. This waits for it."""
        llama_cpp.llama_synchronize(self._pointer)

    def copy(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, *self._range(source, start, end))

    def remove(self, sequence: int, start: int = -1, end: int = -1) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, *self._range(sequence, start, end)):
            raise EngineFailure(f"the engine cannot cut a sequence at {start}")

    def clear(self) -> None:
        for sequence in range(llama_cpp.llama_n_seq_max(self._pointer)):
            self.remove(sequence)

    def oldest(self, sequence: int) -> int:
        """The first of the engine's own positions that every layer still holds."""
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, sequence))

    def length(self, sequence: int) -> int:
        last: int = llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)
        return self.spans[sequence].index_at(last + 1)

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        size: int = llama_cpp.llama_state_seq_get_size_ext(self._pointer, sequence, partial)
        return size

    def get(self, sequence: int, *, partial: bool = False) -> memoryview:
        """A sequence's state; if `partial`, only what is valid at its last position alone."""
        try:
            state = np.empty(self.state_size(sequence, partial=partial), np.uint8)
        except MemoryError:
            raise EngineFailure("out of memory while copying state") from None
        address = state.ctypes.data_as(_BYTES)
        written = llama_cpp.llama_state_seq_get_data_ext(
            self._pointer, address, len(state), sequence, partial
        )
        if not written or written != len(state):
            raise EngineFailure("the engine failed to save a sequence")
        return state.data

    def put(self, sequence: int, state: bytes | memoryview, *, partial: bool = False) -> None:
        address = np.frombuffer(state, np.uint8).ctypes.data_as(_BYTES)
        with engine_errors() as errors:
            read = llama_cpp.llama_state_seq_set_data_ext(
                self._pointer, address, len(state), sequence, partial
            )
        if read and read == len(state):
            return
        if any("available cells" in error for error in errors):
            raise PoolFull("the context pool has no room for the saved state")
        raise EngineFailure(f"the engine refused saved state: {'; '.join(errors[:2])}")

    def _params(self, settings: EngineSettings, tokens: int) -> llama_cpp.llama_context_params:
        return context_params(settings, tokens)

    def _range(self, sequence: int, start: int, end: int) -> tuple[int, int]:
        return self.spans[sequence].position(start), self.spans[sequence].position(end)

    def _process_tile(self, chunk: Chunk) -> int:
        spans = self.spans[chunk.sequence]
        span = spans.ahead(chunk.position)
        assert span and chunk.tile
        cells, start = slice(chunk.position - span.start, chunk.end - span.start), spans.position(span.start)
        return decode_tile(self._pointer, chunk.sequence, chunk.tile, start, cells, chunk.wants_logits)

    def _process(self, chunks: Sequence[Chunk]) -> int:
        index = 0
        for sequence, start, tokens, wants_logits, guesses, _ in chunks:
            position, first_output = self.spans[sequence].position(start), len(tokens) - wants_logits
            # A plain loop: most batches are a token a stream, and numpy's calls cost more than those.
            for offset, token in enumerate((*tokens, *guesses)):
                self._tokens[index], self._positions[index] = token, position + offset
                self._owners[index][0], self._outputs[index] = sequence, offset >= first_output
                index += 1
        self._batch.n_tokens = index
        status: int = llama_cpp.llama_decode(self._pointer, self._batch)
        return status

    def _logits(self, index: int, count: int) -> Logits:
        """The engine keeps the rows together, in the batch's order."""
        return _as_rows(
            llama_cpp.llama_get_logits_ith(self._pointer, index), count, self.model.vocabulary.size
        )


def _as_rows(pointer: Any, count: int, width: int) -> NDArray[np.float32]:
    """A view of the engine's output."""
    if not pointer:
        raise EngineFailure("the engine gave no output")
    return _view(ctypes.addressof(pointer.contents), count, width)


@lru_cache(256)
def _view(address: int, count: int, width: int) -> NDArray[np.float32]:
    """Remembered, since a step's rows are nearly always where the last step's were."""
    floats = (ctypes.c_float * (count * width)).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(count, width)
