"""A call is kept while its graph lives. But what is kept of some calls holds that graph, or the one before it.

With no backward, as in a validation that lacks `no_grad`, those would never go. So only as many of them are kept as a
backward has been seen to need.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from heapq import nlargest
from typing import Any, Protocol

from torch import Tensor

from ...tensors.graphs import inputs_of, node_of, nodes_under
from ...tensors.torch_internals import sequence_number_of
from ..base.stacks import Site
from .state.objects import Contents, contents_of, tensors_under, values_only_in

_BEFORE_ANY_BACKWARD = 8
#: Calls that come again only after more steps are no part of the training.
_MOST_STEPS_BETWEEN = 8
_COUNTS_KEPT, _MOST_SITES = 8, 256


class _Call(Protocol):
    step: int
    site: Site
    is_training: bool


class _Series:
    """The calls from one site."""

    def __init__(self) -> None:
        self.calls: deque[weakref.ref[_Call]] = deque()
        #: The most before one backward, but for one count, which may be a validation's.
        self.usual = 0
        self._backward = self._step = self._count = 0
        self._counts: deque[int] = deque(maxlen=_COUNTS_KEPT)

    def add(self, call: _Call, last_backward: int) -> None:
        if last_backward != self._backward or call.step != self._step:
            if self._count and call.step - self._step <= _MOST_STEPS_BETWEEN:
                self._counts.append(self._count)
                largest = nlargest(2, self._counts)
                self.usual = max(self.usual, largest[-1]) if len(self._counts) > 2 else largest[-1]
            self._backward, self._step, self._count = last_backward, call.step, 0
        self._count += 1
        self.calls.append(weakref.ref(call))


class Allowance:
    """For one callee."""

    def __init__(self) -> None:
        self._series: dict[Site, _Series] = {}
        self._step = 0

    def admit(self, call: _Call, last_backward: int) -> list[Any]:
        """Returns those that make way for it. `last_backward` is a number that changes when one frees its graph."""
        old: list[weakref.ref[_Call]] = []
        if call.step != self._step or len(self._series) > _MOST_SITES:
            for each in self._series.values():
                old += each.calls
                each.calls.clear()
            self._step = call.step
            if len(self._series) > _MOST_SITES:
                self._series.clear()
        series = self._series.get(call.site) or self._series.setdefault(call.site, _Series())
        series.add(call, last_backward)
        usual = series.usual or max(each.usual for each in self._series.values())
        most = max(1, usual * 3 // 2)
        if call.is_training:
            most = most + 1 if usual else _BEFORE_ANY_BACKWARD
        while len(series.calls) > most:
            old.append(series.calls.popleft())
        return [kept for reference in old if (kept := reference()) is not None]


def replaces_graph_in(objects: Iterable[tuple[Any, Contents]]) -> bool:
    """Whether one of them has given up a tensor with a graph, which its old contents still hold."""
    old = (value for thing, then in objects for value in values_only_in(then, contents_of(thing) or {}))
    return any(each.grad_fn is not None for value in old for each in tensors_under(value))


def ignores_some(sources: Sequence[Any], outputs: list[Tensor], first_node: int) -> bool:
    """Whether the outputs' graph lacks one of those nodes, as when a cell detaches the state that it is given."""
    own = nodes_under(outputs if sources else (), lambda node: sequence_number_of(node) >= first_node)
    return bool(set(sources).difference(map(node_of, outputs), *map(inputs_of, own)))
