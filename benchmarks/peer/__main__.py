"""Alternate keepwarm and llama-server over the same work, and print medians with their range."""

import argparse
import gc
import json
import random
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.peer.contender import OURS, USUAL, Contender, contenders
from benchmarks.peer.generation import GENERATION
from benchmarks.peer.rates import RATES, Figures
from benchmarks.peer.workloads import CACHING, Inputs, Workload
from keepwarm.models.hub import fetch_model
from tests.support.models import BUILD, SMOLLM2, random_model

IN_TURNS = CACHING | GENERATION
WORKLOADS = [*IN_TURNS, *RATES]
Samples = dict[str, dict[str, list[float]]]  # by figure, then by contender


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a llama-server binary, built from the engine's commit")
    parser.add_argument("workloads", nargs="*", help=f"any of: {' '.join(WORKLOADS)}")
    parser.add_argument("--conversations", type=Path, help="recorded chats, for agents and turns")
    parser.add_argument(
        "--template", type=Path, default=BUILD / "llama.cpp/models/templates/Qwen3.5-4B.jinja"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--only", action="append", metavar="SERVER", help="the servers to run, by name")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    args = parser.parse_intermixed_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    small, tiny = (random_model("hybrid", size, args.template) for size in ("small", "tiny"))
    inputs = Inputs(small, tiny, fetch_model(SMOLLM2), args.conversations)
    servers = [each for each in contenders(args.peer, args.threads) if each.name in (args.only or USUAL)]
    gc.disable()  # a pause in this process would count against the server
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for name in args.workloads or WORKLOADS:
        if name.startswith(("agents", "turns")) and not args.conversations:
            print(f"{name}: skipped, since it needs --conversations", file=sys.stderr)
            continue
        work = f"{name} {args.conversations.name.split('.')[0]}" if name == "turns" else name
        play = RATES.get(name) or partial(take_turns, IN_TURNS[name])
        for _ in range(args.rounds):
            for server, figure, value in play(servers, inputs):
                print(f"{name}, {server}: {figure}: {value:.5g}", file=sys.stderr)
                samples[f"{work}: {figure}"][server].append(value)
            if args.json:
                args.json.write_text(json.dumps(samples, indent=1), encoding="utf-8")
    print_table(samples, [server.name for server in servers])


def take_turns(workload: Workload, servers: list[Contender], inputs: Inputs) -> Figures:
    """The servers alternate step by step, so a machine whose speed drifts treats them alike."""
    with ExitStack() as stack:
        runs = [(server, stack.enter_context(closing(workload(server, inputs)))) for server in servers]
        while runs:
            for server, steps in random.sample(runs, len(runs)):
                with server.awake():
                    figures = next(steps, None)
                if figures is None:
                    runs.remove((server, steps))
                else:
                    yield from ((server.name, *figure) for figure in figures.items())


def print_table(samples: Samples, names: list[str]) -> None:
    """Beside each peer's figure is how many times better keepwarm's is: the median over their turns."""
    print("| Work | Samples | " + " | ".join(names) + " |\n|---|---" + "|---" * len(names) + "|")
    for figure, by_server in samples.items():
        cells = [str(max(map(len, by_server.values())))]
        for name in names:
            values = by_server.get(name)
            cells.append(_summary(values) if values else "")
            if values and name != OURS and OURS in by_server:
                pairs = zip(values, by_server[OURS], strict=True)
                ratio = statistics.median(theirs / ours for theirs, ours in pairs)
                cells[-1] += f", **{1 / ratio if figure.endswith(('/s', '/step')) else ratio:.2f}x**"
        print(f"| {figure} | " + " | ".join(cells) + " |")


def _summary(values: list[float]) -> str:
    low, middle, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (min(values), statistics.median(values), max(values))
    )
    return middle if low == high else f"{middle} ({low} to {high})"


if __name__ == "__main__":
    main()
