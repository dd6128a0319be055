"""Rank 1 makes a NaN at step 1."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    x = torch.full((2, 4), -1.0 if step == dist.get_rank() == 1 else 1.0)
    features = x.log()  # @origin
    model(features).sum().backward()
    optimizer.step()
dist.destroy_process_group()
