"""A call is kept while its graph lives. But what is kept of some calls holds that graph, or the one before it.

With no backward, as in a validation that lacks `no_grad`, those would never go. So only as many of them are kept as a
backward has been seen to need.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from ...tensors.torch_internals import sequence_number_of
from .state.objects import Contents, contents_of, tensors_under

_BEFORE_ANY_BACKWARD = 8
#: Calls that come again only after more steps are no part of the training.
_MOST_STEPS_BETWEEN = 8


class _Call(Protocol):
    step: int
    is_training: bool


class Allowance:
    """For one callee."""

    def __init__(self) -> None:
        self._calls: deque[weakref.ref[_Call]] = deque()
        self._backward = self._step = self._count = 0
        self._count_before: int | None = None
        #: The most calls before one backward, twice running. A validation swells only one count.
        self._usual: int | None = None

    def admit(self, call: _Call, last_backward: int) -> Iterator[Any]:
        """Yields those that make way for it. `last_backward` is a number that changes when one frees its graph."""
        if last_backward != self._backward or call.step != self._step:
            if self._count and call.step - self._step <= _MOST_STEPS_BETWEEN:
                self._usual = max(self._usual or 0, min(self._count, self._count_before or self._count))
                self._count_before = self._count
            self._backward, self._count = last_backward, 0
            self._calls.clear()
        self._step, self._count = call.step, self._count + 1
        self._calls.append(weakref.ref(call))
        if call.is_training:
            most = _BEFORE_ANY_BACKWARD if self._usual is None else self._usual * 3 // 2 + 1
        else:
            most = (self._usual or 1) * 3 // 2
        while len(self._calls) > most:
            if (oldest := self._calls.popleft()()) is not None:
                yield oldest


def leaves_graph_in(objects: Iterable[tuple[Any, Contents]]) -> bool:
    """Whether a tensor with a graph has been put in one of them."""
    return any(
        _has_graph(value)
        for thing, then in objects
        for key, value in (contents_of(thing) or {}).items()
        if then.get(key) is not value
    )


def replaces_graph_in(objects: Iterable[tuple[Any, Contents]]) -> bool:
    """Whether one of them has given up such a tensor, which its old contents still hold."""
    for thing, then in objects:
        now = contents_of(thing) or {}
        if any(_has_graph(value) for key, value in then.items() if now.get(key) is not value):
            return True
    return False


def ignores_some(sources: Sequence[Any], outputs: list[Tensor], first_node: int) -> bool:
    """Whether the outputs' graph lacks one of those nodes, as when a cell detaches the state that it is given."""
    wanted, seen = set(sources), set[Any]()
    pending: list[Any] = [each.grad_fn for each in outputs]
    while pending and wanted:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            wanted.discard(node)
            if sequence_number_of(node) >= first_node:
                pending += (following for following, _ in node.next_functions)
    return bool(wanted)


def _has_graph(value: object) -> bool:
    return any(each.grad_fn is not None for each in tensors_under(value))
