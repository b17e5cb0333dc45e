"""Tokens evaluated over the floor, on coding sessions: python benchmarks/policy.py CONVERSATIONS_TRACE."""

import argparse
import time
from pathlib import Path

from keepwarm.settings import CacheSettings
from keepwarm.sim.blocks import Workload
from keepwarm.sim.formats import read_trace
from keepwarm.sim.report import simulate
from keepwarm.sim.sized import Engine, Sizes

HYBRID_27B = Sizes(token=64 * 2**10, checkpoint=147 * 2**20)
CONVERSATIONS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="kv-cache-tester conversations")
    parser.add_argument("--gib", type=int, nargs="+", default=[16, 32, 64], help="RAM budgets")
    parser.add_argument("--slots", type=int, nargs="+", default=[1, 2], help="as -np")
    parser.add_argument("--skip", type=int, nargs="+", default=[0, CONVERSATIONS], help="where samples start")
    arguments = parser.parse_args()
    print("conversations  slots  GiB  x floor  CPU seconds")
    for skip in arguments.skip:
        workload = Workload(4, 300, 131_072, skip, CONVERSATIONS, inputs_only=True)
        trace, sample = read_trace([arguments.trace], workload), f"{skip + 1}-{skip + CONVERSATIONS}"
        for slots in arguments.slots:
            for gib in arguments.gib:
                began = time.process_time()
                (result,) = simulate(trace, Engine(HYBRID_27B, slots), [CacheSettings(gib * 2**30)]).results
                seconds = time.process_time() - began
                print(
                    f"{sample:>13}  {slots:5}  {gib:3}  {result.over_floor:7.3f}  {seconds:11.1f}", flush=True
                )


if __name__ == "__main__":
    main()
