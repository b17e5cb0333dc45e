"""kill -9 a server under load, again and again: python -m tests.store.crash_loop [--rounds N] [--seed N].

Each start must be clean and give a cold run's logits, and the folder must never pass its cap.
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from keepwarm.settings import MIB
from tests.store.support import disk_size, wait_for
from tests.store.traffic import ask, ask_cold, assert_same, complaints, tokens
from tests.support.models import KINDS, random_model
from tests.support.server import serve

CAP_MIB = 4
CLIENTS = 2
# With so little RAM, state reaches the disk by eviction, while requests are running.
FLAGS = ("--cache-disk", CAP_MIB, "--cache-ram", 1, "-np", CLIENTS, "-c", 4096)


def run(folder, kinds, rounds, seed, report=lambda line: None):
    """The models take turns, five rounds each, in one folder."""
    rng, totals, asked = random.Random(seed), Counter(), []
    for number in range(rounds):
        kind = kinds[number // 5 % len(kinds)]
        with serve(random_model(kind), "--cache-dir", folder, *FLAGS) as server:
            totals["tokens from disk"] += check_answers(server, rng, asked)
            asked = []
            with ThreadPoolExecutor(CLIENTS) as pool:
                clients = [
                    pool.submit(chat_until_killed, server, rng.random(), asked) for _ in range(CLIENTS)
                ]
                try:
                    totals["kills in a write"] += strike(server, folder, rng, asked, aim=number % 4 != 3)
                finally:
                    server.process.kill()
            for client in clients:
                client.result()
            assert server.process.wait() == -signal.SIGKILL and not complaints(server), server.log
        totals["largest size"] = max(totals["largest size"], size := disk_size(folder))
        assert size <= CAP_MIB * MIB
        report(f"round {number + 1}, {kind}: {dict(totals)}")
    return totals


def check_answers(server, rng, asked):
    """Go on with the chats that the last server had. This one is new, so what they reuse is from disk."""
    latest = {prompt[0]: prompt for prompt in asked}
    prompts = [prompt + tokens(rng.random(), 5) for prompt in list(latest.values())[-6:]]
    answers = [ask(server, prompt) for prompt in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, ask_cold(server, prompt))
    return sum(answer.cached for answer in answers)


def chat_until_killed(server, seed, asked):
    rng = random.Random(seed)
    with suppress(httpx.TransportError):
        while True:
            prompt = []
            for _ in range(3):
                prompt = prompt + tokens(rng.random(), rng.randint(50, 300))
                ask(server, prompt)
                asked.append(prompt)


def strike(server, folder, rng, asked, *, aim):
    """Leave the server frozen at a random moment; with `aim`, in a write. True if it is in one."""
    process, busy = psutil.Process(server.process.pid), folder / "keepwarm-store" / "busy"
    enough, deadline = rng.randint(12, 30), time.monotonic() + 60
    while True:
        assert time.monotonic() < deadline, f"no write was caught:\n{server.log}"
        pause = time.monotonic() + rng.uniform(0, 0.1)
        while time.monotonic() < pause and not (aim and busy.exists()):
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, 0.003))
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        assert disk_size(folder) <= CAP_MIB * MIB
        if len(asked) >= enough and (busy.exists() or not aim):
            return busy.exists()
        process.resume()
        time.sleep(0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        totals = run(
            Path(scratch), KINDS, arguments.rounds, arguments.seed, lambda line: print(line, flush=True)
        )
    assert totals["tokens from disk"] and totals["kills in a write"], "the loop proved nothing"
