"""Writes a conversation out through one template, and finds the structure of the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keepwarm.chat.boundaries import plan_flags
from keepwarm.chat.conversation import Conversation, Message
from keepwarm.chat.dialect import learn_dialect
from keepwarm.chat.ink import Ink, Masks, clean, flag
from keepwarm.chat.layout import Layout, shared_length
from keepwarm.chat.messages import template_messages, template_tools
from keepwarm.chat.switches import Switches
from keepwarm.chat.template import LimitPassed, Template
from keepwarm.chat.tokenizer import Tokenizer
from keepwarm.errors import InvalidRequest
from keepwarm.settings import ChatSettings


def is_continued(conversation: Conversation) -> bool:
    last = conversation.messages[-1]
    return last.role == "assistant" and not last.tool_calls


class Writer:
    def __init__(
        self, template: Template, tokenizer: Tokenizer, settings: ChatSettings, added_bos: str
    ) -> None:
        self._scanner, self._settings, self._added_bos = tokenizer.scanner, settings, added_bos
        self.template = template
        self.dialect = learn_dialect(lambda variables: template.render(self._defaults() | dict(variables)))
        self._switches = Switches(template.source, self._sample, settings.template_kwargs)
        self._masks = Masks(tokenizer.controls, template.source)
        self._closer = self._find_closer()

    def lay_out(self, conversation: Conversation) -> Layout:
        """The plain rendering is the text; a masked one says which of its control tokens are real."""
        plain = self._try(conversation, Ink())
        flags = plan_flags(conversation, self._masks.tags)
        flagged = self._scanner.scan(self._try(conversation, Ink(self._masks, flags)) or "", self._masks)
        if flagged.text == plain:
            return replace(flagged, text=plain)
        # The template reacted to a flag or a mask, or refused. Flags before that point still hold.
        layout = self._scanner.scan(self._write(conversation, Ink(self._masks)), self._masks)
        if plain is not None and plain != layout.text:
            unmasked = self._scanner.scan(plain)
            if unmasked.controls() == layout.controls():
                layout = unmasked
        valid = shared_length(layout.text, flagged.text)
        kept = {label: offset for label, offset in flagged.flags.items() if offset <= valid}
        return replace(layout, text=clean(layout.text), flags=kept)

    def opener(self, conversation: Conversation, text: str) -> int:
        """Where the text parts from the rendering that has no generation prompt."""
        messages = conversation.messages
        if is_continued(conversation):
            before = self._try(replace(conversation, messages=messages[:-1]), Ink(), opened=False)
            return shared_length(text, before or "")
        if "add_generation_prompt" not in self.template.variables:
            return len(text)
        # The last round is enough to show the opener, and saves a rendering of the whole history.
        answers = (n for n in reversed(range(len(messages))) if messages[n].role == "assistant")
        ending = messages[next(answers, len(messages)) :]
        brief = replace(conversation, messages=(Message("user", "?"), *ending), tools=())
        opened, closed = self._try(brief, Ink()), self._try(brief, Ink(), opened=False)
        opener = opened[shared_length(opened, closed) :] if opened and closed else ""
        if opener and text.endswith(opener):
            return len(text) - len(opener)
        closed = self._try(conversation, Ink(), opened=False)
        return len(text) if closed is None else shared_length(text, closed)

    def _try(self, conversation: Conversation, ink: Ink, *, opened: bool = True) -> str | None:
        try:
            return self._write(conversation, ink) if opened else self._render(conversation, ink, opened=False)
        except LimitPassed:
            raise
        except InvalidRequest:
            return None

    def _write(self, conversation: Conversation, ink: Ink) -> str:
        if is_continued(conversation):
            return self._write_continued(conversation, ink)
        text = self._render(conversation, ink, opened=True)
        if self._closer and text.endswith(self._closer) and conversation.messages[-1].role == "tool":
            # Gemma 4's template closes a turn that has both text and calls, and opens no other.
            asked = replace(conversation, messages=(Message("user", "?"),), tools=())
            opened, closed = (self._render(asked, ink, opened=state) for state in (True, False))
            text += opened[shared_length(opened, closed) :]
        return text

    def _write_continued(self, conversation: Conversation, ink: Ink) -> str:
        """Cuts the rendering where the last message's text ends."""
        *history, last = conversation.messages
        name, begun = ("content", last.content) if last.content.strip() else ("reasoning", last.reasoning)
        if end := len(begun.rstrip()):
            cut = ink.with_flag(f"{name}{len(history)}", end, "cut")
            text, found, _ = self._render(conversation, cut, opened=False).partition(flag("cut"))
            if found:
                return text + begun[end:]
        opened = self._render(replace(conversation, messages=tuple(history)), ink, opened=True)
        return opened + ink.text(begun)

    def _render(self, conversation: Conversation, ink: Ink, *, opened: bool) -> str:
        try:
            chosen = self._switches.chosen(conversation)
            variables = self._defaults() | {name: ink.value(value) for name, value in chosen.items()}
            variables["messages"] = template_messages(conversation.messages, self.dialect, ink)
            if conversation.tools:
                variables["tools"] = template_tools(
                    conversation.tools, self.dialect, ink, sort=self._settings.sort_tools
                )
        except RecursionError:
            raise InvalidRequest("a schema, argument or template variable is nested too deeply") from None
        variables["add_generation_prompt"] = opened
        return self.template.render(variables).removeprefix(self._added_bos)

    def _find_closer(self) -> str:
        """What ends an assistant's turn."""
        answered = Conversation((Message("user", "?"), Message("assistant", "!")))
        ink = Ink(flags={"content1": [(1, "end")]})
        closer = (self._try(answered, ink, opened=False) or "").partition(flag("end"))[2]
        return closer if closer.strip() else ""

    def _defaults(self) -> dict[str, Any]:
        return {name: Ink().value(value) for name, value in self._settings.template_kwargs.items()}

    def _sample(self, variables: Mapping[str, Any]) -> str:
        messages = template_messages([Message("user", "?")], self.dialect, Ink())
        try:
            return self.template.render(
                {**self._defaults(), **variables, "messages": messages, "add_generation_prompt": True}
            )
        except InvalidRequest:
            return ""
