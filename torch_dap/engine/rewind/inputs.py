"""A program may overwrite a call's input before the backward, as `h += block(h)` does. A rerun needs the old values."""

import weakref
from itertools import takewhile

from torch import Tensor
from torch.nn import Parameter

from ...tensors.values import last_offset
from ..ops.finite import memory_of
from .calls import KeptCall, LiveCalls
from .held_graphs import Allowance

_MOST_BYTES, _MOST_LISTED = 64 << 20, 10_000
_Reader = tuple[weakref.ref[KeptCall], int]


class LiveInputs:
    """One thread's. Few programs write between a call and its backward, so calls are listed only at a write."""

    def __init__(self, live: LiveCalls) -> None:
        self._live = live
        #: By `id` of a storage, each call that was given it, and the position among its inputs.
        self._readers: dict[int, list[_Reader]] = {}
        self._last_backward = self._listed_to = self._count = self._bytes = 0

    def before_write(self, target: Tensor, is_recorded: bool, last_backward: int) -> None:
        """`is_recorded` says that the write gets an autograd node. `last_backward` changes with each backward."""
        if last_backward != self._last_backward or self._count > _MOST_LISTED:
            self._readers, self._last_backward = {}, last_backward
            self._listed_to = self._count = self._bytes = 0
        self._list_new_calls()
        if (written := memory_of(target)) is None:
            return
        for reference, position in self._readers.pop(id(written.untyped_storage()), ()):
            if (call := reference()) is not None and call in self._live.calls:
                if is_recorded:  # The input may now lead to the call's own graph.
                    call.callee.allowance = call.callee.allowance or Allowance()
                if not call.is_watched:
                    self._preserve(call, call.inputs[position], written)

    def _list_new_calls(self) -> None:
        for call in list(takewhile(lambda each: each.end_node > self._listed_to, reversed(self._live.calls.copy()))):
            self._listed_to, self._count = max(self._listed_to, call.end_node), self._count + 1
            self._bytes += sum(_size_of(copy) for _, copy in call.copies.values())
            for position, tensor in enumerate(call.inputs):
                if not isinstance(tensor, Parameter) and (memory := memory_of(tensor)) is not None:
                    self._readers.setdefault(id(memory.untyped_storage()), []).append((weakref.ref(call), position))

    def _preserve(self, call: KeptCall, tensor: Tensor, written: Tensor) -> None:
        if id(tensor) in call.copies or (memory := memory_of(tensor)) is None:
            return
        if self._bytes + _size_of(memory) <= _MOST_BYTES:
            self._bytes += _size_of(memory)
            call.preserve(tensor)
        elif _may_overlap(memory, written):
            call.has_lost_an_input = True


def _size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _may_overlap(*tensors: Tensor) -> bool:
    starts = [each.storage_offset() * each.element_size() for each in tensors]
    return bool(max(starts) < min((last_offset(each) + 1) * each.element_size() for each in tensors))
