"""One of two ranks. Rank 1 strays in step 1 and makes a NaN in step 2, which the other then receives."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    strays = dist.get_rank() == 1
    x = torch.rand(8, 4) + (0.5 if strays and step == 1 else 0.0)  # @stray
    x = (x - (2 if strays and step == 2 else 0)).sqrt()  # @nan
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
dist.destroy_process_group()
