"""What recorded numbers must be, worked out by other means than the recorder's."""

import math

import pytest
import torch

from torch_dap.tensors.statistics import Statistics
from torch_dap.trace.schema import Measures


def defined_fingerprint(tensor):
    """The sum as docs/trace-format.md gives it."""
    flat = tensor.double().reshape(-1).nan_to_num(3.0, 5.0, -7.0)
    turns = torch.arange(len(flat)) * 1563 % 4093
    return float((flat * torch.cos(2 * math.pi * turns.double() / 4093)).sum())


def assert_describes(measures, tensor, may_lack_fingerprint=False):
    live = Statistics(tensor)
    for word in Measures._fields[:-1]:
        margin = 1e-6 * live.rms if word == "mean" and live.rms > 0 else 0
        assert getattr(measures, word) == pytest.approx(getattr(live, word), rel=2e-5, abs=margin, nan_ok=True), word
    if may_lack_fingerprint and math.isnan(measures.fingerprint):
        return
    margin = 3e-6 * live.norm if live.norm > 0 else 1e-6
    assert measures.fingerprint == pytest.approx(defined_fingerprint(tensor.detach()), abs=margin)
