"""What it costs to read, render, tokenise and constrain a usual request, and one ten times as large.

python -m benchmarks.limits
"""

import json
import random
import time
import tracemalloc
from contextlib import closing

from keepwarm.api.body import parse
from keepwarm.api.protocols.chat import ChatBody
from keepwarm.runtime.service import Service
from keepwarm.settings import MIB, CacheSettings, EngineSettings, Settings
from tests.support.models import random_model

WORDS = ["build", "test", "file", "cache", "token", "slot", "state", "model", "server", "error", "value"]
ROLES = ("user", "assistant")
_random = random.Random(0)


def words(count: int, separator: str = " ") -> str:
    """New each time, so that no cache helps."""
    return separator.join(_random.choices(WORDS, k=count))


def schema(count: int) -> dict:
    properties = {words(5, "_"): {"type": "string", "description": words(15)} for _ in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count: int) -> list[dict]:
    functions = ({"name": f"f{n}", "description": words(80), "parameters": schema(4)} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]


# What grows, how many of it are usual, and the fields of a body with n of it.
CASES = {
    "messages of 100 words": (
        200,
        lambda n: {"messages": [{"role": ROLES[i % 2], "content": words(100)} for i in range(n + 1)]},
    ),
    "words in one message": (20_000, lambda n: {"messages": [{"role": "user", "content": words(n)}]}),
    "unbroken characters": (20_000, lambda n: {"messages": [{"role": "user", "content": words(n, "")[:n]}]}),
    "tools": (30, lambda n: {"tools": tools(n)}),
    "tools, with a call forced": (30, lambda n: {"tools": tools(n), "tool_choice": "required"}),
    "properties in a schema": (20, lambda n: {"json_schema": schema(n)}),
    "options in a grammar": (
        500,
        lambda n: {"grammar": "root ::= " + " | ".join(f'"{words(4)}"' for _ in range(n))},
    ),
    "biases": (1000, lambda n: {"logit_bias": dict.fromkeys(range(n), -1)}),
}


def cost(service: Service, fields, count: int) -> tuple[float, float]:
    """The least CPU milliseconds of three runs, and the peak MiB that Python allocates in a fourth."""
    bodies = [
        json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields(count)}) for _ in range(4)
    ]
    seconds = []
    for body in bodies[:3]:
        began = time.process_time()
        parse(ChatBody, body.encode()).prepare(service, "")
        seconds.append(time.process_time() - began)
    tracemalloc.start()
    parse(ChatBody, bodies[3].encode()).prepare(service, "")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1000 * min(seconds), peak / MIB


if __name__ == "__main__":
    engine = EngineSettings(context=4096, threads=1)
    with closing(
        Service(Settings(random_model("dense"), engine=engine, cache=CacheSettings(disk=0)))
    ) as service:
        print("| Usual request | CPU ms | At 10 times | MiB | At 10 times |\n|---|---|---|---|---|")
        for name, (count, fields) in CASES.items():
            (ms, mib), (more_ms, more_mib) = cost(service, fields, count), cost(service, fields, 10 * count)
            print(f"| {count:,} {name} | {ms:.1f} | {more_ms:.0f} | {mib:.2f} | {more_mib:.1f} |", flush=True)
