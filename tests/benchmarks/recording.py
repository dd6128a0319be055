"""What recording costs: CPU time beside the plain step, and bytes for each operation.

    python tests/benchmarks/recording.py [--turns N] [WORKLOAD ...]

Exits 1 when the transformer or the cnn is over a limit.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from torch_dap import Trace

WORKLOADS = Path(__file__).with_name("workloads.py")
MOST_RATIO, MOST_BYTES = 1.5, 300
WARM_UP = 2


def seconds_of_a_turn(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline().split()[1])


def measure(workload, turns, folder):
    commands = ([], ["-m", "torch_dap", "run", "--record", folder])
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        plain, recording = (
            stack.enter_context(
                subprocess.Popen([sys.executable, *words, WORKLOADS, workload], env=environment, **options)
            )
            for words in commands
        )
        ratios = [seconds_of_a_turn(recording) / seconds_of_a_turn(plain) for _ in range(WARM_UP + turns)]
    info = Trace(folder).info()
    if info["processes"][0]["ended"] != "closed":
        raise SystemExit(f"recording stopped early: {info['processes'][0]['ended']}")
    return statistics.median(ratios[WARM_UP:]), info["bytes"] / info["operations"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=["transformer", "cnn", "mlp"])
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    is_over = False
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            ratio, size = measure(workload, arguments.turns, folder)
        print(f"{workload:12} {ratio:.2f} times the plain step, {size:.0f} bytes for each operation", flush=True)
        is_over |= workload != "mlp" and (ratio > MOST_RATIO or size > MOST_BYTES)
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
