"""A tensor's elements written out in full precision, as Python would read them."""

import math
import struct

import torch
from torch import Tensor

from ...tensors.values import SPARSE_LAYOUTS, unwrapped, widened

_FLOAT32 = struct.Struct("f")


def element_text(value: complex, dtype: torch.dtype) -> str:
    """The fewest digits that give the same element back."""
    if isinstance(value, complex):
        return repr(complex(*(float(element_text(part, dtype.to_real())) for part in (value.real, value.imag))))
    if isinstance(value, float) and dtype is not torch.float64 and math.isfinite(value):
        for digits in (6, 7, 8, 9):
            short = float(f"{value:.{digits}g}")
            if abs(short) < 3.4028235e38 and _FLOAT32.unpack(_FLOAT32.pack(short))[0] == value:
                return repr(short)
    return repr(value)


def host_values(values: Tensor) -> Tensor:
    """A small plain tensor, in a form whose `tolist` is exact."""
    values = values.to_dense() if values.layout in SPARSE_LAYOUTS else values
    return (values if values.dtype is torch.uint64 else widened(values)).cpu().resolve_conj().resolve_neg()


def values_text(tensor: Tensor, limit: int) -> str | None:
    """Nested lists, one innermost list to a line. Past `limit` elements, `...` stands for the rest."""
    local = unwrapped(tensor)
    return None if local is None else _written(local, limit, 1)


def _written(values: Tensor, limit: int, depth: int) -> str:
    if not values.is_nested and math.prod(size or 1 for size in values.shape) <= limit:
        host = host_values(values)
        return _nested(host.tolist(), host.dtype, depth)
    if values.dim() == 1:
        first = values.narrow_copy(0, 0, limit) if values.layout is torch.sparse_coo else values[:limit]
        return _written(first, limit, depth)[:-1] + ", ...]"
    rows = []
    parts = values.unbind() if values.is_nested else values
    for position in range(values.size(0)):
        if limit <= 0:
            rows.append("...")
            break
        rows.append(_written(parts[position], limit, depth + 1))
        limit -= max(parts[position].numel(), 1)
    return _stacked(rows, depth)


def _nested(values: object, dtype: torch.dtype, depth: int) -> str:
    if not isinstance(values, list):
        assert isinstance(values, int | float | complex)
        return element_text(values, dtype)
    if values and isinstance(values[0], list):
        return _stacked([_nested(row, dtype, depth + 1) for row in values], depth)
    return f"[{', '.join(element_text(value, dtype) for value in values)}]"


def _stacked(rows: list[str], depth: int) -> str:
    return "[" + (",\n" + " " * depth).join(rows) + "]"
