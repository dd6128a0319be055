"""Fetching a private name. One that is missing gets a stand-in that raises, and `missing` says what that costs."""

from functools import reduce
from typing import Any

import torch

OPERATIONS = "Tensor breakpoints"
BACKWARD = "Checks of the loss and of gradients"
PROFILER = "Hiding from the profiler"
COMPILE = "Watching code under torch.compile"
REWIND = "Rewinding"

_absent: list[tuple[str, str]] = []


def private(path: str, feature: str = OPERATIONS) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        _absent.append((path, feature))

    def stand_in(*_: object, **__: object) -> None:
        raise AttributeError(f"torch {torch.__version__} has no torch.{path}")

    return stand_in


def missing() -> list[str]:
    return [f"{feature}: off, because torch {torch.__version__} has no torch.{path}." for path, feature in _absent]


def supports(feature: str) -> bool:
    return all(feature != lost for _, lost in _absent)
