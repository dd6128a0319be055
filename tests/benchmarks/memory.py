"""Peak resident memory of `torch-dap run` beside the plain run, early and late. Needs Linux or macOS.

python -m tests.benchmarks.memory
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.turns import RUN, WORKLOADS

#: Each workload, and the steps after which the peak is read.
PLAN = {"mlp": (1000, 10000), "masked": (1000, 10000), "transformer": (20, 40), "cnn": (20, 40), "rewound": (33, 40)}

PROGRAM = f"""\
import resource, sys
sys.path.insert(0, {str(WORKLOADS.parent)!r})
import torch, workloads

def masked():
    "The mlp, with a harmless NaN and Inf born in every step, so that origins are kept all the time."
    step = workloads.mlp()
    return lambda: ((torch.ones(64, 64).tril().log() * 0).nan_to_num(), step())

def rewound():
    "The transformer, whose loss is NaN in step 34 and whose gradients are in step 37. It skips both."
    model, tokens = workloads.LanguageModel(), torch.randint(1000, (8, 128))
    optimizer, faults = torch.optim.AdamW(model.parameters()), iter([1.0] * 34 + [-1.0, 1.0, 1.0, 0.0, 1.0, 1.0])
    model.embed.register_forward_hook(lambda embed, _, out: out + (out.square() * embed.gain).sqrt())

    def step():
        model.embed.gain = next(faults)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens), tokens.flatten()).backward()
        if all(each.grad.isfinite().all() for each in model.parameters()):
            optimizer.step()

    return step

torch.set_num_threads(1)
step = (globals().get(sys.argv[1]) or workloads.WORKLOADS[sys.argv[1]][0])()
marks = [int(word) for word in sys.argv[2:]]
for count in range(1, marks[-1] + 1):
    step()
    if count in marks:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def report(program, name, label):
    plain, watched = (
        map(float, subprocess.check_output([*launcher, program, name, *map(str, PLAN[name])], text=True).split())
        for launcher in ([sys.executable], RUN)
    )
    for mark, without, with_us in zip(PLAN[name], plain, watched, strict=True):
        print(f"{label:<24} {mark:>6} steps  plain {without:.0f} MB  run {with_us:.0f} MB  {with_us / without:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "steps.py")
        program.write_text(PROGRAM)
        report(program, "rewound", "rewound, glibc as it is")
        # Large blocks then go back to the system at once. Otherwise two plain runs differ by more than we add.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
        for name in PLAN:
            report(program, name, name)
