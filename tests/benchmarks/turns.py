"""Compares variants of one workload by letting their processes take turns, since whole runs differ too much."""

import statistics
import subprocess
import sys
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads.py")
RUN = [sys.executable, "-m", "torch_dap", "run"]


class Piped:
    """A workload that runs one burst of steps for each line of its input."""

    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def turn(self):
        self._process.stdin.write("\n")
        self._process.stdin.flush()
        return float(self._process.stdout.readline().split()[1])

    def close(self):
        self._process.communicate()


def ratios(variants, turns, warm_up=5):
    """The median, turn by turn, of each variant's CPU time over the first's."""
    try:
        times = [{name: variant.turn() for name, variant in variants.items()} for _ in range(warm_up + turns)]
    finally:
        for variant in variants.values():
            variant.close()
    base, *others = variants
    return {name: statistics.median(each[name] / each[base] for each in times[warm_up:]) for name in others}


def spread(figures):
    """Each process keeps a speed of its own, so a figure is taken in several rounds of new ones."""
    return f"{statistics.median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"
