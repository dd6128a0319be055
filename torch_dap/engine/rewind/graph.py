"""A backward in which kept calls run without the mode. The nodes between them are watched, and the gradients that
those give to the calls are kept.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from torch import Tensor

from ...tensors import torch_internals as internals
from .calls import Edge, KeptCall

#: These divide by nothing but a count, so after a finite forward they make finite gradients, and raise nothing.
BOUNDED = frozenset(
    f"{name}Backward{variant}"
    for name in """NllLoss NllLoss2D LogSoftmax Mean Sum Add Sub Neg Abs View UnsafeView T Transpose Permute Slice
    Select Squeeze Unsqueeze Clone""".split()  # noqa: SIM905
    for variant in "01"
)


class Graph:
    def __init__(self, calls: list[KeptCall], roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> None:
        """`calls` are in the order in which they ran. It walks no node inside a call."""
        self._calls, self._firsts = calls, [call.first_node for call in calls]
        #: The calls that the roots depend on, and the gradients that have arrived at their outputs.
        self.reached: dict[KeptCall, dict[Edge, list[Tensor]]] = {}
        self._leaves: list[Tensor] = []
        #: Those that the calls were given, with the gradients that they had, and the versions of those.
        self._given: list[tuple[Tensor, Tensor | None, int | None]] = []
        #: The nodes at which one call may hand a gradient straight to another, and the calls that have got one so.
        self._joints: dict[Any, KeptCall] = {}
        self._entered: set[KeptCall] = set()
        self._between: dict[Any, list[tuple[int, KeptCall, Edge]]] = {}
        self._pending: list[Any] = []
        self._handles: list[Any] = []
        #: No node is watched and no gradient kept, since only a rerun of the whole step can explain it.
        self.is_second_order = False
        for root, gradient in zip_longest(roots, gradients[: len(roots)]):
            node = root.grad_fn if isinstance(root, Tensor) else root.node
            if (call := self._meet(node)) and gradient is not None:
                self.arrive((internals.sequence_number_of(node), root.output_nr), gradient)
        while self._pending:
            node = self._pending.pop()
            if isinstance(node, KeptCall):
                for source in node.sources:
                    if call := self._meet(source):
                        self._joints[source] = call
                for number in node.earlier_outputs:
                    self._reach(self.call_of(number))
                self._given += ((leaf, leaf.grad, _version_of(leaf.grad)) for leaf in node.leaves)
                continue
            edges = node.next_functions
            for position, (following, number) in enumerate(edges):
                if call := self._meet(following):
                    self._between[node].append((position, call, (internals.sequence_number_of(following), number)))
            if not edges and hasattr(node, "variable"):
                self._leaves.append(node.variable)

    @classmethod
    def of_second_order(cls, calls: list[KeptCall]) -> "Graph":
        """The gradient of a gradient enters a call at any of its nodes, so no call can be run again by itself."""
        graph = cls(calls, (), ())
        graph.reached, graph.is_second_order = {call: {} for call in calls}, True
        return graph

    def leaves(self) -> list[Tensor]:
        """After the backward, those that no callee holds."""
        changed = (leaf for leaf, old, version in self._given if leaf.grad is not old or _version_of(old) != version)
        return [*self._leaves, *changed]

    def calls_that_ran(self) -> list[KeptCall]:
        """A call need not use all that it is given, so one that is reached may still await its own backward."""
        return [call for call, arrived in self.reached.items() if arrived or call in self._entered]

    def call_of(self, number: int) -> KeptCall | None:
        position = bisect_right(self._firsts, number) - 1
        return self._calls[position] if position >= 0 and number < self._calls[position].end_node else None

    def arrive(self, edge: Edge, gradient: Tensor) -> None:
        """A rerun may show that its call has read an earlier one's output, in an attribute that was not known."""
        if call := self.call_of(edge[0]):
            self.reached.setdefault(call, {}).setdefault(edge, []).append(gradient)

    def in_order_of_backward(self) -> Iterator[KeptCall]:
        """With those that are found to be reached on the way."""
        return (call for call in reversed(self._calls) if call in self.reached)

    def kept(self) -> list[Tensor]:
        return [each for edges in self.reached.values() for gradients in edges.values() for each in gradients]

    def watch(self, mode: Any, is_ordinary: bool) -> None:
        """Autograd puts back the thread's modes after each node, so one pushed in a hook lasts for that node.

        `is_ordinary` says that all values are known to be finite, and that the loss is not scaled.
        """
        is_needed = not (is_ordinary and BOUNDED.issuperset([type(node).__name__ for node in self._between]))
        for node, feeds in self._between.items():
            if is_needed:
                self._handles.append(node.register_prehook(partial(_push, mode)))
            if feeds:
                self._handles.append(node.register_hook(partial(self._keep, feeds)))
        for node, call in self._joints.items():
            self._handles.append(node.register_prehook(partial(self._enter, call)))

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._between, self._joints = [], {}, {}

    def _meet(self, node: Any) -> KeptCall | None:
        if node is None:
            return None
        call = self.call_of(internals.sequence_number_of(node))
        if call is None and node not in self._between:
            self._between[node] = []
            self._pending.append(node)
        self._reach(call)
        return call

    def _reach(self, call: KeptCall | None) -> None:
        if call is not None and call not in self.reached:
            self.reached[call] = {}
            self._pending.append(call)

    def _enter(self, call: KeptCall, _: Any) -> None:
        self._entered.add(call)

    def _keep(self, feeds: list[tuple[int, KeptCall, Edge]], results: Sequence[Tensor | None], _: Any) -> None:
        for position, call, edge in feeds:
            if (gradient := results[position]) is not None:
                self.reached[call].setdefault(edge, []).append(gradient)


def _version_of(gradient: Tensor | None) -> int | None:
    return None if gradient is None else internals.version_of(gradient)


def _push(mode: Any, _: Any) -> None:
    if not internals.mode_count():
        internals.push_mode(mode)
    elif internals.mode_at(0) is not mode:
        for each in (mode, *internals.pop_modes()):
            internals.push_mode(each)


internals.hide_from_compiler(_push)
internals.hide_from_compiler(Graph._keep)
internals.hide_from_compiler(Graph._enter)
