"""Alternate keepwarm and llama-server over the same work, and print medians with their range."""

import argparse
import gc
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.peer.contender import OURS, contenders
from benchmarks.peer.workloads import WORKLOADS, Inputs
from keepwarm.models.hub import fetch_model
from tests.support.models import BUILD, SMOLLM2, random_model

Samples = dict[str, dict[str, list[float]]]  # by figure, then by contender


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a llama-server binary, built from the engine's commit")
    parser.add_argument("workloads", nargs="*", help=f"any of: {' '.join(WORKLOADS)}")
    parser.add_argument("--conversations", type=Path, help="recorded chats, for the agents workloads")
    parser.add_argument(
        "--template", type=Path, default=BUILD / "llama.cpp/models/templates/Qwen3.5-4B.jinja"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--only", action="append", metavar="SERVER", help="leave the other servers out")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    args = parser.parse_intermixed_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    small, tiny = (random_model("hybrid", size, args.template) for size in ("small", "tiny"))
    inputs = Inputs(small, tiny, fetch_model(SMOLLM2), args.conversations)
    servers = [
        each for each in contenders(args.peer, args.threads) if each.name in (args.only or [each.name])
    ]
    gc.disable()  # a pause in this process would count against the server
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for name in args.workloads or WORKLOADS:
        if name.startswith("agents") and not args.conversations:
            print(f"{name}: skipped, since it needs --conversations", file=sys.stderr)
            continue
        for round_ in range(args.rounds):
            first = round_ % len(servers)  # so that no server always runs after the same one
            for server in servers[first:] + servers[:first]:
                figures = WORKLOADS[name](server, inputs)
                print(
                    f"{name}, {server.name}: { ({key: round(value, 3) for key, value in figures.items()}) }",
                    file=sys.stderr,
                )
                for figure, value in figures.items():
                    samples[f"{name}: {figure}"][server.name].append(value)
                if args.json:
                    args.json.write_text(json.dumps(samples, indent=1), encoding="utf-8")
    print_table(samples, [server.name for server in servers])


def print_table(samples: Samples, names: list[str]) -> None:
    """Beside each peer's figure is how many times better keepwarm's is."""
    print("| Work | " + " | ".join(names) + " |\n|---" + "|---" * len(names) + "|")
    for figure, by_server in samples.items():
        cells = []
        for name in names:
            values = by_server.get(name)
            cells.append(_summary(values) if values else "")
            if values and name != OURS and OURS in by_server:
                ratio = statistics.median(values) / statistics.median(by_server[OURS])
                cells[-1] += f", **{1 / ratio if figure.endswith('/s') else ratio:.2f}x**"
        print(f"| {figure} | " + " | ".join(cells) + " |")


def _summary(values: list[float]) -> str:
    low, middle, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (min(values), statistics.median(values), max(values))
    )
    return middle if low == high else f"{middle} ({low} to {high})"


if __name__ == "__main__":
    main()
