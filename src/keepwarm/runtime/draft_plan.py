"""Choosing, before anything is loaded, what drafting may take of the machine."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from keepwarm.drafting.drafter import FOLLOWER_GUESSES, FORCED_GUESSES
from keepwarm.drafting.lookup import LONGEST_DRAFT
from keepwarm.engine.fit import Needs
from keepwarm.engine.rollback import UNDOES_IN_PLACE
from keepwarm.engine.shape import Shape, read_shape
from keepwarm.engine.sizes import LayerState
from keepwarm.errors import SetupError
from keepwarm.settings import DraftSettings, EngineSettings, Settings

log = logging.getLogger(__name__)

# The engine has a graph for these heads. Only the usual ones are used with no flag.
_USUAL_HEADS = {
    *("bailingmoe3", "cohere2moe", "deepseek2", "glm4moe", "hy_v3", "mellum", "mimo2", "nemotron_h_moe"),
    *("qwen35", "qwen35moe", "qwen3next"),
}
_HEADS = _USUAL_HEADS | {
    *("deepseek32", "deepseek4", "deepseek41", "glm-dsa", "glm5-next", "qwen4exp", "step35", "xing4_0")
}
# These read the served model's layers or its pool, in ways that keepwarm does not offer.
_OTHER_DRAFTS = frozenset(("eagle3", "dflash", "gemma4-assistant"))


class DraftFile(NamedTuple):
    path: Path
    kind: Literal["head", "model"]


class DraftPlan(NamedTuple):
    needs: Needs  # what the flags call for
    extras: list[Needs]  # what is used if it fits, the best first
    file: DraftFile | None = None


def plan_drafting(settings: Settings, shape: Shape, *, uses_gpu: bool) -> DraftPlan:
    draft, engine = settings.draft, settings.engine
    if draft.is_off:
        return DraftPlan(Needs(shape, engine), [])
    file, shape = _with_file(settings, shape)
    most = draft.most or (FORCED_GUESSES if draft.is_forced else FOLLOWER_GUESSES)
    engine = replace(engine, guesses=max(LONGEST_DRAFT, most * engine.parallel if draft.is_forced else 0))
    deepest = min(most, FOLLOWER_GUESSES) if shape.architecture in UNDOES_IN_PLACE else 0

    def needs(head: bool, depth: int) -> Needs:
        loaded = shape.with_follower(shape.mtp_bytes, shape.mtp_state) if head else shape
        return Needs(loaded, replace(engine, loads_head=head, undo_depth=depth))

    if draft.is_forced and not draft.model:
        if "model" in (draft.sources or ()):
            raise SetupError("--spec-type draft-simple needs a draft model: name one with -md or -hfd")
        if not _has_head(shape):
            raise SetupError(
                f"--spec-type draft-mtp: {settings.model} has no MTP head that the engine can run; "
                "-md can name a file of one"
            )
        return DraftPlan(needs(True, deepest), [])
    if draft.is_forced and file:
        return DraftPlan(needs(False, deepest), [], file)
    has_head = bool(
        draft.sources is None and not file and shape.mtp_bytes and shape.architecture in _USUAL_HEADS
    )
    depths = dict.fromkeys((deepest, min(deepest, FORCED_GUESSES)))
    ways = [(head, depth) for head in dict.fromkeys((has_head, False)) for depth in depths] + [(has_head, 0)]
    if not (uses_gpu or file):
        # Undoing in place slows every step on a CPU. The lookup guesses too seldom to earn that back.
        ways = [(head, depth) for head, depth in ways if head]
    return DraftPlan(needs(False, 0), [needs(*way) for way in dict.fromkeys(ways) if any(way)], file)


def follower_settings(draft: DraftSettings, served: EngineSettings, *, has_file: bool) -> EngineSettings:
    """A file has its own placement and metadata. Rows are f16 unless a flag says otherwise."""
    shared = (
        "parallel",
        "threads",
        "batch_threads",
        "batch",
        "ubatch",
        "flash_attention",
        "devices",
        "load_mode",
    )
    own = EngineSettings(**{name: getattr(served, name) for name in shared}) if has_file else served
    plain = replace(own, key_type="f16", value_type="f16", guesses=0, undo_depth=0)
    return replace(plain, **draft.engine)


def _has_head(shape: Shape) -> bool:
    return shape.mtp_bytes > 0 and shape.architecture in _HEADS


def _with_file(settings: Settings, served: Shape) -> tuple[DraftFile | None, Shape]:
    """The file that -md names, if it is used, and the served model's shape with it counted in."""
    draft = settings.draft
    if not (path := draft.model):
        return None, served
    if not path.is_file():
        raise SetupError(f"there is no draft model at {path}")
    engine = follower_settings(draft, settings.engine, has_file=True)
    shape = read_shape(path, engine)
    if shape.architecture in _OTHER_DRAFTS:
        log.warning("%s is not used: %s drafts are not supported", path.name, shape.architecture)
        return None, served
    if draft.sources and not draft.is_forced:
        log.warning("%s is not used: --spec-type names neither draft-simple nor draft-mtp", path.name)
        return None, served
    is_head = "head" in (draft.sources or ()) or not any(layer.tensors for layer in shape.layers[:-1])
    if is_head and not _has_head(shape):
        raise SetupError(f"{path} has no MTP head that the engine can run")
    file = DraftFile(path, "head" if is_head else "model")
    weights = shape.weights + is_head * shape.mtp_bytes
    if engine.gpu_layers == 0:
        return file, replace(served, inputs={**served.inputs, "follower": weights})
    state = LayerState(*map(sum, zip(*(layer.state for layer in shape.layers), strict=True)))
    return file, served.with_follower(weights, shape.mtp_state if is_head else state)
