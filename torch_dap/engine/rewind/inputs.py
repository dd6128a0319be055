"""A program may overwrite a call's input before the backward, as `h += block(h)` does. A rerun needs the old values."""

import weakref
from itertools import islice, takewhile

from torch import Tensor, strided

from ...tensors.torch_internals import in_transform
from ..ops.finite import memory_of
from ..ops.regions import Region
from .calls import KeptCall, LiveCalls
from .held_graphs import Allowance

_MOST_BYTES, _MOST_LISTED, _FEW = 16 << 20, 10_000, 8
#: To copy an input of this size costs less than to ask at each write whether it is touched.
_SMALL = 4096
#: Of the inputs that lie in other parts of a written storage. To go on with all frames of a rollout would be quadratic.
_MOST_FOLLOWED = 16
#: A call, the position among its inputs, and where that lies in its storage.
_Reader = tuple[weakref.ref[KeptCall], int, Region]


class LiveInputs:
    """One thread's. Few programs write between a call and its backward, so calls are listed only at a write."""

    def __init__(self, live: LiveCalls) -> None:
        self._live = live
        #: By `id` of a storage.
        self._readers: dict[int, list[_Reader]] = {}
        self._last_backward = self._listed_to = self._count = self._bytes = 0

    def is_unread(self, target: object) -> bool:
        """The quick way, which runs no operation. False proves nothing."""
        newest = next(reversed(self._live.calls), None)
        if newest is None or newest.end_node != self._listed_to or type(target) is not Tensor or in_transform():
            return False
        return target.layout is strided and id(target.untyped_storage()) not in self._readers

    def before_write(self, target: Tensor, is_recorded: bool, last_backward: int) -> None:
        """`is_recorded` says that the write gets an autograd node. `last_backward` changes with each backward."""
        if last_backward != self._last_backward or self._count > _MOST_LISTED:
            self._readers, self._last_backward = {}, last_backward
            self._listed_to = self._count = self._bytes = 0
        self._list_new_calls()
        memory = memory_of(target)
        if memory is None or not (readers := self._readers.pop(storage := id(memory.untyped_storage()), None)):
            return
        written, untouched = Region.of(memory), []
        for reference, position, region in readers:
            if (call := reference()) is None or call not in self._live.calls:
                continue
            # The input may now lead to the call's own graph, which would then never be freed.
            if is_recorded and not call.detach_input(position):
                call.callee.allowance = call.callee.allowance or Allowance()
            is_cheap = region.size <= _SMALL and self._bytes < _MOST_BYTES // 2
            if not (is_cheap or region.overlaps(written)):
                untouched.append((reference, position, region))
            elif not call.is_watched:
                self._preserve(call, call.inputs[position])
        if untouched:
            self._readers[storage] = untouched[-_MOST_FOLLOWED:]

    def _list_new_calls(self) -> None:
        newest = [*islice(reversed(self._live.calls), _FEW)]  # A copy, since a call may go at any moment.
        if len(newest) == _FEW and newest[-1].end_node > self._listed_to:
            newest = [*reversed(self._live.calls)]
        for call in reversed([*takewhile(lambda each: each.end_node > self._listed_to, newest)]):
            self._listed_to, self._count = call.end_node, self._count + 1
            self._bytes += sum(_size_of(copy) for _, copy in call.copies.values())
            for position, tensor in enumerate(call.inputs):
                # A rerun is given a leaf itself, to learn which gradient is whose.
                if not any(tensor is leaf for leaf in call.leaves) and (memory := memory_of(tensor)) is not None:
                    reader = (weakref.ref(call), position, Region.of(memory))
                    self._readers.setdefault(id(memory.untyped_storage()), []).append(reader)

    def _preserve(self, call: KeptCall, tensor: Tensor) -> None:
        if id(tensor) in call.copies:
            return
        if self._bytes + (size := _size_of(tensor)) <= _MOST_BYTES:
            self._bytes += size
            call.preserve(tensor)
        else:
            call.has_lost_an_input = True


def _size_of(tensor: Tensor) -> int:
    memory = memory_of(tensor)
    return 0 if memory is None else memory.numel() * memory.element_size()
