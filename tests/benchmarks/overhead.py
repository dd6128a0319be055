"""CPU time per training step, as a ratio to the plain run.

python -m tests.benchmarks.overhead [--rounds N] [--turns N] [--only run|editor] [--variants REGEX]
                                    [--device cuda] [--keep-heap] [WORKLOAD ...]

On a device it is wall time, and all variants hold their models there at once.
"""

import argparse
import os
import re
import socket
import sys
from functools import partial

from tests.benchmarks.turns import RUN, WORKLOADS, Piped, ratios, spread
from tests.benchmarks.workloads import WORKLOADS as BUILDERS
from tests.support.dap import ADAPTER, Client
from torch_dap.engine.plan import FIRST_STEPS

DEBUGPY = [sys.executable, "-m", "debugpy.adapter"]
NEVER = 10**9
#: The workloads are healthy, so it is never made.
UNUSED_FOLDER = "no-failure"

OVER_A_SOCKET = """\
import runpy, socket, sys
link = socket.create_connection(("127.0.0.1", int(sys.argv.pop())))
sys.stdin, sys.stdout = link.makefile("r"), link.makefile("w")
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


class Debugged:
    """A workload launched by an editor, which gives it no input to read."""

    def __init__(self, adapter, *arguments, filters=None):
        self._client = Client(command=adapter)
        with socket.create_server(("127.0.0.1", 0)) as server:
            words = [*arguments, str(WORKLOADS), str(server.getsockname()[1])]
            self._client.launch(None, code=OVER_A_SOCKET, args=words, filters=filters)
            self._link = server.accept()[0].makefile("rw")

    def turn(self):
        self._link.write("\n")
        self._link.flush()
        return float(self._link.readline().split()[1])

    def close(self):
        self._client.request("disconnect")
        self._client.vanish()


def without_an_editor(*workload, matching=""):
    commands = {
        "plain": [sys.executable, WORKLOADS, *workload],
        "detect_anomaly": [sys.executable, WORKLOADS, *workload, "--anomaly"],
        "run": [*RUN, WORKLOADS, *workload],
        "run --record-failure": [*RUN, "--record-failure", UNUSED_FOLDER, WORKLOADS, *workload],
        "run --check op": [*RUN, "--check", "op", WORKLOADS, *workload],
        "run --check step": [*RUN, "--check", "step", WORKLOADS, *workload],
        "run, before --steps": [*RUN, "--steps", f"{NEVER}:", WORKLOADS, *workload],
        "run, before step >= N": [*RUN, "--break-on", f"nan and step >= {NEVER}", WORKLOADS, *workload],
    }
    return {label: Piped(command) for label, command in commands.items() if re.search(f"plain|{matching}", label)}


def in_an_editor(*workload, matching=""):
    sessions = {
        "debugpy": partial(Debugged, DEBUGPY, *workload, filters=["uncaught"]),
        "detect_anomaly / debugpy": partial(Debugged, DEBUGPY, *workload, "--anomaly", filters=["uncaught"]),
        "adapter / debugpy": partial(Debugged, ADAPTER, *workload, filters=["uncaught", "harm"]),
    }
    return {label: start() for label, start in sessions.items() if re.search(f"^debugpy|{matching}", label)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=["transformer", "cnn", "compiled", "deep", "mlp"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--only", choices=["run", "editor"])
    parser.add_argument("--variants", default="", help="a regular expression for their labels")
    parser.add_argument("--device", default="cpu", help="cuda, mps, or fake for the imitation")
    parser.add_argument("--keep-heap", action="store_true", help="glibc gives no memory back, in any variant")
    options = parser.parse_args()
    if options.keep_heap:  # How much it gives back is a matter of each process's luck, and costs page faults.
        os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 31), MALLOC_MMAP_THRESHOLD_=str(32 << 20))
    for workload in options.workloads:
        for setting, start in {"run": without_an_editor, "editor": in_an_editor}.items():
            if options.only in (None, setting):
                words = (workload, f"--device={options.device}")
                warm_up = max(5, FIRST_STEPS // BUILDERS[workload][1] + 2)
                variants = partial(start, *words, matching=options.variants)
                rounds = [ratios(variants(), options.turns, warm_up) for _ in range(options.rounds)]
                for label in rounds[0]:
                    print(f"{workload:<12} {label:<26} {spread([each[label] for each in rounds])}", flush=True)
