"""A backward's rerun keeps its earliest activations on disk, and finds the same line."""

import pytest

from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.rewind import rerun
from torch_dap.engine.rewind.state import spilling

PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide = nn.Linear(8, 1024), nn.Linear(1024, 1024)
    def forward(self, x, keep):
        hidden = self.first(x).t() * keep
        hidden = hidden.square().sqrt()  # BLAMED
        {more}
        return self.wide(hidden.t())

torch.manual_seed(0)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
for step in range(33):
    optimizer.zero_grad()
    net(torch.rand(64, 8), torch.tensor(float(step != 31))).mean().backward()
    if net.first.bias.grad.isfinite().all():
        optimizer.step()
"""


def full_disk(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("case", ["plain", "torch.func", "a full disk"])
def test_the_line_is_found(tmp_path, monkeypatch, case):
    more = "torch.func.grad(torch.sum)(x)" if case == "torch.func" else ""
    path, loads, load = write(tmp_path, PROGRAM.format(more=more)), [], spilling._Spilled.load
    monkeypatch.setattr(spilling._Spilled, "load", lambda self: loads.append(1) or load(self))
    releases = []
    monkeypatch.setattr(rerun, "release_free_memory", lambda: releases.append(spilling.release_free_memory()))
    if case == "a full disk":
        monkeypatch.setattr(spilling.tempfile, "TemporaryFile", full_disk)
    with watching("harm", check="auto") as seen:
        weights = execute(path)["net"].wide.weight
    assert releases
    (warning,) = seen.warnings
    assert ([warning.origin.line], warning.step, bool(loads)) == (marked(path, "BLAMED"), 31, case == "plain")
    assert (seen.hits, seen.notices) == ([], []) and weights.equal(execute(path)["net"].wide.weight)
