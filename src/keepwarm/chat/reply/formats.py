"""The reply formats of the model families, and which of them a chat template writes."""

# ruff: noqa: RUF001  (DeepSeek spells its markers with full-width bars)

from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import lru_cache

from keepwarm.chat.reply.syntax import THINK, Calls, Envelope, Frame, Literal, Reasoning, Tagged
from keepwarm.chat.reply.syntax import ReplyFormat as ReplyFormat
from keepwarm.engine.vocabulary import Vocabulary
from keepwarm.errors import SetupError

JSON = Literal()
PYTHON = Literal(quotes=('"', "'"), keywords=True, constants=("True", "False", "None"))
GEMMA = Literal(quotes=('<|"|>',), escapes=False, bare_keys=True, space="")


def _glm(name: str, signs: tuple[str, ...], gap: str) -> ReplyFormat:
    arguments = Tagged(f"<arg_key>$key</arg_key>{gap}<arg_value>", "</arg_value>", after=gap)
    calls = Calls((f"<tool_call>$name{gap}",), arguments, "</tool_call>", separator=gap)
    return ReplyFormat(name, ("<tool_call>", "<arg_key>", *signs), calls)


def _dsml(name: str, sign: str, section: str, gap: str = "") -> ReplyFormat:
    tag = f"｜DSML｜{gap}"
    parameter = f'<{tag}parameter name="$key" string="$type">'
    calls = Calls(
        opens=(f"<{tag}{section}>\n",),
        heads=(f'<{tag}invoke name="$name">\n',),
        arguments=Tagged(parameter, f"</{tag}parameter>", after="\n", types=("true", "false")),
        tail=f"</{tag}invoke>",
        empty=f'<{tag}invoke name="$name"/>',
        separator="\n",
        closes=(f"\n</{tag}{section}>",),
    )
    return ReplyFormat(name, ("｜DSML｜", sign), calls)


def _deepseek(name: str, signs: tuple[str, ...], head: str, tail: str, separator: str) -> ReplyFormat:
    calls = Calls(
        opens=("<｜tool▁calls▁begin｜>",),
        heads=(f"<｜tool▁call▁begin｜>{head}",),
        arguments=JSON,
        tail=f"{tail}<｜tool▁call▁end｜>",
        separator=separator,
        closes=("<｜tool▁calls▁end｜>",),
    )
    return ReplyFormat(name, ("<｜tool▁call▁begin｜>", *signs), calls)


def _mistral(name: str, signs: tuple[str, ...], calls: Calls) -> ReplyFormat:
    reasoning = (Reasoning("[THINK]", ("[/THINK]",)), THINK)
    return ReplyFormat(name, ("[TOOL_CALLS]", *signs), calls, reasoning, padded=False)


_MISTRAL_HEADS = ("[TOOL_CALLS]$name[ARGS]", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]")
_HARMONY_HEADS = tuple(
    f"{address}{content_type}<|message|>"
    for address in ("<|channel|>commentary to=functions.$name", "<|channel|>analysis to=functions.$name",
                    "to=functions.$name<|channel|>commentary", "to=functions.$name<|channel|>analysis")
    for content_type in (" <|constrain|>json", "", " <|constrain|> $type", " json", " code")
)  # fmt: skip

# Detection takes the first whose signs are all there, so a format comes before any looser relative.
_FORMATS = (
    ReplyFormat(
        "qwen-xml",
        ("<tool_call>", "<function=", "<parameter="),
        Calls(
            heads=("<tool_call>\n<function=$name>\n", "<function=$name>\n"),
            arguments=Tagged("<parameter=$key>", "</parameter>", padding="\n", after="\n"),
            tail="</function>\n</tool_call>",
            separator="\n",
        ),
    ),
    _glm("glm-4.7", ("</arg_key><arg_value>",), gap=""),
    _glm("glm-4.5", (), gap="\n"),
    ReplyFormat(
        "gpt-oss",
        ("<|channel|>", "<|message|>", "to=functions."),
        Calls(_HARMONY_HEADS, JSON, separator=None),
        (Reasoning("<|channel|>analysis<|message|>", ("<|end|><|start|>assistant", "<|end|>"), True),),
        Frame(
            "<|channel|>final<|message|>",
            others=(
                "<|channel|>final <|constrain|> $type<|message|>",
                "<|channel|>commentary<|message|>",
                "<|start|>assistant to=assistant",
                "<|start|>assistant",
                "<|end|>",
                "<|call|>",
            ),
        ),
        padded=False,
    ),
    ReplyFormat(
        "gemma-4",
        ("<|tool_call>call:",),
        Calls(("<|tool_call>call:$name",), GEMMA, "<tool_call|>"),
        (Reasoning("<|channel>thought", ("<channel|>",), anywhere=True),),
    ),
    _dsml("deepseek-v4.1", "｜DSML｜ calls", "calls", gap=" "),
    _dsml("deepseek-v3.2", "function_calls", "function_calls"),
    _dsml("deepseek-v4", "tool_calls", "tool_calls"),
    _deepseek("deepseek-v3", ("```json",), "function<｜tool▁sep｜>$name\n```json\n", "\n```", "\n"),
    _deepseek("deepseek-v3.1", (), "$name<｜tool▁sep｜>", "", ""),
    ReplyFormat(
        "kimi-k2",
        ("<|tool_calls_section_begin|>",),
        Calls(
            opens=("<|tool_calls_section_begin|>",),
            heads=tuple(
                f"<|tool_call_begin|>{prefix}$name:$id{gap}<|tool_call_argument_begin|>"
                for prefix in ("functions.", "")
                for gap in ("", " ")
            ),
            arguments=JSON,
            tail="<|tool_call_end|>",
            closes=("<|tool_calls_section_end|>",),
        ),
        padded=False,
    ),
    ReplyFormat(
        "kimi-k3",
        ("<|open|>", "<|close|>", "<|sep|>"),
        Calls(
            opens=("<|open|>tools<|sep|>",),
            heads=('<|open|>call tool="$name" index="$id"<|sep|>',),
            arguments=Tagged('<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>"),
            tail="<|close|>call<|sep|>",
            closes=("<|close|>tools<|sep|>",),
        ),
        (Reasoning("<|open|>think<|sep|>", ("<|close|>think<|sep|>", "<|open|>response<|sep|>")),),
        Frame("<|open|>response<|sep|>", "<|close|>response<|sep|>", True, "<|close|>message<|sep|>"),
        padded=False,
    ),
    _mistral("mistral", ("[ARGS]",), Calls(_MISTRAL_HEADS, JSON)),
    _mistral(
        "mistral-v3",
        (),
        Calls(("",), Envelope(), opens=("[TOOL_CALLS][", "[TOOL_CALLS] ["), separator=", ", closes=("]",)),
    ),
    ReplyFormat(
        "hermes",
        ("<tool_call>", "arguments", '"name"'),
        Calls(("<tool_call>\n",), Envelope(), "\n</tool_call>", separator="\n"),
    ),
    ReplyFormat(
        "llama-3",
        ("<|start_header_id|>", '"parameters": dictionary of argument name'),
        Calls(
            ("",), Envelope("name", "parameters"), opens=("", "<|python_tag|>"), separator=None, unmarked=""
        ),
        padded=False,
    ),
    ReplyFormat(
        "llama-4",
        ("<|header_start|>", "<|eot|>"),
        Calls(
            opens=("[", "<|python_start|>["),
            heads=("$name",),
            arguments=PYTHON,
            separator=", ",
            closes=("]", "]<|python_end|>"),
            unmarked="[",
        ),
        padded=False,
    ),
)
PLAIN = ReplyFormat("plain", (), None)
FORMATS = {format.name: format for format in (*_FORMATS, PLAIN)}


def choose_format(template_source: str, name: str | None = None) -> ReplyFormat:
    """The format called `name`, or else the one that the template writes."""
    if name is not None and name not in FORMATS:
        raise SetupError(f"there is no reply format {name!r}: choose from {', '.join(FORMATS)}")
    source = template_source.replace('\\"', '"')
    written = (format for format in FORMATS.values() if all(sign in source for sign in format.signs))
    format = FORMATS[name] if name else next(written)
    # Under a constraint, reasoning would be a way out of the grammar for a model that never reasons.
    known = any(block.open in source or block.closes[-1] in source for block in format.reasoning)
    return format if known or format.frame.open else replace(format, reasons=False)


@lru_cache(maxsize=32)
def spelled_controls(format: ReplyFormat, vocabulary: Vocabulary) -> frozenset[int]:
    """The control tokens in the format's markup, which the parser has to see as text."""
    markup = "\0".join(_strings(astuple(replace(format, name="", signs=())))).encode()
    candidates = vocabulary.controls - vocabulary.enders
    return frozenset(token for token in candidates if (piece := vocabulary.piece(token)) and piece in markup)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
