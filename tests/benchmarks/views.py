"""The cost of looking at tensors, beside lovely-tensors and plain debugpy in one run.

    python -m tests.benchmarks.views

Exits with 1 if a target is missed.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from lovely_tensors import lovely

from tests.support.dap import ADAPTER, Client
from torch_dap.tensors.summary import summarize

REPEATS = 5

FRAMES = """
import torch

def tensors():
{assignments}
    return  # @tensors

def model():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16)))
    return  # @model

tensors()
model()
"""
SHAPES = [(512,), (64, 128), (8, 32, 64), (8, 8, 16, 16), (4, 4, 8, 8, 8)]

# Each tensor is filled in place, so that the peak before looking is the tensor itself.
MEMORY = """
import resource, sys, torch
from torch_dap.agent.views.catalog import view_of
from torch_dap.agent.views.reader import Reader
from torch_dap.agent.views.view import Computed, Place

def look(tensor):
    reader, view = Reader(patient=True), view_of(tensor, Place("x", None))
    view.text(reader)
    for row in view.named(reader):
        if isinstance(row.view, Computed):
            row.view.make(reader)

def make(rows):
    tensor = torch.empty(rows, 8192, dtype=torch.{dtype}).fill_(1)
    tensor[0].fill_(2)
    tensor[:, ::3].fill_(float("nan"))
    return tensor{view}

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

look(make(2))
tensor = make(8192)
before = peak()
look(tensor)
print(peak() - before)
"""
MEMORY_CASES = [("float32", ""), ("float16", ".t()[1:]"), ("float8_e5m2", ""), ("complex64", "[:, ::2]")]


def best_time(action):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def summary_times():
    tensor = torch.randn(4096, 4096)
    return best_time(lambda: summarize(tensor)), best_time(lambda: str(lovely(tensor)))


def frame_times(command, program):
    """Seconds for the Locals of the frame of 50 tensors, and for the first look at the frame with the model."""
    # Otherwise a slow answer makes debugpy drop its references.
    with Client(command=command, environment={"PYDEVD_UNBLOCK_THREADS_ON_VARIABLES_TIMEOUT": "-1"}) as client:
        client.launch(program, breakpoints=["tensors", "model"])
        stop = client.wait_for_stop()
        reference = stop.scopes()["Locals"]["variablesReference"]
        many = best_time(lambda: client.variables(reference))
        reference = stop.step().scopes()["Locals"]["variablesReference"]
        start = time.perf_counter()
        client.variables(reference)
        model = time.perf_counter() - start
        client.request("disconnect")
        client.vanish()  # Plain debugpy's adapter lives until its input closes.
        client.connection.wait_for_end()
        if command != ADAPTER:
            client.connection.violations.clear()  # Its messages are not ours to judge.
    return many, model


def extra_memory(dtype, view):
    source = MEMORY.format(dtype=dtype, view=view)
    return int(subprocess.run([sys.executable, "-c", source], check=True, stdout=subprocess.PIPE).stdout)


def main():
    torch.set_num_threads(1)
    # First, since a child starts with its parent's peak.
    memory = max(extra_memory(*case) for case in MEMORY_CASES) / 1e6
    summary, peer_summary = summary_times()
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "frames.py")
        assignments = "\n".join(f"    x{n} = torch.randn{SHAPES[n % len(SHAPES)]}" for n in range(50))
        program.write_text(FRAMES.format(assignments=assignments))
        many, model = frame_times(ADAPTER, program)
        peer_many, _ = frame_times([sys.executable, "-m", "debugpy.adapter"], program)
    results = [
        (
            "summary of 16M floats",
            f"{summary * 1e3:.0f} ms, {peer_summary / summary:.1f}x faster than lovely-tensors",
            peer_summary >= 10 * summary,
        ),
        (
            "frame of 50 tensors",
            f"{many * 1e3:.0f} ms, {peer_many / many:.1f}x faster than debugpy",
            peer_many >= 10 * many,
        ),
        ("frame with a 1 GB model", f"{model * 1e3:.0f} ms", model < 1),
        ("extra memory, 64M elements", f"{memory:.0f} MB", memory < 64),
    ]
    for name, figure, is_met in results:
        print(f"{name:28} {figure}{'' if is_met else '   MISSED'}")
    return 0 if all(is_met for _, _, is_met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
