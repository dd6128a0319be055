"""A two-dimensional cut through a tensor, and the histogram of its values."""

import torch
from torch import Tensor

from ...tensors.chunks import in_memory_order, pieces, widest_float, without_repeats
from ...tensors.statistics import magnitudes
from ...tensors.values import widened

BINS = 64
_COLOURS = 3


def plane_of(values: Tensor, index: list[int], channels: int | None, rows: int | None, columns: int | None) -> Tensor:
    """A view of shape [channels, rows, columns], at `index` in the other dimensions. A fourth channel is left out."""
    roles = (channels, rows, columns)
    shown = [axis for axis in roles if axis is not None]
    fixed = [axis for axis in range(values.ndim) if axis not in shown]
    plane = values.permute([*fixed, *shown])[tuple(index[axis] for axis in fixed)]
    for place, axis in enumerate(roles):
        if axis is None:
            plane = plane.unsqueeze(place)
    return plane[:_COLOURS]


def as_floats(piece: Tensor) -> Tensor:
    """In float32 where that is exact, and otherwise as wide as the device allows."""
    piece = widened(piece)
    if piece.is_complex():
        return magnitudes(piece)
    fits = piece.dtype is torch.float32 or piece.element_size() <= 2
    return piece.to(torch.float32 if fits else widest_float(piece))


def fractions(values: Tensor, low: float, high: float) -> Tensor:
    """Where each value lies between `low` and `high`, from 0 to 1; halfway if they are equal."""
    values = values.to(widest_float(values))
    # Halved, so that the width of float64's whole range is finite.
    width = high / 2 - low / 2
    return ((values / 2 - low / 2) / width).clamp_(0, 1) if width > 0 else torch.full_like(values, 0.5)


def histogram(plane: Tensor, low: float, high: float) -> list[int]:
    """How many finite elements fall in each of `BINS` equal parts of their range. None is left out by sampling."""
    distinct = without_repeats(plane)
    counts = torch.zeros(BINS + 1, dtype=torch.int64, device=plane.device)
    for piece in pieces(in_memory_order(distinct)):
        values = as_floats(piece)
        bins = fractions(values, low, high).mul_(BINS).clamp_(max=BINS - 1)
        # Zero times a finite value adds nothing; the others turn into NaN, and go to a bin that is dropped.
        bins = bins.add_(values * 0).nan_to_num_(BINS)
        counts += torch.bincount(bins.to(torch.uint8).reshape(-1), minlength=BINS + 1)
    return [count * (plane.numel() // distinct.numel()) for count in counts[:BINS].tolist()]
