"""Seconds from starting the adapter to a stop on the program's first line, beside plain debugpy.

python -m tests.benchmarks.startup [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.dap import ADAPTER, Client

COMMANDS = {"debugpy": [sys.executable, "-m", "debugpy.adapter"], "torch-dap": ADAPTER}


def seconds_to_first_line(command, program):
    began = time.perf_counter()
    with Client(command) as client:
        client.launch(program, breakpoints=["first"], filters=["uncaught", "harm"])
        client.wait_for_stop()
        seconds = time.perf_counter() - began
        client.vanish()  # debugpy waits for its input to end.
    return seconds


def main(rounds):
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "first.py")
        program.write_text("first = 1  # @first\n")
        times = {name: [] for name in COMMANDS}
        for _ in range(rounds):
            for name, command in COMMANDS.items():
                times[name].append(seconds_to_first_line(command, program))
    for name, seconds in times.items():
        print(f"{name:10} median {statistics.median(seconds):.2f} s, least {min(seconds):.2f} s")
    plain, ours = (statistics.median(seconds) for seconds in times.values())
    print(f"difference {ours - plain:+.2f} s, ratio {ours / plain:.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 9)
