"""A flag: its names, its variable, and what it does to the options."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from keepwarm.cli.values import boolean
from keepwarm.errors import SetupError


@dataclass(frozen=True)
class Flag:
    spelling: (
        str  # the names, then a placeholder if it takes a value: "-c --ctx-size N"; "[N]" may be left out
    )
    target: str  # the option it sets: "engine.context"
    parse: Callable[[str], Any]  # raises ValueError. A switch gets "on", or "off" by a name in `opposite`
    help: str = ""  # none: left out of --help
    env: str = ""  # after LLAMA_ARG_, unless it starts with LLAMA_
    opposite: str = ""
    adds: bool = False  # a repeat adds to the tuple or mapping, where other flags replace the value

    @property
    def names(self) -> list[str]:
        return [word for word in self.spelling.split() if word.startswith("-")]

    @property
    def placeholder(self) -> str | None:
        last = self.spelling.split()[-1]
        return None if last.startswith("-") else last

    @property
    def variable(self) -> str:
        return self.env if self.env.startswith("LLAMA_") or not self.env else f"LLAMA_ARG_{self.env}"

    @property
    def opposite_variable(self) -> str:
        return f"LLAMA_ARG_NO_{self.env}" if self.env and self.opposite else ""


@dataclass(frozen=True)
class Given:
    """One use of a flag, on the command line or in the environment."""

    flag: Flag
    name: str  # as the user wrote it
    text: str

    def value(self) -> Any:
        try:
            return self.flag.parse(self.text)
        except ValueError as error:
            raise SetupError(f"{self.name}: {error}") from error


def add_flag(group: argparse._ActionsContainer, flag: Flag) -> None:
    """Uses of the flag collect, in order, in the parsed arguments' `given`."""

    class Collect(argparse.Action):
        def __call__(self, _: Any, arguments: Any, text: Any, name: str | None = None) -> None:
            if not isinstance(text, str):
                text = "off" if name in flag.opposite.split() else "on"
            arguments.given = [*arguments.given, Given(flag, name or "", text)]

    placeholder = flag.placeholder
    optional = placeholder is not None and placeholder.startswith("[")
    group.add_argument(
        *flag.names,
        *flag.opposite.split(),
        action=Collect,
        dest="given",
        default=[],
        nargs=0 if placeholder is None else "?" if optional else None,
        metavar=placeholder[1:-1] if placeholder and optional else placeholder,
        help=flag.help or argparse.SUPPRESS,
    )


def from_environment(flags: Iterable[Flag], environment: Mapping[str, str]) -> list[Given]:
    """An empty variable counts as unset."""
    given = []
    for flag in flags:
        if environment.get(flag.opposite_variable):
            given.append(Given(flag, flag.opposite_variable, "off"))
        elif (text := environment.get(flag.variable)) and (flag.placeholder or flag.opposite or _is_on(text)):
            given.append(Given(flag, flag.variable, text))
    return given


def _is_on(text: str) -> bool:
    try:
        return boolean(text)
    except ValueError:
        return False
