"""Real vocabularies for the prompt tests, some of them written on the spot."""

import re
import string

import gguf

from keepwarm.engine.model import Model
from keepwarm.settings import EngineSettings

# How the templates in llama.cpp spell their control tokens.
CONTROL = re.compile(
    r"<\|[\w:/ .-]+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|</?s>|<(?:start|end)_of_turn>"
    r"|<seed:[be]os>|<SPECIAL_\d+>|\]~!?b[\[\]]|\[e~\[|<\|(?:user|assistant|system)\|>"
)


def load(path):
    return Model(path, EngineSettings(), vocabulary_only=True).vocabulary


def controls_in(sources):
    roles = {f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
    return sorted(
        {found for source in sources for found in CONTROL.findall(source)} - {"<s>", "</s>"} | roles
    )


def write_sentencepiece(path, controls, user_defined=("<think>", "</think>")):
    """Bytes, letters and a few merges across words and punctuation, plus the given special tokens."""
    kinds = gguf.TokenType
    pieces = [*string.ascii_letters, *string.punctuation, "\n", "\n\n", ">\n", "\u2581", "\u2581\u2581"]
    pieces += [first + second for first in "\u2581aeinst" for second in "aeinst"]
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(pieces, kinds.NORMAL)
    tokens |= dict.fromkeys(controls, kinds.CONTROL) | dict.fromkeys(user_defined, kinds.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return load(path)
