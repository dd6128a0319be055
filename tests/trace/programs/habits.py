"""Trains in several styles at once. Each is repeated, since the recorder's short ways open only on a second visit."""

import threading

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, gradient):
        return halved(gradient) + halved(gradient)


class Nudge(torch.optim.Optimizer):
    """One helper and one generator, each reached from two lines."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moves = shrinking(parameter.grad)
            parameter.sub_(halved(next(moves)), alpha=1e-3)
            parameter.sub_(halved(next(moves)), alpha=1e-3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 80)
        self.layers = nn.ModuleList(nn.Linear(80, 80) for _ in range(3))
        self.norm = nn.BatchNorm1d(80)

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        for layer in self.layers:
            x = x + checkpoint(layer, x, use_reentrant=layer is self.layers[0]).relu_() * 0.3
        x.register_hook(halved)
        scores = (x @ x.t() / 9.0).masked_fill(torch.ones(70, 70, dtype=torch.bool).triu(1), -torch.inf)
        return Clamped.apply(scores.softmax(-1) @ x)[3:, 1].square().mean()


def halved(x):
    return x * 0.5


def shrinking(x):
    while True:
        x = x / 2.0
        yield x


def odd_writes(step):
    buffer[step].add_(1)
    buffer.t().clone(), buffer.view(-1) * 2.0, buffer.view(torch.int32).clone()
    buffer.data.neg_()
    torch.add(buffer, 1, out=spare).t_().t_()
    array[step] += 5
    shared.view(2, -1) * 3.0, torch.eye(3).to_sparse().mul(2.0), torch.empty(3).fill_(step)


def fit():
    line_search.zero_grad()
    loss = (point - 3).pow(4).sum()
    loss.backward()
    return loss


torch.manual_seed(0)
buffer, spare, point = torch.rand(70, 70), torch.zeros(70, 70), torch.zeros(2, requires_grad=True)
array = np.ones(6000, dtype="float32")
shared = torch.from_numpy(array)
model = Net()
line_search = torch.optim.LBFGS([point], max_iter=2)
optimizers = [
    torch.optim.AdamW(model.layers[:2].parameters()),
    torch.optim.Adam([*model.embed.parameters(), *model.norm.parameters()], foreach=True),
    Nudge(model.layers[2].parameters()),
]
for step in range(4):
    for _ in range(2):
        odd_writes(step)
        model(torch.randint(50, (70,))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    line_search.step(fit)
    side = threading.Thread(target=lambda: [halved(buffer) for _ in range(3)], name="side")
    side.start()
    side.join()
print("trained", sum(parameter.sum().item() for parameter in [point, *model.parameters()]))
