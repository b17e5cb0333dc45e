"""A `tokenizer.json`, in llama.cpp's terms."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from keepwarm.models.refusal import NotConvertible

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\u2581"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# The engine knows how to split text into words only by name. The key is the splitting steps, and
# whether a word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("gpt-2 words",), False): "gpt-2",
    (("each digit", "gpt-2 words"), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _OTHERS,), True): "llama-bpe",
    ((_WORDS + r"\p{N}" + _OTHERS,), False): "qwen2",
}


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """`size` is the rows of the embedding matrix, which is often padded."""
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    if spec["model"].get("type", "BPE") != "BPE":
        raise NotConvertible(f"its tokenizer is {spec['model']['type']}, not BPE")
    sentencepiece = bool(spec["model"].get("byte_fallback"))
    tokens, types = _vocabulary(spec, size, sentencepiece)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_adds_space(spec))
        writer.add_token_scores(_scores(spec, tokens))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(spec))
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _vocabulary(spec: Any, size: int, sentencepiece: bool) -> tuple[list[str], list[int]]:
    entries = {
        index: (text, TokenType.BYTE if sentencepiece and _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, index in spec["model"]["vocab"].items()
    }
    for added in spec.get("added_tokens") or ():
        text = added["content"]
        if text == spec["model"].get("unk_token"):
            entries[added["id"]] = text, TokenType.UNKNOWN
        elif added.get("special") or (text.startswith("<|") and text.endswith("|>")):
            entries[added["id"]] = text, TokenType.CONTROL
        else:
            entries[added["id"]] = text.replace(_SPACE, " "), TokenType.USER_DEFINED
    if max(entries) >= size:
        raise NotConvertible(f"its tokenizer has {max(entries) + 1} tokens, but its weights only {size}")
    padded = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in padded], [kind for _, kind in padded]


def _scores(spec: Any, tokens: list[str]) -> list[float]:
    """The engine joins the pair whose result scores highest, so earlier merges score higher."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(spec["model"]["merges"]):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(token, len(spec["model"]["merges"]))) for token in tokens]


def _adds_space(spec: Any) -> bool:
    adds = False
    for step in _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer")):
        if step["type"] == "Prepend":
            adds = True
        elif step["type"] == "Metaspace":
            adds = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        elif (step["type"], step.get("content")) != ("Replace", _SPACE):
            raise NotConvertible(f"its tokenizer has a {step['type']} step")
    return adds


def _pre_tokenizer(spec: Any) -> str:
    for step in _steps(spec.get("normalizer")):
        if step["type"] != "NFC":  # which nearly all text is already in
            raise NotConvertible(f"its tokenizer has a {step['type']} step")
    splits = tuple(filter(None, map(_split, _steps(spec.get("pre_tokenizer")))))
    if name := _PRE_TOKENIZERS.get((splits, bool(spec["model"].get("ignore_merges")))):
        return name
    raise NotConvertible(f"its tokenizer splits text unlike any of {', '.join(_PRE_TOKENIZERS.values())}")


def _split(step: Any) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2 words" if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "each digit"
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"


def _steps(stage: Any) -> list[Any]:
    if stage and stage["type"] == "Sequence":
        inner = stage.get("normalizers") or stage.get("pretokenizers") or ()
        return [step for part in inner for step in _steps(part)]
    return [stage] if stage else []
