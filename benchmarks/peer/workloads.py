"""The work that is compared. Each function serves it in steps, and yields the figures of each by name."""

import gzip
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.peer.contender import OURS, Contender, Json, chat
from tests.support.server import Server

Steps = Generator[dict[str, float], None, None]  # the other servers take their turns at each yield

# Each is one token, with its space, in SmolLM2's vocabulary, which all the models use.
WORDS = "build test file cache token state model server error value index branch merge queue window layer"
SMOLLM2_TOKEN_BYTES = 30 * 2 * 192 * 2  # layers, keys and values, width, f16
TIGHT_MIB = 84  # hybrid-small's rows for 30,000 tokens and 40 checkpoints: each distinct token once
PAUSE_SECONDS = 10
REPEATS = 5  # the scale of the workloads that take many samples from one process
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


@dataclass(frozen=True)
class Inputs:
    hybrid_small: Path
    hybrid_tiny: Path
    smollm2: Path
    conversations: Path | None


Workload = Callable[[Contender, Inputs], Steps]


def text(count: int, seed: object) -> str:
    return " ".join(random.Random(repr(seed)).choices(WORDS.split(), k=count))


def say(role: str, count: int, seed: object) -> Json:
    return {"role": role, "content": text(count, (role, seed))}


def turns(pairs: int, words: int, seed: object) -> list[Json]:
    return [say(role, words, (seed, pair)) for pair in range(pairs) for role in ("user", "assistant")]


def tool_step(step: object, words: int) -> list[Json]:
    function = {"name": "read", "arguments": json.dumps({"path": text(2, step)})}
    call = {"id": f"call_{step}", "type": "function", "function": function}
    return [
        {"role": "assistant", "reasoning_content": text(30, step), "tool_calls": [call]},
        {**say("tool", words, step), "tool_call_id": call["id"]},
    ]


def agents(contender: Contender, inputs: Inputs, ram: int = 8192, slots: int | None = 1) -> Steps:
    """Eight recorded tool-calling conversations take turns, for ten turns each."""
    assert inputs.conversations
    with gzip.open(inputs.conversations, "rt", encoding="utf-8") as lines:
        chats = random.Random(0).sample([json.loads(line) for line in lines], 8)
    ends = [
        [end for end, said in enumerate(each["messages"]) if said["role"] == "assistant"] for each in chats
    ]
    replies = []
    with contender.serve(inputs.hybrid_small, ram=ram, slots=slots) as server:
        for turn in range(10):
            for each, end in zip(chats, ends, strict=True):
                if turn < len(end):
                    messages = each["messages"][: end[turn]]
                    replies.append(chat(server, messages, tools=each["tools"], max_tokens=4))
                    yield {}
    evaluated = sum(reply["timings"]["prompt_n"] for reply, _ in replies)
    yield {"total, s": sum(seconds for _, seconds in replies), "tokens evaluated": evaluated}


def fan_out(contender: Contender, inputs: Inputs) -> Steps:
    """Four cold requests at once, with one 4,000-token system prompt."""
    requests = [[say("system", 4000, 0), say("user", 50, index)] for index in range(4)]
    with contender.serve(inputs.hybrid_small, slots=4) as server, ThreadPoolExecutor(4) as pool:
        started = time.perf_counter()
        list(pool.map(lambda messages: chat(server, messages, max_tokens=4), requests))
        yield {"total, s": time.perf_counter() - started}


def after_pause(contender: Contender, inputs: Inputs) -> Steps:
    """A ten-step tool loop with reasoning, its answer, a pause, then the user's next message."""
    messages = [say("system", 300, 0), say("user", 20, 0)]
    with contender.serve(inputs.hybrid_small) as server:
        for step in range(10):
            chat(server, messages, tools=TOOLS)
            messages += tool_step(step, 200)
        # llama-server takes no grammar beside tools unless calls are off; the prompt is the same.
        grammar = f'root ::= "{text(10, "thought")}\\n" </think> "\\n\\n{text(60, "answer")}"'
        reply, _ = chat(server, messages, tools=TOOLS, tool_choice="none", grammar=grammar, max_tokens=2000)
        answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        time.sleep(PAUSE_SECONDS)
        reply, seconds = chat(server, [*messages, answer, say("user", 20, 1)], tools=TOOLS)
    yield {"first token, s": seconds, "tokens evaluated": reply["timings"]["prompt_n"]}


def restart(contender: Contender, inputs: Inputs) -> Steps:
    """An 8,000-token prompt, a clean restart, and the same prompt."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first token cold, s", "first token after a restart, s"):
            with contender.serve(inputs.smollm2, context=8192, folder=folder) as server:
                _, seconds = chat(server, [say("system", 7950, 0), say("user", 30, 0)])
            yield {name: seconds}


def cold_prompts(seed: object) -> list[tuple[str, list[Json]]]:
    return [
        ("one long message", [say("system", 3, ("long", seed)), say("user", 1400, seed)]),
        ("200 short messages", [say("system", 3, ("short", seed)), *turns(100, 2, seed)[:-1]]),
    ]


def stream(server: Server, seed: object, count: int) -> Iterator[str]:
    body = {"prompt": text(4, seed), "n_predict": count, "ignore_eos": True, "stream": True}
    with server.client.stream("POST", "/completion", json=body) as response:
        yield from filter(None, response.raise_for_status().iter_lines())


def checkpoint_cost(contender: Contender, inputs: Inputs) -> Steps:
    """Cold prompts with the cache on, and with it off. The idle server is suspended, so it takes no core."""
    on, off = replace(contender, processes=[]), replace(contender, processes=[])
    with on.serve(inputs.hybrid_small) as cached, off.serve(inputs.hybrid_small, ram=0) as uncached:

        def seconds(contender: Contender, server: Server, messages: list[Json]) -> float:
            with contender.awake():
                _, waited = chat(server, messages)
                time.sleep(0.5)  # its idle work would otherwise delay its next request
            return waited

        sides = [(on, cached), (off, uncached)]
        for side in sides:
            seconds(*side, [say("user", 100, "warm-up")])
        for repeat in range(2 * REPEATS):
            for name, messages in cold_prompts(repeat):
                order = 1 if repeat % 2 else -1
                with_them, without = [seconds(*side, messages) for side in sides[::order]][::order]
                yield {f"{name}, cache on over cache off": with_them / without}


def cache_bytes(contender: Contender, inputs: Inputs) -> Steps:
    """Sixteen chats share 8,000 tokens and add 1,000 each. Sizes are over that of the distinct tokens."""
    head, own = 8000, 1000
    if contender.name != OURS:  # llama-server would cap the context at the model's own 8,192
        longer = ["--override-kv", "llama.context_length=int:16384"]
        contender = replace(contender, command=[*contender.command, *longer])
    with contender.serve(inputs.smollm2, context=10240) as server:
        process = psutil.Process(server.process.pid)
        chat(server, [say("system", 1, "warm-up"), say("user", 10, "warm-up")])
        before = process.memory_info().rss
        for index in range(16):
            chat(server, [say("system", head, 0), say("user", own, index)])
        chat(server, [say("system", 1, "last"), say("user", 1, "last")])
        distinct = (head + 16 * own) * SMOLLM2_TOKEN_BYTES
        figures = {"growth of the process": (process.memory_info().rss - before) / distinct}
        if contender.name == OURS:
            metrics = dict(line.rsplit(" ", 1) for line in server.client.get("/metrics").text.splitlines())
            figures["cache bytes"] = float(metrics['keepwarm_cache_bytes{tier="ram"}']) / distinct
        # A cache can also be small because it has forgotten.
        reply, _ = chat(server, [say("system", head, 0), say("user", own, 0)])
    yield {**figures, "tokens evaluated when the first chat returns": reply["timings"]["prompt_n"]}


def warm_turn(contender: Contender, inputs: Inputs, messages: list[Json], **options: object) -> Steps:
    """Short turns on a long history."""
    with contender.serve(inputs.hybrid_tiny, context=106496) as server:
        for turn in range(6 * REPEATS + 1):
            messages = [*messages, say("user", 10, turn)]
            time.sleep(0.3)
            reply, seconds = chat(server, messages, **options)
            messages.append(say("assistant", 10, turn))
            outside = 1000 * seconds - reply["timings"]["prompt_ms"] - reply["timings"]["predicted_ms"]
            figures = {"outside the engine, ms": outside, "whole turn, ms": 1000 * seconds}
            yield figures if turn else {"history, tokens": reply["usage"]["prompt_tokens"]}


def warm_chat(contender: Contender, inputs: Inputs) -> Steps:
    """100,000 tokens in 200 messages."""
    return warm_turn(contender, inputs, [say("system", 500, 0), *turns(100, 492, 0)])


def warm_agent(contender: Contender, inputs: Inputs) -> Steps:
    """100,000 tokens in 1,000 messages, most of them tool calls and their results."""
    messages = [say("system", 500, 0)]
    for task in range(50):
        steps = (message for step in range(9) for message in tool_step((task, step), 170))
        messages += [say("user", 30, task), *steps, say("assistant", 50, task)]
    return warm_turn(contender, inputs, messages, tools=TOOLS)


def long_prefill(contender: Contender, inputs: Inputs) -> Steps:
    """A stream and /health, while another request prefills 16,000 tokens."""
    done, checks = threading.Event(), []

    def poll() -> None:
        while not done.wait(0.05):
            started = time.perf_counter()
            server.client.get("/health")
            checks.append(time.perf_counter() - started)

    with (
        contender.serve(inputs.hybrid_small, context=65536, slots=2) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        events = stream(server, 0, 15000)
        next(events)
        prefill = pool.submit(chat, server, [say("user", 16000, 0)])
        pool.submit(poll)
        gap, last = 0.0, time.perf_counter()
        for _ in events:
            gap, last = max(gap, time.perf_counter() - last), time.perf_counter()
            if prefill.done():
                break
        done.set()
    yield {
        "median /health, ms": 1000 * statistics.median(checks),
        "slowest /health, ms": 1000 * max(checks),
        "longest gap, s": gap,
        "prefill, s": prefill.result()[1],
    }


CACHING: dict[str, Workload] = {
    "agents": agents,
    "agents-tight": lambda contender, inputs: agents(contender, inputs, TIGHT_MIB),
    "agents-slots": lambda contender, inputs: agents(contender, inputs, slots=None),
    "fan-out": fan_out,
    "after-pause": after_pause,
    "restart": restart,
    "checkpoint-cost": checkpoint_cost,
    "cache-bytes": cache_bytes,
    "warm-chat": warm_chat,
    "warm-agent": warm_agent,
    "long-prefill": long_prefill,
}
