"""A loaded model, ready for requests: what the protocols are served from."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from keepwarm.cache.plan import Query
from keepwarm.cache.prefix_cache import PrefixCache
from keepwarm.cache.sequences import Sequences
from keepwarm.cache.usage import Usage
from keepwarm.cache.work import Work
from keepwarm.chat.reply.formats import choose_format
from keepwarm.chat.template.renderer import Renderer
from keepwarm.engine.context import Context
from keepwarm.engine.probe import Probed, probe
from keepwarm.errors import ContextOverflow, InvalidRequest, QueueFull, ShuttingDown, Unavailable
from keepwarm.prompt import Prompt, extremes
from keepwarm.remote.sharing import Sharing
from keepwarm.runtime.adapters import Adapters
from keepwarm.runtime.cache_access import CacheAccess
from keepwarm.runtime.drafting import make_drafter
from keepwarm.runtime.embedding import embed_beside
from keepwarm.runtime.loading import load
from keepwarm.runtime.pace_memory import PaceMemory
from keepwarm.runtime.recording import Recorder
from keepwarm.runtime.sharing import open_remote
from keepwarm.runtime.startup import default_sampling, describe_cache, on_passing_thread, without_collection
from keepwarm.runtime.storing import open_state_store
from keepwarm.runtime.vision import load_projector
from keepwarm.runtime.worker import Worker
from keepwarm.scheduler.activity import Activity, under_way
from keepwarm.scheduler.completion import Completion
from keepwarm.scheduler.request import Finished, Request
from keepwarm.scheduler.scheduler import Scheduler, internal_error
from keepwarm.scheduler.stream import Stream
from keepwarm.settings import Settings
from keepwarm.store.documents import Documents

log = logging.getLogger(__name__)

_DISK_POLL_SECONDS = 0.005


class Occupancy(NamedTuple):
    running: int
    waiting: int
    pool: Usage  # in tokens
    ram: Usage
    disk: Usage
    evicted_bytes: int


class Service:
    stores_responses = True

    def __init__(self, settings: Settings, recorder: Recorder | None = None) -> None:
        """The service closes the recorder."""
        self.name = settings.alias or settings.model.name
        self._worker = Worker()
        self._jobs: set[Completion] = set()
        self._draining = False
        with contextlib.ExitStack() as resources:
            if recorder:
                resources.callback(recorder.close)
            self.projector = load_projector(settings, resources)
            settings, self.model, context, follower = load(settings, resources, self.projector)
            if context.sequences < settings.engine.parallel:
                log.warning("one request runs at a time: with more, this model loses its sparse attention")
                settings = replace(settings, engine=replace(settings.engine, parallel=context.sequences))
            self.settings = settings
            self.vocabulary, self.adapters = self.model.vocabulary, Adapters(settings.adapters)
            self.adapters.load_into(self.model)
            _ = self.vocabulary.enders, self.vocabulary.controls  # or the first reply waits for these scans
            self.sampling = default_sampling(self.model.metadata, settings.sampling)
            self.vocabulary.check(self.sampling.logit_bias)
            self.renderer = Renderer(self.vocabulary, self.model.metadata, settings.chat)
            self.reply_format = choose_format(
                self.renderer.source, settings.chat.reply_format, lambda chat: self.renderer.render(chat).text
            )
            if not self.reply_format.parses_tools:
                log.warning(
                    "the template's tool call format is unknown: calls stay text (see --reply-format)"
                )

            self.context = context.size
            probed = on_passing_thread(lambda: probe(context))
            describe_cache(probed, settings.cache)
            self.store = open_state_store(settings, context, probed)
            if self.store:
                resources.callback(self.store.close)
            self.remote = open_remote(settings, context, probed, self.store, self._worker.wake)
            if self.remote:
                resources.callback(self.remote.close)
            self.documents = Documents(self.store)
            drafter, sequences = make_drafter(settings, context, probed.state, follower)
            self.drafts = drafter.most > 0
            cache = self._make_cache(context, probed, sequences, recorder)
            if self.remote:
                cache.add_observer(Sharing(cache, self.remote.upload))
            self._scheduler = Scheduler(context, cache, drafter, self._worker.wake, self.remote)
            self.cache = CacheAccess(self._worker, self._scheduler, self.store, self.remote)
            self.statistics = self._scheduler.statistics
            self.embeddings = embed_beside(self.model, settings, self._worker.call_batch, resources)
            self.pace = PaceMemory(self.statistics, self.store)
            self._worker.start(self._scheduler)
            self._resources = resources.pop_all()

    def submit(self, request: Request) -> Stream:
        """Call this on the event loop. A request that cannot be served is refused here, before any event."""
        tokens = request.prompt.plain_tokens()
        if self._draining:
            raise ShuttingDown("the server is shutting down")
        self.check_health()
        if not self.adapters.serves(request.namespace):
            raise InvalidRequest("this prompt was cached under an adapter that is not loaded")
        if not tokens:
            raise InvalidRequest("the prompt is empty")
        if len(tokens) > self.context:
            raise ContextOverflow(len(tokens), self.context)
        lowest, highest = extremes(tokens)  # an image's cells are negative
        self.vocabulary.check((highest if self.projector else lowest, highest, *request.sampling.logit_bias))
        if len(self._jobs) >= self.settings.engine.parallel + self.settings.max_queue:
            raise QueueFull(f"the queue is full: {self.settings.max_queue} requests are waiting")
        stream = Stream(request.stream, self._worker.wake, lambda: len(self._jobs) > 1)
        job = Completion(request, stream, self.vocabulary, self.context, self.statistics, self._leave)
        self._jobs.add(job)
        try:
            submitted = self._worker.call(lambda: self._scheduler.submit(job))
        except ShuttingDown:
            self._jobs.discard(job)
            raise
        submitted.add_done_callback(lambda done: _end_if_failed(job, done.exception()))
        return stream

    async def warm(self, prompt: Prompt, namespace: str) -> None:
        """Restore or evaluate a prompt, as a request that generates nothing."""
        stream = self.submit(Request(prompt, max_tokens=0, namespace=namespace, stream=False))
        try:
            while not isinstance((await stream.take())[-1], Finished):
                pass
        finally:
            stream.cancel()

    def anticipate(self, prompts: list[Prompt], namespace: str) -> None:
        """Evaluate these spellings of one next turn, the likeliest first, once the server is idle."""
        prompts = [prompt for prompt in prompts if 0 < len(prompt.tokens) < self.context]
        if prompts and self.settings.cache.idle_prefill and not self._draining:
            self._worker.call(lambda: self._scheduler.anticipate(prompts, namespace))

    def note_answered(self, request: Request) -> None:
        """Its reply called no tool, so its state will not be wanted soon."""
        query = Query(request.prompt, request.namespace)
        with contextlib.suppress(ShuttingDown):
            self._worker.call(lambda: self._scheduler.cache.note_answered(query))

    def check_health(self) -> None:
        """Raises Unavailable if the engine's thread is dead or stuck. It never waits for that thread."""
        if trouble := self._worker.trouble:
            raise Unavailable(trouble)

    def occupancy(self) -> Occupancy:
        """How full the server is. It reads a few numbers, so it need not wait for the engine."""
        running = len(self._jobs.intersection(list(self._scheduler.running)))
        cells, ram, disk, evicted_bytes = self._scheduler.cache.usage()
        waiting = max(len(self._jobs) - running, 0)
        return Occupancy(running, waiting, Usage(cells, self.context), ram, disk, evicted_bytes)

    def activity(self, chosen: Callable[[str], bool]) -> list[Activity]:
        """The chosen namespaces' jobs. Like `occupancy`, it does not wait for the engine."""
        return under_way(self._scheduler, self._jobs.copy(), chosen, self.pace.seconds_per_token)

    def drain(self, seconds: float) -> None:
        """Take no more requests, and fail those that still run after `seconds`."""
        self._draining = True
        self._worker.drain(seconds)
        if self.embeddings:
            self.embeddings.drain(seconds)

    def close(self) -> None:
        """Save the cache, for as long as the disk and the remote tier make progress."""
        self._draining = True
        if not self._worker.stop():
            log.error("%s, so what only it holds cannot be saved", self._worker.trouble)
            if self.remote:
                self.remote.close()
            if self.store:
                self.store.close()
            return
        with self._resources:
            while self.remote and (work := self._scheduler.cache.save_some()) is not Work.DONE:
                time.sleep(_DISK_POLL_SECONDS if work is Work.WAITING else 0)
            for _ in self._scheduler.cache.shut_down():
                time.sleep(_DISK_POLL_SECONDS)

    def _make_cache(
        self, context: Context, probed: Probed, sequences: Sequences, recorder: Recorder | None
    ) -> PrefixCache:
        settings, state, store = self.settings.cache, probed.state, self.store
        disk = store.cap if store else 0
        observer = None
        if recorder:
            observer = on_passing_thread(lambda: recorder.begin(context, state, settings, disk))
        with without_collection():
            return PrefixCache(
                sequences, settings, time.time, store, self._ends_line, self._worker.wake, observer
            )

    def _leave(self, job: Completion) -> None:
        self._jobs.discard(job)
        self.pace.save()

    def _ends_line(self, token: int) -> bool:
        return b"\n" in self.vocabulary.piece(token)


def _end_if_failed(job: Completion, error: BaseException | None) -> None:
    if isinstance(error, ShuttingDown):
        job.end(error)
    elif error:
        log.error("a request could not be queued", exc_info=error)
        job.end(internal_error())
