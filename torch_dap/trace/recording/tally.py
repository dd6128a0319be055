"""What one walk over a finite piece of a tensor finds. The pieces' tallies add up to the tensor's."""

import math
from typing import NamedTuple

#: Between these, squares neither overflow nor vanish in float32.
SMALLEST, LARGEST = 1e-15, 1e15


class Tally(NamedTuple):
    low: float
    high: float
    #: The least magnitude that is not zero.
    absmin: float
    zeros: int
    total: float
    squares: float
    fingerprint: float

    @classmethod
    def of_zeros(cls, count: int) -> "Tally":
        return cls(0.0, 0.0, math.inf, count, 0.0, 0.0, 0.0)

    @classmethod
    def of_all(cls, pieces: "list[Tally]") -> "Tally":
        if len(pieces) == 1:
            return pieces[0]
        low, high, absmin, *sums = zip(*pieces, strict=True)
        return cls._make((min(low), max(high), min(absmin), *map(sum, sums)))
