"""CPU time per training step, as a ratio to the plain run.

python -m tests.benchmarks.overhead [--rounds N] [--turns N] [--only run|editor] [WORKLOAD ...]
"""

import argparse
import socket
import sys

from tests.benchmarks.turns import RUN, WORKLOADS, Piped, ratios, spread
from tests.support.dap import ADAPTER, Client

DEBUGPY = [sys.executable, "-m", "debugpy.adapter"]
NEVER = 10**9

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


def without_an_editor(name):
    commands = {
        "plain": [sys.executable, WORKLOADS, name],
        "detect_anomaly": [sys.executable, WORKLOADS, name, "--anomaly"],
        "run": [*RUN, WORKLOADS, name],
        "run --check step": [*RUN, "--check", "step", WORKLOADS, name],
        "run, before --steps": [*RUN, "--steps", f"{NEVER}:", WORKLOADS, name],
        "run, before step >= N": [*RUN, "--break-on", f"nan and step >= {NEVER}", WORKLOADS, name],
    }
    return {label: Piped(command) for label, command in commands.items()}


def in_an_editor(name):
    return {
        "debugpy": Debugged(DEBUGPY, name, filters=["uncaught"]),
        "detect_anomaly / debugpy": Debugged(DEBUGPY, name, "--anomaly", filters=["uncaught"]),
        "adapter / debugpy": Debugged(ADAPTER, name, filters=["uncaught", "harm"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=["transformer", "cnn", "mlp"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--only", choices=["run", "editor"])
    options = parser.parse_args()
    for workload in options.workloads:
        for setting, start in {"run": without_an_editor, "editor": in_an_editor}.items():
            if options.only in (None, setting):
                rounds = [ratios(start(workload), options.turns) for _ in range(options.rounds)]
                for label in rounds[0]:
                    print(f"{workload:<12} {label:<26} {spread([each[label] for each in rounds])}", flush=True)
