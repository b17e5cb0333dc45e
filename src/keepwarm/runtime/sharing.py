"""Opening the remote tier for the state that this engine makes."""

import logging
import time
from collections.abc import Callable

from keepwarm.builds.trial import ChildFailed
from keepwarm.engine.build import build_id
from keepwarm.engine.context import Context
from keepwarm.engine.probe import Probed
from keepwarm.engine.witness import PROMPT_TOKENS, make_witness
from keepwarm.errors import EngineFailure
from keepwarm.remote.tier import Remote
from keepwarm.remote.witnesses import Witnesses
from keepwarm.runtime.startup import on_passing_thread
from keepwarm.runtime.storing import accepts_witness, state_format
from keepwarm.settings import Settings
from keepwarm.store.identity import identify_weights, state_identity
from keepwarm.store.sizes import readable_size
from keepwarm.store.store import DiskStore

log = logging.getLogger(__name__)


def open_remote(
    settings: Settings, context: Context, probed: Probed, store: DiskStore | None, wake: Callable[[], None]
) -> Remote | None:
    """`settings` are those that loading settled on."""
    if not settings.remote.url:
        return None
    if settings.cache.ram == 0:
        log.warning("remote cache: off, since state reaches it through RAM, and --cache-ram is 0")
        return None
    try:
        began = time.monotonic()
        witness = on_passing_thread(lambda: make_witness(context, probed.state))
        pace = (time.monotonic() - began) / PROMPT_TOKENS
    except EngineFailure as error:
        probed.state.clear(0)
        log.warning("remote cache: off, since this engine could not make a witness (%s)", error)
        return None
    weights, kind = identify_weights(settings.model, store.folder if store else None), probed.state.kind

    def passes(theirs: bytes) -> bool:
        try:
            return accepts_witness(theirs, settings, weights, kind)
        except (ChildFailed, OSError):  # the machine may have no room for another process
            return False

    # Unlike the disk's identity, this one names no build: each piece names its maker.
    identity = state_identity(weights, settings.engine, state_format("remote", kind))
    log.info("remote cache: %s, up to %s", settings.remote.url, readable_size(settings.remote.size))
    remote = Remote(settings.remote, identity, Witnesses(identity, build_id(), witness, passes), store, pace)
    remote.start(wake)
    return remote
