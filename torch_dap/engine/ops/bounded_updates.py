"""With ordinary settings and gradients, torch's commonest optimizers stay far inside float32."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .finite import SUMMABLE

#: Squared, and divided by the least eps, gradients of this norm stay below 1e38.
LARGEST_GRADIENT = 1e12
_LARGEST_SETTING = 1e3
_LEAST_EPS = 1e-15
_SETTINGS = ("eps", "weight_decay", "dampening", "momentum")
_KINDS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def is_bounded(optimizer: Optimizer) -> bool:
    """Whether its step makes only finite values from gradients below `LARGEST_GRADIENT`."""
    if type(optimizer) not in _KINDS:
        return False
    for group in optimizer.param_groups:
        rate, parameters = group["lr"], group["params"]
        if isinstance(rate, Tensor) or not abs(rate) <= _LARGEST_SETTING:
            return False
        if parameters and parameters[0].dtype not in SUMMABLE:
            return False
        if not _are_ordinary(*map(group.get, _SETTINGS), *group.get("betas", ())):
            return False
    return True


@lru_cache(maxsize=64)
def _are_ordinary(eps: Any, decay: Any, dampening: Any, *fractions: Any) -> bool:
    """None stands for a setting that the optimizer does not have."""
    if any(isinstance(each, Tensor) for each in (eps, decay, dampening, *fractions)):
        return False
    are_small = all(abs(size or 0) <= _LARGEST_SETTING for size in (decay, dampening))
    return (
        are_small and all(0 <= (each or 0) < 1 for each in fractions) and (eps is None or _LEAST_EPS <= eps < math.inf)
    )
