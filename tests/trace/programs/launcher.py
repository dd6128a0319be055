"""Runs `torch-dap` once for each line of input, in a fork of a process that has paid for importing torch."""

import gc
import json
import os
import sys

import torch
import torch._dynamo  # An optimizer imports it on its first step.

from torch_dap.cli.main import main

torch.set_num_threads(1)
# Otherwise each child spends most of its time collecting torch's objects as it exits.
gc.freeze()
while line := sys.stdin.readline():
    request = json.loads(line)
    child = os.fork()
    if not child:
        os.environ.update(request["environment"])
        for descriptor, path in enumerate(request["outputs"], 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
        sys.exit(main(request["arguments"]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
