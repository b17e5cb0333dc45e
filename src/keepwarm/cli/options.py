"""From flags and variables to `Settings`, for every command that runs a server."""

import argparse
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keepwarm.cli.flag import Given, add_flag, from_environment
from keepwarm.cli.flags import FLAGS
from keepwarm.cli.foreign import FOREIGN_FLAGS, IGNORED
from keepwarm.cli.logs import configure_logging
from keepwarm.errors import SetupError
from keepwarm.settings import CacheSettings, ChatSettings, EngineSettings, HttpSettings, Settings

log = logging.getLogger(__name__)

ALL_FLAGS = [*(flag for flags in FLAGS.values() for flag in flags), *FOREIGN_FLAGS]

Options = dict[str, Any]


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            add_flag(group, flag)
    for flag in FOREIGN_FLAGS:
        add_flag(parser, flag)


def read_settings(arguments: argparse.Namespace) -> Settings:
    """Check every flag, set up logging, and then download the model if that is asked for."""
    given = [*from_environment(ALL_FLAGS, os.environ), *arguments.given]
    options = _collect(use for use in given if use.flag.target != IGNORED)
    notices = {use.name: use.value() for use in given if use.flag.target == IGNORED}
    configure_logging(**{"level": logging.INFO, **options["log"]})
    for name, reason in (notices | dict.fromkeys(_unknown_variables(), "keepwarm does not know it")).items():
        log.info("ignoring %s: %s", name, reason)
    if options["older"]:
        options["engine"].setdefault("load_mode", _load_mode(**options["older"]))
    return Settings(
        **options[""] | _model(options[""], options["hub"], {use.flag.target for use in arguments.given}),
        engine=EngineSettings(**options["engine"]),
        cache=CacheSettings(**options["cache"]),
        chat=ChatSettings(**options["chat"]),
        http=HttpSettings(**options["http"]),
        sampling=options["sampling"],
    )


def hub_options(arguments: argparse.Namespace) -> Options:
    """How another machine can fetch the same model; nothing, if it was named by a path."""
    if any(use.flag.target == "model" for use in arguments.given):
        return {}
    given = [*from_environment(ALL_FLAGS, os.environ), *arguments.given]
    hub = _collect(use for use in given if use.flag.target.startswith("hub."))["hub"]
    return hub if "repo" in hub else {}


def _collect(given: Iterable[Given]) -> dict[str, Options]:
    """Values by section and name. A later use wins, so a flag overrides its variable."""
    options = defaultdict[str, Options](dict)
    for use in given:
        section, _, name = use.flag.target.rpartition(".")
        value, earlier = use.value(), options[section].get(name)
        if use.flag.adds and earlier:
            value = earlier | value if isinstance(earlier, dict) else earlier + value
        options[section][name] = value
    return options


def _unknown_variables() -> list[str]:
    known = {name for flag in ALL_FLAGS for name in (flag.variable, flag.opposite_variable)}
    return sorted(name for name in os.environ.keys() - known if name.startswith("LLAMA_ARG_"))


def _load_mode(mmap: bool = True, mlock: bool = False, direct: bool = False) -> str:
    if direct:
        return "dio"
    if mlock:
        return "mmap+mlock" if mmap else "mlock"
    return "mmap" if mmap else "none"


def _model(top: Options, hub: Options, on_command_line: set[str]) -> Options:
    path: Path | None = top.get("model")
    if {"model", "hub.repo"} <= on_command_line:
        raise SetupError("give either -m or -hf, not both")
    if "file" in hub and "repo" not in hub:
        raise SetupError("-hff needs -hf, the repository that holds the file")
    if "repo" in hub and "model" not in on_command_line:
        from keepwarm.models.hub import fetch_model

        return {"model": fetch_model(**hub), "alias": top.get("alias", hub["repo"])}
    if path is None:
        raise SetupError("name a model with -m FILE.gguf or -hf REPO[:QUANT]")
    if not path.is_file():
        raise SetupError(f"there is no model file at {path}")
    return {"model": path}
