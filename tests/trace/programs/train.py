"""A small training run. Each word on the command line switches on one variation."""

import os
import sys

import torch
from torch import nn

WORDS = set(sys.argv[1:])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        scores = self.project(x) @ x.t()  # @scores
        mask = torch.ones(4, 4, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(mask, float("-inf")).softmax(-1)  # @softmax
        return weights @ x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x + self.attn(x))  # @block


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 1)

    def forward(self, x, step):
        for block in self.blocks:
            x = block(x)
        if "logs" in WORDS:
            self.logged = (x * 3).abs().mean().item()
        if "rescales" in WORDS and step == 1:
            x = x * 1.5  # @rescale
        x = x * (1.001 if "drifts" in WORDS and step == 2 else 1.0)  # @drift
        x = x[[1, 0, 2, 3] if "reorders" in WORDS and step == 1 else [0, 1, 2, 3]]  # @reorder
        gain = (x * (1000 if "overflows" in WORDS and step == 2 else 0.1)).exp()  # @overflow
        return self.head(x * gain)  # @head


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step in range(int(os.environ.get("STEPS", 4))):
    batch = torch.randn(4, 8)  # @batch
    if "evaluates" in WORDS:
        with torch.no_grad():
            model(batch.flip(0), 0)
    optimizer.zero_grad()
    loss = model(batch, step).square().mean()  # @loss
    loss.backward()  # @backward
    optimizer.step()  # @update
print("trained", sum(parameter.sum().item() for parameter in model.parameters()))
