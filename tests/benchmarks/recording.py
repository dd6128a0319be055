"""What recording costs: CPU time beside the plain step, and bytes for each operation.

    python -m tests.benchmarks.recording [--rounds N] [--turns N] [WORKLOAD ...]

Exits 1 when the transformer or the cnn is over a limit.
"""

import argparse
import statistics
import sys
import tempfile

from tests.benchmarks.turns import RUN, WORKLOADS, Piped, ratios, spread
from torch_dap import Trace

MOST_RATIO, MOST_BYTES = 1.5, 300


def measure(workload, turns, folder):
    commands = {"plain": [sys.executable], "recording": [*RUN, "--record", folder]}
    ratio = ratios({name: Piped([*words, WORKLOADS, workload]) for name, words in commands.items()}, turns)["recording"]
    info = Trace(folder).info()
    if info["processes"][0]["ended"] != "closed":
        raise SystemExit(f"recording stopped early: {info['processes'][0]['ended']}")
    return ratio, info["bytes"] / info["operations"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=["transformer", "cnn", "mlp"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    is_over = False
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as home:
            rounds = [measure(workload, arguments.turns, f"{home}/{number}") for number in range(arguments.rounds)]
        times, size = [ratio for ratio, _ in rounds], max(size for _, size in rounds)
        print(f"{workload:12} {spread(times)} times the plain step, {size:.0f} bytes for each operation", flush=True)
        is_over |= workload != "mlp" and (statistics.median(times) > MOST_RATIO or size > MOST_BYTES)
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
