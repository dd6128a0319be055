"""One stop for each family of values. The numbers come from arithmetic, so they are the same on every platform."""

# The variables are there to be looked at, and jaxtyping's strings are not types.
# ruff: noqa: F841, F722, F821

import math
import sys
import time
import warnings
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.tensors import awkward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.drop = nn.Dropout(0.0)
        self.register_buffer("mask", torch.ones(2, 2).tril())
        self.heads = 2

    def forward(self, x):
        return x + self.drop(self.fc(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.heads = nn.ModuleDict({"top-1": nn.Linear(4, 1, bias=False)})
        self.unused = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.reset()

    def reset(self):
        for parameter in self.parameters():
            parameter.data = (torch.arange(parameter.numel()) / 16 - 0.25).view_as(parameter)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["top-1"](x)


@dataclass
class Batch:
    ids: Tensor
    name: str


class Output(dict):
    @property
    def slow(self):
        time.sleep(3.5)  # Longer than debugpy waits before it lets the program's other threads run.
        return "done"


def tensors():
    x = torch.arange(24.0).view(2, 3, 4)
    x[1, :, 2] = math.nan
    x[0, 0, 0] = -math.inf
    row = x[0, 1]
    weight = nn.Parameter(torch.tensor([0.1, 0.2]))
    loss = (weight * weight).sum()
    loss.backward(retain_graph=True)
    array = row.numpy()[::-1]
    long = torch.arange(25_000)
    endless = torch.tensor(math.nan).expand(10**12)
    return  # @tensors


def models():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.125, betas=(0.5, 0.5), weight_decay=0)
    model(torch.arange(8.0).view(2, 4)).sum().backward()
    optimizer.step()
    model.reset()
    model.blocks[1].drop.eval()
    model.blocks[0].fc.bias.grad[1] = math.nan
    state = model.state_dict()
    return  # @models


def containers():
    ids = torch.arange(6).view(2, 3)
    bad = torch.tensor([1.0, math.nan])
    batch = {"ids": ids, "extra": {"bad": bad, "count": 3}}
    record = Batch(ids, "train")
    pair = namedtuple("Pair", "first second")(ids, bad)
    top = ids.max(1)
    output = Output(loss=torch.tensor(0.5), hidden=(bad,))
    many = [ids] * 80 + [bad]
    plain = {"a": [1, 2], "b": "text"}
    cycle = [bad]
    cycle.append(cycle)
    return  # @containers


def annotated(
    x: Float[Tensor, "batch seq 4"],
    ids: Int[Tensor, "batch seq"],
    mask: "Float[Tensor, '*lead seq seq+1'] | None",
    flat: Float[Tensor, "batch seq"],
    whole: Int[Tensor, "#batch _"],
    rebound: Float[Tensor, "batch"],
):
    rebound = rebound[None]
    return  # @annotated


def odd():
    kinds = {name: awkward.make(name) for name in awkward.SUMMARIES}
    warnings.simplefilter("error")
    return  # @odd


def large():
    # Overlapping strides give a great many elements from little memory.
    big = torch.arange(2.0**15).as_strided((2**14, 2**13), (1, 1))
    vast = torch.ones(2**22).as_strided((2**21, 2**21), (1, 1))
    model = nn.Linear(1, 1, bias=False)
    model.weight = nn.Parameter(torch.ones(2**16).as_strided((2**15, 2**14), (1, 1)))
    small = torch.ones(2)
    return  # @large


def origin():
    logits = torch.tensor([1.0, -2.0]).log()  # @birth
    scaled = logits * 2
    return  # @origin


def editing():
    weight = nn.Parameter(torch.ones(2, 300))
    loss = (weight * weight).sum()
    counts = torch.zeros(3, dtype=torch.long)
    array = np.zeros((2, 2))
    sparse = torch.eye(2).to_sparse()
    with torch.inference_mode():
        frozen = torch.zeros(2)
    model = nn.Linear(2, 1)
    loss.backward()  # @editing
    return  # @edited


def watched():
    table = torch.zeros(2, 3)
    table[0] += 1  # @watched
    table[1, 2] = 5  # @written
    table[0] += 1


def untouched():
    weight = nn.Parameter(torch.linspace(0, 1, 100_000))
    hidden = weight.log()
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)

    def fingerprint():
        sequence = (weight * 1).grad_fn._sequence_nr()
        return sequence, (
            weight._version,
            hidden._version,
            weight.grad,
            len(optimizer.state),
            torch.get_rng_state().tolist(),
        )

    first, before = fingerprint()
    with torch.device("meta"), torch.autocast("cpu"):
        pass  # @untouched
    second, after = fingerprint()
    is_untouched = (second - first, after) == (1, before)
    return  # @looked


tensors()
models()
containers()
annotated(
    torch.ones(2, 3, 4), torch.ones(2, 5).long(), torch.ones(7, 2, 3, 4), torch.ones(6), torch.ones(1, 9), torch.ones(2)
)
large()
origin()
editing()
watched()
untouched()
odd()
