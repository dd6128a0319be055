"""Healthy training that goes on for as long as the test likes, so that many tests can share one process."""

import torch
from playground_metrics import describe
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.linear(x)  # @linear
        return hidden.softmax(-1)  # @softmax


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)  # @block
        return self.head(x)


def one_step(i):
    x = torch.ones(3, 4)  # @top
    # @comment
    large = x * 5000  # @large
    shaped = (  # @shaped
        x.t().reshape(2, 6).sum(0)
    )
    guarded = torch.nan_to_num((x - 1) / (x - 1))  # @guarded
    bad = torch.tensor([1.0, float("nan") if i % 2 else 2.0])  # @literal
    table[0].add_(1)  # @first_row
    table.view(-1)[4:].mul_(2)  # @second_row
    describe(large)  # @describe
    loss = model(x).square().sum()  # @forward
    loss.backward()  # @backward
    optimizer.step()  # @update
    optimizer.zero_grad()
    table.fill_(1)  # @refill
    return shaped, guarded, bad  # @bottom


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
table = torch.ones(2, 4)
step = 0
while step >= 0:
    one_step(step)
    step += 1
