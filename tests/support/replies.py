"""Parses a reply, and adds its events up as a client does."""

from dataclasses import dataclass, field

from keepwarm.chat.reply.events import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart
from keepwarm.chat.reply.parser import ReplyParser


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)

    def add(self, events):
        for event in events:
            match event:
                case ReasoningDelta(text):
                    self.reasoning += text
                case ContentDelta(text):
                    self.content += text
                case ToolCallStart(name):
                    self.calls.append((name, ""))
                case ArgumentsDelta(text):
                    name, arguments = self.calls[-1]
                    self.calls[-1] = (name, arguments + text)
        return self


def parse(format, conversation, chunks, opener="", split_reasoning=True):
    parser, reply = ReplyParser(format, conversation, opener, split_reasoning), Reply()
    for chunk in chunks:
        reply.add(parser.feed(chunk))
    return reply.add(parser.finish())


def split(text, random, longest=8):
    at = 0
    while at < len(text):
        length = random.randint(1, longest)
        yield text[at : at + length]
        at += length


def admits(constraint, vocabulary, text):
    """Whether the constraint takes the text as a whole reply, its markers as tokens where there are any."""
    for token in vocabulary.encode(text, parse_special=True):
        if not constraint.allows(token):
            return False
        constraint.accept(token)
    return constraint.allows(vocabulary.eos)
