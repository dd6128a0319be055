"""Time and memory of questions to a large trace, beside a bare read of its rows.

    python -m tests.benchmarks.trace_queries

The large traces repeat one really recorded step of the mlp workload. Exits 1 when a limit is passed.
"""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.turns import RUN, WORKLOADS

SIZES = (250_000, 1_000_000)
MOST_SECONDS = {"open": 1, "check, 1 condition": 10, "check, 5 conditions": 10}
MOST_MEGABYTES = 512
CONDITIONS = ("absmax > 1e4", "harm", "nan", "zeros > 0.999 and module == '2'", "grad_norm > 1e3")
BARE_READ = """import sqlite3, sys
index = sqlite3.connect(sys.argv[1])
for row in index.execute('SELECT * FROM events JOIN tensors ON event = id AND slot >= 0'): pass"""


def grow(folder, operations):
    """Replace all that follows step 1 with copies of step 1."""
    with contextlib.closing(sqlite3.connect(folder / "rank0.sqlite")) as index, index:
        first, last, each = index.execute("SELECT first, last, operations FROM steps WHERE step = 1").fetchone()
        for table, column in (("events", "id"), ("tensors", "event"), ("steps", "last")):
            index.execute(f"DELETE FROM {table} WHERE {column} > ?", [last])
        shift = f"n * {last - first + 1}"
        moved = {"id": shift, "event": shift, "producer": shift, "first": shift, "last": shift, "step": "n"}
        copies = f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {operations // each})"
        for table, column in (("events", "id"), ("tensors", "event"), ("steps", "last")):
            names = [row[1] for row in index.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(f"{name} + {moved[name]}" if name in moved else name for name in names)
            source = f"c CROSS JOIN {table} WHERE {column} BETWEEN {first} AND {last}"
            index.execute(f"{copies} INSERT INTO {table} SELECT {values} FROM {source}")


def cost(command):
    """CPU seconds and peak megabytes of a whole process."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 3):
        raise SystemExit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def questions(folder):
    check = [sys.executable, "-m", "torch_dap", "trace", "check", folder]
    return {
        "bare read": [sys.executable, "-c", BARE_READ, folder / "rank0.sqlite"],
        "open": [sys.executable, "-c", "import sys, torch_dap; torch_dap.Trace(sys.argv[1])", folder],
        "check, 1 condition": [*check, "--break-on", CONDITIONS[0]],
        "check, 5 conditions": [*check, *(word for text in CONDITIONS for word in ("--break-on", text))],
        "check, always true": [*check, "--break-on", "absmax >= 0"],
    }


def main():
    is_over = False
    with tempfile.TemporaryDirectory() as home:
        seed = Path(home, "seed")
        record = [*RUN, "--record", seed, WORKLOADS, "mlp"]
        subprocess.run(record, input=b"\n", stdout=subprocess.DEVNULL, check=True)
        for size in SIZES:
            folder = shutil.copytree(seed, Path(home, str(size)))
            grow(folder, size)
            costs = {name: cost(command) for name, command in questions(folder).items()}
            for name, (seconds, megabytes) in costs.items():
                ratio = seconds / costs["bare read"][0]
                print(f"{size:>9,} operations  {name:20} {seconds:5.2f} s  {ratio:4.2f} x bare  {megabytes:4.0f} MB")
                is_over |= seconds > MOST_SECONDS.get(name, seconds) or megabytes > MOST_MEGABYTES
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
