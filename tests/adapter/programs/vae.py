"""An Inf is born in the encoder at step 2, and reaches the loss."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, scale):
        logvar = self.linear(x) * scale
        variance = logvar.exp()  # @origin
        return variance + 1  # @after_origin


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, x, scale):
        return self.encoder(x, scale).sum()  # @call


def helper(x):
    return x * 2  # @helper


def train():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(3):
        loss = model(torch.randn(8, 4), 1000.0 if step == 2 else 1.0)  # @forward
        loss.backward()  # @backward
        optimizer.step()  # @update
        optimizer.zero_grad()


torch.manual_seed(0)
train()  # @train
print("finished")  # @finished
