"""Say in words how a tensor's NaNs or Infs lie: "all of [2, :, :]"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .chunks import pieces, unravel, without_repeats
from .locations import matching
from .notation import index_text

_MOST_TRACKED = 4096
_MOST_LISTED = 6


@dataclass
class _Axis:
    """The positions along one dimension at which a match was seen; only their span once they are too many."""

    size: int
    low: float = math.inf
    high: float = -math.inf
    seen: set[int] = field(default_factory=set)

    def add(self, positions: Tensor) -> None:
        self.low, self.high = min(self.low, int(positions[0])), max(self.high, int(positions[-1]))
        if len(self.seen) <= _MOST_TRACKED:
            self.seen.update(positions[: _MOST_TRACKED + 1].tolist())

    def positions(self) -> Sequence[int]:
        return sorted(self.seen) if len(self.seen) <= _MOST_TRACKED else range(int(self.low), int(self.high) + 1)

    def __str__(self) -> str:
        positions = self.positions()
        if len(positions) == 1:
            return str(positions[0])
        if len(positions) == self.size:
            return ":"
        step = positions[1] - positions[0]
        if isinstance(positions, range) or list(positions) == list(range(positions[0], positions[-1] + 1, step)):
            if step == 1:
                return f"{positions[0]}:{positions[-1] + 1}"
            if len(positions) > _MOST_LISTED:
                return f"{positions[0]}:{positions[-1] + 1}:{step}"
        more = f", … {len(positions)} in all" if len(positions) > _MOST_LISTED else ""
        return f"({', '.join(map(str, positions[:_MOST_LISTED]))}{more})"


def pattern_of(values: Tensor, kind: str) -> str:
    """For a plain strided tensor that holds at least one element of that kind."""
    compact = without_repeats(values)
    axes, count, diagonal = _survey(compact, kind)
    if count == compact.numel():
        return "every element"
    labels = tuple(
        ":" if size != axis.size else str(axis) for size, axis in zip(values.shape, axes, strict=True)
    )  # A broadcast dimension repeats the pattern along its whole length.
    spans = [len(axis.positions()) for axis in axes]
    if count == math.prod(spans):
        if all(label.isdigit() for label in labels):
            return f"at {index_text(labels)}"
        is_column = len(labels) > 1 and labels[-1].isdigit() and set(labels[:-1]) == {":"}
        return f"all of {index_text(labels)}" + (f": column {labels[-1]} of every row" if is_column else "")
    if diagonal in (0, 1) and compact.shape[-2:] == values.shape[-2:]:
        rows, columns = values.shape[-2:]
        filled = max(0, min(rows, columns - diagonal))
        if count == math.prod(spans[:-2]) * (filled * (columns - diagonal) - filled * (filled - 1) // 2):
            where = "above" if diagonal else "on and above"
            return f"all {where} the diagonal of {index_text((*labels[:-2], ':', ':'))}"
    return f"scattered within {index_text(labels)}"


def _survey(values: Tensor, kind: str) -> tuple[list[_Axis], int, int | None]:
    """Each dimension's matches, their number, and the least of column - row among them."""
    shape = tuple(values.shape)
    axes = [_Axis(size) for size in shape]
    count, offset = 0, 0
    diagonals = []
    for piece in pieces(values):
        corner = unravel(offset, shape)
        offset += piece.numel()
        mask = matching(piece, kind).reshape((1,) * (len(shape) - piece.ndim) + tuple(piece.shape))
        found = int(torch.count_nonzero(mask))
        count += found
        if not found:
            continue
        mask = mask.view(torch.uint8)  # Its maximum is much faster than any() of booleans.
        for dim, axis in enumerate(axes):
            others = [other for other in range(len(shape)) if other != dim]
            axis.add((mask.amax(others) if others else mask).nonzero().view(-1) + corner[dim])
        if len(shape) > 1:
            present, first_columns = mask.reshape(-1, *mask.shape[-2:]).amax(0).max(1)
            rows = present.nonzero().view(-1)
            diagonals.append(int((first_columns[rows] - rows).min()) + corner[-1] - corner[-2])
    return axes, count, min(diagonals, default=None)
