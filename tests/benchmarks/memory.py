"""Peak resident memory of `torch-dap run` beside the plain run, early and late. Needs Linux or macOS.

python -m tests.benchmarks.memory
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.turns import RUN, WORKLOADS

#: Each workload, and the steps after which the peak is read.
PLAN = {"mlp": (1000, 10000), "masked": (1000, 10000), "transformer": (5, 20), "cnn": (5, 20)}

PROGRAM = f"""\
import resource, sys
sys.path.insert(0, {str(WORKLOADS.parent)!r})
import torch, workloads

def masked():
    "The mlp, with a harmless NaN and Inf born in every step, so that origins are kept all the time."
    step = workloads.mlp()
    return lambda: ((torch.ones(64, 64).tril().log() * 0).nan_to_num(), step())

torch.set_num_threads(1)
step = masked() if sys.argv[1] == "masked" else workloads.WORKLOADS[sys.argv[1]][0]()
marks = [int(word) for word in sys.argv[2:]]
for count in range(1, marks[-1] + 1):
    step()
    if count in marks:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "steps.py")
        program.write_text(PROGRAM)
        for name, marks in PLAN.items():
            plain, watched = (
                map(float, subprocess.check_output([*launcher, program, name, *map(str, marks)], text=True).split())
                for launcher in ([sys.executable], RUN)
            )
            for mark, without, with_us in zip(marks, plain, watched, strict=True):
                print(
                    f"{name:<12} {mark:>6} steps  plain {without:.0f} MB  run {with_us:.0f} MB  {with_us / without:.3f}"
                )
