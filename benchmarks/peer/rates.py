"""Plain rates of prefill and decoding, where the servers differ by less than the machine drifts in a second.

So all get the same request at once, and share the cores in short slices. Each is charged its own slices.
"""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.peer.contender import Contender, Json, chat
from benchmarks.peer.workloads import REPEATS, Inputs, cold_prompts, say, stream
from tests.support.server import Server

SLICE_SECONDS = 0.25  # several steps, since keepwarm mistimes the one in which it is suspended
REPLY_TOKENS = 100

Trial = Callable[[Server], int]  # returns the tokens that it took
Trials = Iterator[tuple[str, Trial]]
Figures = Iterator[tuple[str, str, float]]  # a contender's name, a figure's name, and its value


def prefills() -> Trials:
    """Cold prompts of about 1,400 tokens."""

    def evaluate(messages: list[Json], server: Server) -> int:
        return chat(server, messages)[0]["timings"]["prompt_n"]

    for repeat in range(REPEATS):
        for name, messages in cold_prompts(repeat):
            yield name, partial(evaluate, messages)


def decodes() -> Trials:
    """Streamed replies with default sampling."""

    def generate(repeat: int, streams: int, server: Server) -> int:
        replies = [stream(server, (repeat, streams, seed), REPLY_TOKENS) for seed in range(streams)]
        with ThreadPoolExecutor(streams) as clients:
            list(clients.map(list, replies))
        return streams * REPLY_TOKENS

    for repeat in range(2 * REPEATS):
        for name, streams in (("1 stream", 1), ("4 streams", 4)):
            yield name, partial(generate, repeat, streams)


def race(contenders: list[Contender], model: Path, trials: Trials, slots: int) -> Figures:
    with ThreadPoolExecutor(len(contenders)) as clients, ExitStack() as stack:
        servers = {}
        for each in contenders:
            with each.awake():
                servers[each.name] = stack.enter_context(each.serve(model, context=8192, slots=slots))
                chat(servers[each.name], [say("user", 100, "warm-up")])
        for figure, trial in trials:
            work = {name: clients.submit(trial, server) for name, server in servers.items()}
            for name, seconds in share_cores(contenders, work).items():
                yield name, f"{figure}, tokens/s", work[name].result() / seconds


def share_cores(contenders: list[Contender], work: Mapping[str, Future[int]]) -> dict[str, float]:
    """The seconds for which each was awake until its work was done."""
    seconds, busy = dict.fromkeys(work, 0.0), random.sample(contenders, len(contenders))
    while busy := [each for each in busy if not work[each.name].done()]:
        for each in busy:
            with each.awake():
                started = time.perf_counter()
                wait([work[each.name]], SLICE_SECONDS)
                seconds[each.name] += time.perf_counter() - started
    return seconds


RATES: dict[str, Callable[[list[Contender], Inputs], Figures]] = {
    "prefill-smollm2": lambda contenders, inputs: race(contenders, inputs.smollm2, prefills(), 1),
    "prefill-hybrid": lambda contenders, inputs: race(contenders, inputs.hybrid_small, prefills(), 1),
    "decode-smollm2": lambda contenders, inputs: race(contenders, inputs.smollm2, decodes(), 4),
    "decode-hybrid": lambda contenders, inputs: race(contenders, inputs.hybrid_small, decodes(), 4),
}
