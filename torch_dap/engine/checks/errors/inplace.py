"""Which write overwrote a tensor that backward needed."""

import re
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....tensors import torch_internals as internals
from ....tensors.graphs import nodes_under
from ...base.stacks import Site
from ...context import Context
from ...ops.finite import memory_of
from ...ops.operation import Operation
from ...ops.training import Backward
from . import places

_OVERWRITTEN = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].*expected version (\d+)", re.DOTALL)
_REMEMBERED_WRITES = 4096


@dataclass(slots=True)
class _Write:
    op: str
    site: Site
    sequence_number: int
    storage_id: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()
    #: None for a write inside an unwatched call, which is known from its rerun.
    version: int | None = None
    requires_grad: bool = False


class InPlaceWrites:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._writes: deque[_Write] = deque(maxlen=_REMEMBERED_WRITES)
        #: A rerun is given copies of what it overwrites. This has the `id` of each one's original.
        self._originals: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def forget(self) -> None:
        self._writes.clear()

    def note_copy(self, copy: Tensor, original: Tensor) -> None:
        ours, theirs = memory_of(copy), memory_of(original)
        if ours is not None and theirs is not None:
            self._originals[ours.untyped_storage()] = id(theirs.untyped_storage())

    def note_write(self, operation: Operation) -> None:
        target, number = operation.target, operation.state.sequence_number
        if isinstance(target, Tensor) and (memory := memory_of(target)) is not None:
            shapes = (_shape_of(target), _shape_of(internals.base_of(target)))
            site = self._context.sites.here(sys._getframe(1))
            storage_id, version = id(memory.untyped_storage()), internals.version_of(target)
            write = _Write(operation.name, site, number, storage_id, shapes, version, target.requires_grad)
            self._writes.append(write)
            if rerun := operation.state.rerun:
                real_id = self._originals.get(memory.untyped_storage(), storage_id)
                self._writes.append(
                    replace(write, storage_id=real_id, sequence_number=rerun.real_number(number), version=None)
                )

    def explain(self, backward: Backward, error: BaseException) -> list[str]:
        said = _OVERWRITTEN.search(str(error))
        if said is None:
            return []
        shape, version = tuple(map(int, re.findall(r"\d+", said[1]))), int(said[2])
        for node, saved in _nodes_that_raise(backward.roots, said[0]):
            lines, scope = [], self._context.session.scope
            if made := places.forward_of(node, self._context):
                lines.append(places.at(f"The tensor was saved for backward by {made[1]}", made[0], scope))
            if write := self._overwriter(internals.sequence_number_of(node), saved, shape, version):
                lines.append(places.at(f"It was overwritten by {write.op}", write.site, scope))
            if lines:
                return lines
        return []

    def _overwriter(self, saved_at: int, saved: Tensor | None, shape: tuple[int, ...], version: int) -> _Write | None:
        """The first write after the saving. Where torch does not show the saved tensor, its shape has to do."""
        memory = None if saved is None else memory_of(saved)
        storage_id = memory is not None and id(memory.untyped_storage())
        later = [write for write in list(self._writes) if write.sequence_number > saved_at]
        later.sort(key=lambda write: write.sequence_number)
        # Of several with that shape, one that is part of a graph is the likeliest.
        for write in sorted(later, key=lambda write: not (storage_id or write.requires_grad)):
            is_it = write.storage_id == storage_id if storage_id else shape in write.shapes
            if is_it and write.version in (version, None):
                return write
        for site, reference, number in list(self._context.history.updates):
            optimizer = reference() if number > saved_at else None
            parameters = [each for group in optimizer.param_groups for each in group["params"]] if optimizer else []
            memories = [memory for each in parameters if (memory := memory_of(each)) is not None]
            if any(
                id(m.untyped_storage()) == storage_id if storage_id else sorted(m.shape) == sorted(shape)
                for m in memories
            ):
                return _Write(f"{type(optimizer).__name__}.step", site, number)
        return None


def _nodes_that_raise(outputs: Sequence[Any], message: str) -> Iterator[tuple[Any, Tensor | None]]:
    """Latest first, which is the order in which backward runs them."""
    for node in sorted(nodes_under(outputs), key=internals.sequence_number_of, reverse=True):
        for fault, saved in internals.saved_tensor_faults(node):
            if message in fault:
                yield node, saved


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A strided nested tensor has none."""
    return () if tensor.is_nested and tensor.layout is torch.strided else tuple(tensor.shape)
