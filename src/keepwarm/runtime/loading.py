"""Loading a model, and giving it a pool."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from keepwarm.engine.allocation import Allocation
from keepwarm.engine.context import Context
from keepwarm.engine.cores import cores
from keepwarm.engine.devices import gpus, gpus_in_use, processor_name
from keepwarm.engine.fit import Needs, fit
from keepwarm.engine.log import engine_lines, trial
from keepwarm.engine.machine import Machine, this_machine
from keepwarm.engine.model import Model
from keepwarm.engine.params import model_params
from keepwarm.engine.projector import Projector
from keepwarm.engine.shape import read_shape
from keepwarm.errors import NotEnoughMemory, SetupError
from keepwarm.runtime.draft_plan import DraftPlan, plan_drafting
from keepwarm.runtime.drafting import LoadedFollower, load_follower
from keepwarm.runtime.hardware import describe_devices, describe_fit, warn_of_missing_gpu
from keepwarm.runtime.progress import progress_bar
from keepwarm.runtime.vision import beside
from keepwarm.settings import EngineSettings, Settings

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    settings: Settings  # with what was left open now chosen
    model: Model
    context: Context
    follower: LoadedFollower | None


def load(settings: Settings, resources: ExitStack, projector: Projector | None = None) -> Loaded:
    machine = beside(projector, this_machine())
    model_params(settings.engine)  # refuses bad flags before anything is planned from them
    shape = read_shape(settings.model, settings.engine)
    warn_of_missing_gpu(settings.engine, machine)
    uses_gpu = bool(gpus_in_use(machine.gpus, settings.engine)) and settings.engine.gpu_layers != 0
    plan = plan_drafting(settings, shape, uses_gpu=uses_gpu)
    try:
        with ExitStack() as attempt:
            loaded = _load(settings, plan, machine, attempt)
            resources.push(attempt.pop_all())
            return loaded
    except NotEnoughMemory:
        if settings.draft.is_off or settings.draft.is_forced or plan.file:
            raise
        log.warning("memory is short: trying again with none set aside for drafting")
    except SetupError as error:
        if not any(extra.engine.loads_head for extra in plan.extras):
            raise
        log.warning("trying again without the MTP head: %s", error)
    return _load(settings, DraftPlan(Needs(shape, settings.engine), []), machine, resources)


def _load(settings: Settings, plan: DraftPlan, machine: Machine, resources: ExitStack) -> Loaded:
    path, (shape, engine) = settings.model, plan.needs
    with progress_bar(f"loading {path.name}") as progress:
        chosen = fit(shape, machine, engine, settings.cache, partial(measure, path), plan.extras)
        describe_fit(settings, shape, chosen)
        if not chosen.engine.loads_head and any(extra.engine.loads_head for extra in plan.extras):
            log.info("drafting: the MTP head does not fit; --spec-type draft-mtp makes room for it")
        engine = chosen.engine
        model = resources.enter_context(closing(Model(path, engine, progress=progress)))
        with engine_lines() as lines:
            context = resources.enter_context(closing(Context(model, engine, chosen.tokens)))
    pool = Allocation.read(lines)
    describe_devices(
        replace(model.allocation, state=pool.state, work=pool.work),
        gpus_in_use(gpus(), engine),
        processor_name(),
        engine.threads or cores(),
    )
    cache = replace(settings.cache, ram=chosen.cache_ram)
    settings = replace(settings, engine=replace(engine, context=context.size), cache=cache)
    return Loaded(settings, model, context, load_follower(settings, plan.file, context, resources))


def measure(path: Path, settings: EngineSettings, tokens: int) -> Allocation | None:
    """What the engine would allocate for the pool and for a batch. It reads no weights."""
    try:
        with (
            trial(),
            closing(Model(path, settings, weightless=True)) as model,
            engine_lines() as lines,
            closing(Context(model, settings, tokens)),
        ):
            return Allocation.read(lines)
    except SetupError:
        return None  # the real load says why
