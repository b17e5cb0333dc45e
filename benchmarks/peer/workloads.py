"""The work that is compared. Each function serves it once, and returns its figures by name."""

import gzip
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.peer.contender import OURS, Contender, Json, chat
from tests.support.server import Server

Figures = dict[str, float]

# Each is one token, with its space, in SmolLM2's vocabulary, which all the models use.
WORDS = "build test file cache token state model server error value index branch merge queue window layer"
SMOLLM2_TOKEN_BYTES = 30 * 2 * 192 * 2  # layers, keys and values, width, f16
TIGHT_MIB = 84  # hybrid-small's rows for 30,000 tokens and 40 checkpoints: each distinct token once
PAUSE_SECONDS = 10


@dataclass(frozen=True)
class Inputs:
    hybrid_small: Path
    hybrid_tiny: Path
    smollm2: Path
    conversations: Path | None


def text(count: int, seed: object) -> str:
    return " ".join(random.Random(repr(seed)).choices(WORDS.split(), k=count))


def say(role: str, count: int, seed: object) -> Json:
    return {"role": role, "content": text(count, (role, seed))}


def turns(pairs: int, words: int, seed: object) -> list[Json]:
    return [say(role, words, (seed, pair)) for pair in range(pairs) for role in ("user", "assistant")]


def agents(contender: Contender, inputs: Inputs, ram: int = 8192) -> Figures:
    """Eight recorded tool-calling conversations take turns, for ten turns each."""
    assert inputs.conversations
    with gzip.open(inputs.conversations, "rt", encoding="utf-8") as lines:
        chats = random.Random(0).sample([json.loads(line) for line in lines], 8)
    ends = [
        [end for end, said in enumerate(each["messages"]) if said["role"] == "assistant"] for each in chats
    ]
    with contender.serve(inputs.hybrid_small, ram=ram) as server:
        replies = [
            chat(server, each["messages"][: end[turn]], tools=each["tools"], max_tokens=4)
            for turn in range(10)
            for each, end in zip(chats, ends, strict=True)
            if turn < len(end)
        ]
    evaluated = sum(reply["timings"]["prompt_n"] for reply, _ in replies)
    return {"total, s": sum(seconds for _, seconds in replies), "tokens evaluated": evaluated}


def fan_out(contender: Contender, inputs: Inputs) -> Figures:
    """Four cold requests at once, with one 4,000-token system prompt."""
    requests = [[say("system", 4000, 0), say("user", 50, index)] for index in range(4)]
    with contender.serve(inputs.hybrid_small, slots=4) as server, ThreadPoolExecutor(4) as pool:
        started = time.perf_counter()
        list(pool.map(lambda messages: chat(server, messages, max_tokens=4), requests))
        return {"total, s": time.perf_counter() - started}


def after_pause(contender: Contender, inputs: Inputs) -> Figures:
    """A ten-step tool loop with reasoning, its answer, a pause, then the user's next message."""
    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
    messages = [say("system", 300, 0), say("user", 20, 0)]
    with contender.serve(inputs.hybrid_small) as server:
        for step in range(10):
            chat(server, messages, tools=tools)
            function = {"name": "read", "arguments": json.dumps({"path": f"file{step}"})}
            call = {"id": f"call_{step}", "type": "function", "function": function}
            messages += [
                {"role": "assistant", "reasoning_content": text(30, step), "tool_calls": [call]},
                {**say("tool", 200, step), "tool_call_id": call["id"]},
            ]
        # llama-server takes no grammar beside tools unless calls are off; the prompt is the same.
        grammar = f'root ::= "{text(10, "thought")}\\n" </think> "\\n\\n{text(60, "answer")}"'
        reply, _ = chat(server, messages, tools=tools, tool_choice="none", grammar=grammar, max_tokens=2000)
        answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        time.sleep(PAUSE_SECONDS)
        reply, seconds = chat(server, [*messages, answer, say("user", 20, 1)], tools=tools)
    return {"first token, s": seconds, "tokens evaluated": reply["timings"]["prompt_n"]}


def restart(contender: Contender, inputs: Inputs) -> Figures:
    """An 8,000-token prompt, a clean restart, and the same prompt."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first token cold, s", "first token after a restart, s"):
            with contender.serve(inputs.smollm2, context=8192, folder=folder) as server:
                _, figures[name] = chat(server, [say("system", 7950, 0), say("user", 30, 0)])
    return figures


def rates(contender: Contender, model: Path) -> Figures:
    """Cold prefill, and streamed decoding with default sampling, as the client sees them."""
    figures = {}
    with contender.serve(model, context=8192) as server:
        chat(server, [say("user", 100, "warm-up")])
        for name, messages in {
            "one long message": [say("system", 3, "long"), say("user", 2500, 0)],
            "200 short messages": [say("system", 3, "short"), *turns(100, 6, 0)[:-1]],
        }.items():
            reply, seconds = chat(server, messages)
            figures[f"prefill of {name}, tokens/s"] = reply["timings"]["prompt_n"] / seconds
    with contender.serve(model, context=8192, slots=4) as server, ThreadPoolExecutor(4) as pool:
        chat(server, [say("user", 100, "warm-up")])
        for streams, count in ((1, 300), (4, 200)):
            started = time.perf_counter()
            list(pool.map(list, [stream(server, (streams, seed), count) for seed in range(streams)]))
            figures[f"decode with {streams}, tokens/s"] = streams * count / (time.perf_counter() - started)
    return figures


def stream(server: Server, seed: object, count: int) -> Iterator[str]:
    body = {"prompt": text(4, seed), "n_predict": count, "ignore_eos": True, "seed": 1, "stream": True}
    with server.client.stream("POST", "/completion", json=body) as response:
        yield from filter(None, response.raise_for_status().iter_lines())


def checkpoint_cost(contender: Contender, inputs: Inputs) -> Figures:
    """200 short messages at once, with the RAM cache on and off."""
    figures = {}
    for name, ram in (("cache on, s", 8192), ("cache off, s", 0)):
        with contender.serve(inputs.hybrid_small, ram=ram) as server:
            chat(server, [say("user", 100, "warm-up")])
            _, figures[name] = chat(server, [say("system", 3, 0), *turns(100, 6, 0)[:-1]])
    return figures


def cache_bytes(contender: Contender, inputs: Inputs) -> Figures:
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
    return figures


def warm_turn(contender: Contender, inputs: Inputs) -> Figures:
    """The median of 15 short turns, on a history of 100,000 tokens in 200 messages."""
    messages = [say("system", 500, 0), *turns(100, 492, 0)]
    outside, whole = [], []
    with contender.serve(inputs.hybrid_tiny, context=102400) as server:
        for turn in range(16):
            messages.append(say("user", 10, turn))
            reply, seconds = chat(server, messages)
            messages.append(say("assistant", 10, turn))
            whole.append(1000 * seconds)
            outside.append(whole[-1] - reply["timings"]["prompt_ms"] - reply["timings"]["predicted_ms"])
            time.sleep(0.3)
    return {
        "outside the engine, ms": statistics.median(outside[1:]),
        "whole turn, ms": statistics.median(whole[1:]),
    }


def long_prefill(contender: Contender, inputs: Inputs) -> Figures:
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
    return {
        "median /health, ms": 1000 * statistics.median(checks),
        "slowest /health, ms": 1000 * max(checks),
        "longest gap, s": gap,
        "prefill, s": prefill.result()[1],
    }


WORKLOADS: dict[str, Callable[[Contender, Inputs], Figures]] = {
    "agents": agents,
    "agents-tight": lambda contender, inputs: agents(contender, inputs, TIGHT_MIB),
    "fan-out": fan_out,
    "after-pause": after_pause,
    "restart": restart,
    "rates-smollm2": lambda contender, inputs: rates(contender, inputs.smollm2),
    "rates-hybrid": lambda contender, inputs: rates(contender, inputs.hybrid_small),
    "checkpoint-cost": checkpoint_cost,
    "cache-bytes": cache_bytes,
    "warm-turn": warm_turn,
    "long-prefill": long_prefill,
}
