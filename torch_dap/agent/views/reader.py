"""How much one request may read, so that a frame full of large tensors still answers at once."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...tensors.arrays import as_tensor, in_any_order
from ...tensors.statistics import Statistics

#: What each kind of look costs, in passes over the elements.
CHECK, SUMMARY, SEARCH = 1, 4, 16

_ELEMENT_PASSES = 400_000_000
_SECONDS = 0.5
# Even a click has a limit: overlapping strides can make more elements than could be read in a day.
_PATIENT_ELEMENT_PASSES = 1 << 40
_ACCELERATOR_SPEEDUP = 16
# So many tensors of up to this size are read however late it is.
_TRIFLES, _TRIFLE_SIZE = 256, 1 << 14


@dataclass(frozen=True)
class Health:
    """What a check of many tensors found. `spoiled` has (kind, name), with NaN before Inf."""

    spoiled: list[tuple[str, str]]
    unchecked: int
    without_values: int
    checked: int

    def warning(self) -> list[str]:
        if not self.spoiled:
            return []
        kind, name = self.spoiled[0]
        return [f"{kind} in {name}" + (f" (+{len(self.spoiled) - 1} more)" if len(self.spoiled) > 1 else "")]

    def assurance(self) -> list[str]:
        if self.unchecked:
            return [f"{self.unchecked:,} not checked"]
        if self.without_values:
            return [f"{self.without_values:,} with no values"]
        return ["finite"] if self.checked and not self.spoiled else []


class Reader:
    """One request's allowance, and the statistics it has paid for. A patient reader is one the user waits for."""

    def __init__(self, patient: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_patient = patient
        self._clock = clock
        self._deadline = math.inf if patient else clock() + _SECONDS
        self._allowance = _PATIENT_ELEMENT_PASSES if patient else _ELEMENT_PASSES
        # The value is kept so that its id stays its own.
        self._known: dict[int, tuple[object, Statistics, int]] = {}

    @property
    def is_spent(self) -> bool:
        """Whether even a small tensor would now be refused."""
        return len(self._known) >= _TRIFLES and self._clock() > self._deadline

    def statistics(self, value: Any, passes: int) -> Statistics | None:
        """Those of a tensor or array, if that many passes over it can be afforded."""
        if id(value) not in self._known:
            if self.is_spent:
                return None
            tensor = value if isinstance(value, Tensor) else as_tensor(in_any_order(value))
            self._known[id(value)] = value, Statistics(tensor), 0
        _, statistics, paid = self._known[id(value)]
        if passes > paid and statistics.cost > _TRIFLE_SIZE:
            is_accelerated = isinstance(value, Tensor) and not value.is_cpu
            price = statistics.cost * (passes - paid) // (_ACCELERATOR_SPEEDUP if is_accelerated else 1)
            if price > self._allowance or self._clock() > self._deadline:
                return None
            self._allowance -= price
            self._known[id(value)] = value, statistics, passes
        return statistics

    def health(self, tensors: Iterable[tuple[str, Any]]) -> Health:
        spoiled, unchecked, without_values, checked = [], 0, 0, 0
        for name, tensor in tensors:
            statistics = self.statistics(tensor, CHECK)
            if statistics is None:
                unchecked += 1
            elif not statistics.has_values:
                without_values += 1
            else:
                checked += 1
                if statistics.nonfinite:
                    spoiled.append(
                        ("NaN" if statistics.nan else "+Inf" if statistics.max == math.inf else "-Inf", name)
                    )
        spoiled.sort(key=lambda found: ("NaN", "+Inf", "-Inf").index(found[0]))
        return Health(spoiled, unchecked, without_values, checked)
