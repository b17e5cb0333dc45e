"""`keepwarm cluster` on a Ray of two nodes that share nothing but an S3 store: `make two-nodes`.

    python -m tests.support.network python -m tests.cluster.two_nodes [failover] [scaling]

- failover: agents take turns on three replicas, and a busy one is killed halfway.
- scaling: a queue brings a second replica, on the other node, and it leaves again.

The agents are made up, unless --conversations names recorded ones, as for `benchmarks.cluster`.
"""

import argparse
import json
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.cluster import read_turns
from keepwarm.cluster.ingress import PromptReader
from keepwarm.gateway.calls import Call
from keepwarm.prompt import common_prefix
from keepwarm.settings import Settings
from keepwarm.sim.trace import known_lengths
from tests.api.support import CHAT, asking, words
from tests.cluster.nodes import ADDRESS, two_nodes
from tests.support.models import random_model
from tests.support.s3 import BUCKET, seaweed
from tests.support.server import serve, until

REPLICA = "x-keepwarm-replica"
HEAD = {"role": "system", "content": words(1500)}


def made_up_turns(count=6, turns=6):
    chats, played = [[HEAD] for _ in range(count)], []
    for _ in range(turns):
        for number, messages in enumerate(chats):
            messages.append({"role": "user", "content": words(300)})
            played.append((number, {"messages": messages[:], "max_tokens": 4, "temperature": 0}))
            messages.append({"role": "assistant", "content": words(20)})
    return played


def replicas(server):
    return server.client.get("/cache").json()["replicas"]


def kill(number):
    """Only among the processes of the nodes that this script started."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if f":replica-{number}" in " ".join(process.cmdline()):
                return process.kill()
    raise AssertionError(f"replica {number} was not found")


def victim(homes, machines):
    """Ray places the replicas. An idle neighbour would take over, and no work would change machine."""
    load = Counter(homes.values())
    spare = {machine for replica, machine in enumerate(machines) if replica not in load}
    return max(load, key=lambda replica: (machines[replica] not in spare, load[replica]))


def failover(cluster, model, turns):
    reader = PromptReader(Settings(model))
    prompts = [reader.query(Call("POST", CHAT, json.dumps(body).encode())).prompt.tokens for _, body in turns]
    known = known_lengths(("", tokens) for tokens in prompts)
    floor = sum(max(len(tokens) - length, 1) for tokens, length in zip(prompts, known, strict=True))
    head = min(common_prefix(prompts[0], tokens) for tokens in prompts)
    evaluated, homes, sources, causes, moved = 0, {}, Counter(), Counter(), 0
    orphans = set()
    copies = {}  # of the head: a replica may get its first request before another has uploaded that
    with cluster("--replicas", 3) as server:
        machines = [replica["machine"] for replica in replicas(server)]
        assert set(machines) == {"head", "worker"}, machines
        for turn, (number, body) in enumerate(turns):
            if turn == len(turns) // 2:
                kill(dead := victim(homes, machines))
                orphans = {chat for chat, home in homes.items() if home == dead}
            reply = server.client.post(CHAT, json=body).raise_for_status()
            cache, replica = reply.json()["cache"], int(reply.headers[REPLICA])
            if number in orphans:
                orphans.remove(number)
                moved += machines[dead] != machines[replica]
                assert cache["restored"] > head + 100, cache  # its own history too
            evaluated, homes[number] = evaluated + cache["evaluated"], replica
            copies.setdefault(replica, max(head - cache["restored"], 0) if turn else 0)
            sources.update(cache["sources"])
            causes.update(cache["causes"])
        print(*(line for line in server.log.splitlines() if "remote cache" in line), sep="\n")
        assert "is down" in server.log
    print(f"failover: {len(turns)} requests on {machines}; floor {floor:,}, shared head {head:,}")
    print(f"  evaluated {evaluated:,} ({evaluated / floor:.3f} x floor); restored {dict(sources)}")
    print(f"  {sum(copies.values()):,} of those evaluated are further copies of the head")
    print(f"  {moved} of the dead replica's conversations changed machine; causes {dict(causes)}", flush=True)
    assert evaluated - sum(copies.values()) <= 1.1 * floor and sources["remote"] > 2 * head and moved


def scaling(cluster, model, turns):
    def ask(*texts):
        roles = ("user", "assistant") * len(texts)
        messages = [
            HEAD,
            *({"role": role, "content": text} for role, text in zip(roles, texts, strict=False)),
        ]
        reply = server.client.post(CHAT, json={"messages": messages, "max_tokens": 2}).raise_for_status()
        return reply.headers[REPLICA], reply.json()["cache"]

    def keep_busy():
        while not enough.is_set():
            server.client.post(
                CHAT, json=asking(CHAT, "Hi", max_tokens=300, ignore_eos=True)
            ).raise_for_status()

    enough = threading.Event()
    # A replica reserves a CPU for each thread, so no node has room for two of these.
    with cluster("--replicas", "1:2", "--scale-delays", "1:20", "-t", 2, "-tb", 1) as server:
        assert [ask(words(50))[0] for _ in range(3)] == ["0"] * 3
        with ThreadPoolExecutor() as pool:
            load = [pool.submit(keep_busy) for _ in range(4)]
            try:
                until(lambda: sum(replica["up"] for replica in replicas(server)) == 2, 240)
            finally:
                enough.set()
            for client in load:
                client.result()
        assert {replica["machine"] for replica in replicas(server)} == {"head", "worker"}
        chats = {}
        while len(chats) < 2:
            replica, cache = ask(text := words(600))
            assert cache["restored"] > 1500 and "remote" not in cache["sources"], cache
            chats[replica] = text
        print("scaling: a second replica came, and had the head before its first conversation", flush=True)

        until(lambda: "has left" in server.log, 240)  # asking the cluster would count as load
        (gone,) = chats.keys() - {str(replicas(server)[0]["replica"])}
        _, cache = ask(chats[gone], "Done.", "Go on.")
        assert cache["sources"]["remote"] >= 600 and cache["evaluated"] < 50, cache
        assert "is down" not in server.log and "Traceback" not in server.log, server.log
    print(f"  replica {gone} left, and its conversation went on warm: {cache['sources']}", flush=True)


def main():
    checks = {check.__name__: check for check in (failover, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", type=checks.__getitem__, default=checks.values())
    parser.add_argument("--conversations", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    turns = read_turns(arguments.conversations, 8, 10, seed=0) if arguments.conversations else made_up_turns()
    model = random_model("hybrid")
    with seaweed() as s3, two_nodes(s3.environment(), {"head": 2, "worker": 2}) as (folder, environment):

        def cluster(*flags):
            flags = ("--address", ADDRESS, "-np", 1, "-c", 32768, "--cache-dir", folder, *flags)
            remote = ("--cache-remote", f"s3://{BUCKET}/cluster")
            return serve(model, *flags, *remote, command="cluster", env=environment)

        for check in arguments.checks:
            check(cluster, model, turns)


if __name__ == "__main__":
    sys.exit(main())
