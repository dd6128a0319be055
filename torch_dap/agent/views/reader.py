"""How much one request may read, so that a frame full of large tensors still answers at once."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...tensors.arrays import as_tensor, in_any_order
from ...tensors.statistics import Statistics
from ...tensors.summary import MOST_ELEMENTS

#: What each kind of look costs, in passes over the elements.
CHECK, SUMMARY, SEARCH = 1, 4, 16

_ELEMENT_PASSES = 400_000_000
_SECONDS = 0.6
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


class _Allowance:
    def __init__(self, element_passes: float, is_late: Callable[[], bool]) -> None:
        self._element_passes = element_passes
        self._is_late = is_late
        self._tensors = 0

    @property
    def is_spent(self) -> bool:
        return self._tensors >= _TRIFLES and self._is_late()

    def pay(self, elements: int, price: int) -> bool:
        if elements > _TRIFLE_SIZE and (elements > MOST_ELEMENTS or price > self._element_passes or self._is_late()):
            return False
        self._tensors += 1
        self._element_passes -= price
        return True


class Reader:
    """One request's allowances, and the statistics it has paid for. A patient reader is one the user waits for."""

    def __init__(self, patient: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_patient = patient
        start, scale = clock(), math.inf if patient else 1
        # Apart, so that checking a large model leaves something for the tensors that have rows of their own.
        self._for_rows = _Allowance(_ELEMENT_PASSES * scale, lambda: clock() > start + _SECONDS * scale)
        self._for_checks = _Allowance(_ELEMENT_PASSES * scale, lambda: clock() > start + _SECONDS / 2 * scale)
        # With the passes paid for. The value is kept so that its id stays its own.
        self._known: dict[int, tuple[object, Statistics, int]] = {}

    @property
    def can_check(self) -> bool:
        return not self._for_checks.is_spent

    def statistics(self, value: Any, passes: int) -> Statistics | None:
        """Those of a tensor or array, if that many passes over it can be afforded."""
        return self._buy(value, passes, self._for_rows)

    def health(self, tensors: Iterable[tuple[str, Any]]) -> Health:
        spoiled, unchecked, without_values, checked = [], 0, 0, 0
        for name, tensor in tensors:
            statistics = self._buy(tensor, CHECK, self._for_checks)
            if statistics is None:
                unchecked += 1
            elif not statistics.has_values:
                without_values += 1
            else:
                checked += 1
                if statistics.nonfinite:
                    kind = "NaN" if statistics.nan else "+Inf" if statistics.max == math.inf else "-Inf"
                    spoiled.append((kind, name))
        spoiled.sort(key=lambda found: ("NaN", "+Inf", "-Inf").index(found[0]))
        return Health(spoiled, unchecked, without_values, checked)

    def _buy(self, value: Any, passes: int, allowance: _Allowance) -> Statistics | None:
        _, statistics, paid = self._known.get(id(value), (None, None, 0))
        if passes <= paid:
            return statistics
        if allowance.is_spent:
            return None
        statistics = statistics or Statistics(value if isinstance(value, Tensor) else as_tensor(in_any_order(value)))
        speedup = _ACCELERATOR_SPEEDUP if isinstance(value, Tensor) and not value.is_cpu else 1
        if not allowance.pay(statistics.cost, statistics.cost * (passes - paid) // speedup):
            return None
        self._known[id(value)] = value, statistics, passes
        return statistics
