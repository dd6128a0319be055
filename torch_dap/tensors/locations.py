"""Where a tensor's NaNs and Infs are."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from .chunks import pieces, unravel, without_repeats
from .statistics import Statistics, magnitudes
from .values import SPARSE_LAYOUTS, unwrapped, widened

Index = tuple[int, ...]

_TESTS: dict[str, Callable[[Tensor], Tensor]] = {
    "nan": torch.isnan,
    "+inf": torch.isposinf,
    "-inf": torch.isneginf,
    "inf": torch.isinf,
    "nonfinite": lambda chunk: ~torch.isfinite(chunk),
}
_BATCH = 1024


def indices_of(tensor: Tensor, kind: str, start: int = 0, count: int = 8) -> list[Index]:
    """Up to `count` indices of elements of that kind, in row-major order, leaving out the first `start`."""
    if kind not in _TESTS:
        raise ValueError(f"kind must be one of {', '.join(_TESTS)}, not {kind!r}")
    local = unwrapped(tensor)
    if local is None or not (local.is_floating_point() or local.is_complex()):
        return []
    return list(islice(_indices(local, kind, start), count))


def count_of(statistics: Statistics, kind: str) -> int:
    nans = statistics.nan_count if kind in ("nan", "nonfinite") else 0
    positive = statistics.posinf_count if kind in ("+inf", "inf", "nonfinite") else 0
    negative = statistics.neginf_count if kind in ("-inf", "inf", "nonfinite") else 0
    return nans + positive + negative


def matching(values: Tensor, kind: str) -> Tensor:
    """True for each element of that kind, in a piece of a strided tensor."""
    values = widened(values)
    return _TESTS[kind](magnitudes(values) if values.is_complex() else values)


def _indices(local: Tensor, kind: str, skip: int) -> Iterator[Index]:
    if local.is_nested:
        return _in_rows(iter(local.unbind()), kind, skip)
    if local.layout in SPARSE_LAYOUTS:
        return _in_sparse(local, kind, skip)
    if without_repeats(local).numel() < local.numel():
        return _in_broadcast(local, kind, skip)
    return _in_dense(local, kind, skip)


def _in_dense(values: Tensor, kind: str, skip: int) -> Iterator[Index]:
    shape = tuple(values.shape)
    offset = 0
    for piece in pieces(values):
        if not torch.isfinite(widened(piece).sum()):
            positions = matching(piece, kind).reshape(-1).nonzero().view(-1)
            for first in range(skip, len(positions), _BATCH):
                yield from (unravel(offset + place, shape) for place in positions[first : first + _BATCH].tolist())
            skip = max(0, skip - len(positions))
        offset += piece.numel()


def _in_broadcast(values: Tensor, kind: str, skip: int) -> Iterator[Index]:
    """Counts instead of scanning, since such a view may have far more elements than memory could hold."""
    if values.stride(0) == 0:
        each = count_of(Statistics(values[0]), kind)
        first, skip = divmod(skip, each) if each else (values.shape[0], 0)
        for row in range(first, values.shape[0]):
            yield from ((row, *rest) for rest in _indices(values[row], kind, skip))
            skip = 0
        return
    compact = without_repeats(values)
    copies = values.numel() // compact.numel()
    row_size = math.prod(compact.shape[1:])
    done = 0
    # Visit only the rows that hold one, found in the view without its repeats.
    while found := list(islice(_in_dense(compact, kind, done), 1)):
        row = found[0][0]
        in_row = 1 if row_size == 1 else count_of(Statistics(compact[row]), kind)
        if skip < in_row * copies:
            yield from ((row, *rest) for rest in _indices(values[row], kind, skip))
        skip = max(0, skip - in_row * copies)
        done += in_row


def _in_rows(rows: Iterator[Tensor], kind: str, skip: int) -> Iterator[Index]:
    for position, row in enumerate(rows):
        yield from ((position, *rest) for rest in _indices(row, kind, skip))
        skip = max(0, skip - count_of(Statistics(row), kind)) if skip else 0


def _in_sparse(sparse: Tensor, kind: str, skip: int) -> Iterator[Index]:
    entries = sparse.to_sparse_coo().coalesce()
    for entry, *rest in _in_dense(entries.values(), kind, skip):
        yield (*entries.indices()[:, entry].tolist(), *rest)
