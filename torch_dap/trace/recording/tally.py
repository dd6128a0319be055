"""What one walk over a finite piece of a tensor finds. The pieces' tallies add up to the tensor's."""

import math
from collections.abc import Iterable

#: Between these, squares neither overflow nor vanish in float32.
SMALLEST, LARGEST = 1e-15, 1e15

Tally = tuple[float, float, float, int, float, float, float]
"""The least and greatest element, the least magnitude but zero, the count of zeros, the sum, that of the squares,
and the fingerprint. A plain tuple, since one is made for each operation."""


def of_zeros(count: int) -> Tally:
    return 0.0, 0.0, math.inf, count, 0.0, 0.0, 0.0


def combined(pieces: Iterable[Tally | None]) -> Tally | None:
    """None as soon as a piece has none."""
    low, high, absmin, zeros, total, squares, fingerprint = math.inf, -math.inf, math.inf, 0, 0.0, 0.0, 0.0
    for piece in pieces:
        if piece is None:
            return None
        low, high, absmin = min(low, piece[0]), max(high, piece[1]), min(absmin, piece[2])
        zeros, total, squares = zeros + piece[3], total + piece[4], squares + piece[5]
        fingerprint += piece[6]
    return low, high, absmin, zeros, total, squares, fingerprint
