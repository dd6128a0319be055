"""Rank 1 makes a NaN at step 1. The argument is `ddp` or `fsdp`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
else:
    model = fully_shard(nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    x = torch.full((2, 4), -1.0 if step == dist.get_rank() == 1 else 1.0)
    features = x.log()  # @origin
    model(features).sum().backward()
    optimizer.step()
dist.destroy_process_group()
