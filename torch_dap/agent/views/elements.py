"""A tensor's values by index, and the places of its NaNs and Infs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...tensors.arrays import as_tensor
from ...tensors.locations import Index, count_of, indices_of
from ...tensors.patterns import pattern_of
from ...tensors.statistics import Statistics
from ...tensors.summary import brief, index_text, type_and_shape
from ...tensors.values import SPARSE_LAYOUTS, unwrapped
from .expressions import extended
from .literals import element_text, host_values, values_text
from .reader import CHECK, Reader
from .view import Listing, Row, Text, View, counted

_KINDS = {"NaN": "nan", "+Inf": "+inf", "-Inf": "-inf"}
_INLINE_ELEMENTS = 8


@dataclass(frozen=True)
class Grid:
    """The values of a tensor or array, and the expression that an index can be put after."""

    values: Any
    expression: str | None
    #: The parts are not views of the program's memory, so writing to them would change nothing.
    is_copy: bool = False

    @classmethod
    def of(cls, value: Any, expression: str | None) -> "Grid | None":
        if not isinstance(value, Tensor):
            return cls(value.__array__(), expression)
        local = unwrapped(value)
        if local is None:
            return None
        if value.is_mkldnn:
            expression = extended(expression, ".to_dense()")
        elif hasattr(type(value), "to_local"):  # Indexing a DTensor itself could start a collective.
            expression = extended(expression, ".to_local()")
        elif not local.is_nested and local.shape != value.shape:
            expression = None
        return cls(local, expression, value.is_mkldnn or local.layout in SPARSE_LAYOUTS)

    def part(self, index: Index) -> Any:
        """A view of the same memory, where the layout has views."""
        if not isinstance(self.values, Tensor):
            return self.values[(*index, ...)]
        part = self.values
        if index and part.is_nested:
            part, index = part.unbind()[index[0]], index[1:]
        for position in index:
            part = part.select(0, position)
        return part

    def tensor(self, index: Index = ()) -> Tensor:
        part = self.part(index)
        return part if isinstance(part, Tensor) else as_tensor(part)

    def row(self, index: Index, name: str) -> Row:
        is_nested = isinstance(self.values, Tensor) and self.values.is_nested
        suffix = "".join(f"[{position}]" for position in index) if is_nested else index_text(index or ("()",))
        part = self.part(index)
        view = Slice(self, index) if part.ndim else Element(self, index)
        return Row(name, part, extended(self.expression, suffix), view)


class Element(View):
    def __init__(self, grid: Grid, index: Index) -> None:
        self.grid = grid
        self.index = index

    def text(self, reader: Reader) -> Text:
        value = host_values(self.grid.tensor(self.index))
        return Text(element_text(value.item(), value.dtype))


class Slice(View):
    menu_context = "tensor"

    def __init__(self, grid: Grid, index: Index) -> None:
        self.grid = grid
        self._index = index
        part = grid.part(index)
        self.item_count = part.size(0) if isinstance(part, Tensor) else len(part)

    def text(self, reader: Reader) -> Text:
        part = self.grid.part(self._index)
        if part.ndim == 1 and self.item_count <= _INLINE_ELEMENTS:
            return Text(values_text(self.grid.tensor(self._index), _INLINE_ELEMENTS) or "")
        tensor = shape_only(part)
        statistics = reader.statistics(part, CHECK)
        return Text(brief(tensor, statistics) if statistics else f"{type_and_shape(tensor)} (not read)")

    def item(self, position: int) -> Row:
        return self.grid.row((*self._index, position), f"[{position}]")


class Locations(View):
    """The elements of one non-finite kind."""

    def __init__(self, grid: Grid, kind: str, count: int, pattern: str) -> None:
        self._grid = grid
        self._kind = kind
        self._pattern = pattern
        self.item_count = count

    def text(self, reader: Reader) -> Text:
        return Text(f"{self._pattern} ({counted(self.item_count, 'element')})")

    def items(self, start: int, stop: int) -> list[Row]:
        indices = indices_of(self._grid.tensor(), self._kind, start, stop - start)
        return [self._grid.row(index, index_text(index)) for index in indices]


def nonfinite_view(grid: Grid, statistics: Statistics) -> View:
    tensor = grid.tensor()
    rows, patterns = [], []
    for name, kind in _KINDS.items():
        if count := count_of(statistics, kind):
            if tensor.is_nested or tensor.layout in SPARSE_LAYOUTS:
                pattern = f"first at {index_text(indices_of(tensor, kind, count=1)[0])}"
            else:
                pattern = pattern_of(tensor, kind)
            rows.append(Row(name, view=Locations(grid, kind, count, pattern)))
            patterns.append(f"{name}: {pattern}")
    return Listing("; ".join(patterns), rows)


def shape_only(value: Any) -> Tensor:
    """A tensor with the dtype and shape of a tensor or array, made without copying its elements."""
    if isinstance(value, Tensor):
        return value
    dtype = as_tensor(value.__array__().flat[:0]).dtype
    return torch.empty((), dtype=dtype, device="cpu").expand(value.shape)
