"""A job that listens for a debugger, and says after each line of input how many dispatch modes it runs under."""

import select
import sys

import debugpy
import torch

if sys.argv[1] == "guarded":
    import torch_dap

    with torch_dap.guard("new_nan"):
        torch.ones(1)


def work():
    return torch.tensor([-1.0]).log()  # @origin


print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
while True:
    value = work()  # @work
    if select.select([sys.stdin], [], [], 0.02)[0]:
        command = sys.stdin.readline().strip()
        if command == "harm":
            value.item()  # @read
        elif command != "modes":
            break
        print(torch._C._len_torch_dispatch_stack(), flush=True)
