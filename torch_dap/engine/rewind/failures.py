"""Running calls again when the program raises, so that the checks can explain it as if they had watched."""

import re
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from torch import Tensor

from ...tensors import devices
from ...tensors import torch_internals as internals
from ..context import Context
from ..ops.lineage import Made, ancestors, record_of
from ..ops.spans import learn_layout
from ..ops.thread_state import ThreadState
from ..ops.training import Backward
from .calls import KeptCall
from .graph import Graph
from .past_calls import Past, PastCall
from .rerun import NeedsGraph, Rerun
from .state.write_guard import CannotRerun

#: A program that catches an exception, and meets it again and again, is not helped by more.
_TIMES_FOR_AN_ERROR = 3
_MOST_CALLS, _MOST_IN_A_BACKWARD, _MOST_ERRORS = 8, 64, 1000


class Failures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.recent: deque[tuple[ThreadState, Past]] = deque(maxlen=_MOST_CALLS)
        self._met: Counter[object] = Counter()

    def forget(self) -> None:
        self.recent.clear()
        self.forget_errors()

    def forget_errors(self) -> None:
        """One that reaches the user was not caught, and may come as often as a notebook's cell is run."""
        self._met.clear()

    def note(self, state: ThreadState, call: KeptCall, outputs: list[Tensor]) -> None:
        """Each call, once it has returned or raised. Call it inside a shield."""
        callee = call.callee
        if call.is_watched:
            learn_layout(callee.layouts, call.site, call.first_node, state.forward_sites)
            return
        layouts = {} if call.has_compiled else callee.layouts
        state.spans.add((call.first_node, internals.next_sequence_number(), call.site, callee.name, layouts))
        if outputs:
            past = PastCall(call)
            self.recent.append((state, past))
            self._context.lineage.note_call(weakref.ref(past), callee.name, call.site, call.inputs, outputs)

    def is_worth_reruns(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or getattr(error, "reaches_program", False):
            return False
        if isinstance(error, (StopIteration, *internals.DEVICE_ERRORS)) or devices.has_run_out(error):
            return False
        if len(self._met) > _MOST_ERRORS:
            return False
        kind = (type(error), re.sub(r"\d+", "", _message_of(error))[:80])
        self._met[kind] += 1
        return self._met[kind] <= _TIMES_FOR_AN_ERROR and not devices.note_failure(error)

    def call_failed(self, state: ThreadState, call: KeptCall, error: BaseException) -> None:
        self.trace_back(state, call.inputs)
        self._run(state, call, lambda _: None, error)

    def backward_failed(self, backward: Backward, graph: Graph | None, error: BaseException) -> None:
        """What does not fail again has still shown which lines made its nodes, and what it overwrote."""
        state = backward.state
        if graphless := [root for root in backward.roots if isinstance(root, Tensor) and not root.requires_grad]:
            self.trace_back(state, graphless)
            return

        def differentiate(rerun: Rerun) -> None:
            assert graph is not None
            rerun.backward(graph.reached[rerun.call])
            for edge, gradient in rerun.passed_on:
                graph.arrive(edge, gradient)

        reached = sorted(graph.reached if graph else (), key=lambda call: -call.first_node)
        if any(
            self._run(state, call, differentiate, error, keeps_graph=True) for call in reached[:_MOST_IN_A_BACKWARD]
        ):
            return
        for owner, past in list(self.recent):
            if owner is state and past.step >= self._context.session.step - 1:
                call = self._revived(past)
                if call is not None and call not in reached:
                    self._run(state, call, lambda _: None)

    def trace_back(self, state: ThreadState, tensors: Iterable[Tensor], error: BaseException | None = None) -> None:
        """Fills in how the unwatched calls behind these tensors made their results."""
        waiting: dict[Past, list[tuple[Made, int]]] = {}
        with self._context.shield():
            for record, _ in ancestors(filter(None, map(record_of, tensors))):
                reference, position = record.returned_by or (None, 0)
                if isinstance(reference, weakref.ref) and (past := reference()):
                    waiting.setdefault(past, []).append((record, position))
        if waiting and error is not None and not self.is_worth_reruns(error):
            return
        for past, records in waiting.items():

            def compare(rerun: Rerun, records: list[tuple[Made, int]] = records) -> None:
                with self._context.shield():
                    for record, position in records:
                        again = record_of(rerun.outputs[position]) if position < len(rerun.outputs) else None
                        if again and again.site and (again.shape, again.dtype) == (record.shape, record.dtype):
                            record.take_past_of(again)

            if call := self._revived(past):
                self._run(state, call, compare)
            for record, _ in records:
                record.returned_by = None

    def _revived(self, past: Past) -> KeptCall | None:
        with self._context.shield():
            return past.revived()
        return None

    def _run(
        self,
        state: ThreadState,
        call: KeptCall,
        then: Callable[[Rerun], None],
        error: BaseException | None = None,
        keeps_graph: bool = False,
    ) -> bool:
        """True if it raised the program's error again."""
        context, rerun = self._context, Rerun(self._context, state, call)
        if call.callee.obstacle:
            return False
        with context.session.rewinding(), context.faults, suppress(CannotRerun), rerun.isolated():
            try:
                rerun.forward(keeps_graph)
                learn_layout(call.callee.layouts, call.site, rerun.first_node, state.forward_sites)
                then(rerun)
                return False
            except (NeedsGraph, Exception) as again:
                if error is not None and getattr(again, "reaches_program", False):
                    raise  # A hit, which a watched call would have had before its error.
                if error is not None and _is_same(again, error, call, keeps_graph):
                    context.emit("failed_again", error, again)
                    return True
        # `torch.func` refuses hooks on saved tensors, too.
        return not keeps_graph and self._run(state, call, then, error, keeps_graph=True)


def _is_same(again: BaseException, error: BaseException, call: KeptCall, has_graph: bool) -> bool:
    """The compiler and its kernels have their own words for the same error."""
    if call.has_compiled:
        return isinstance(again, Exception) and (has_graph or "saved tensor hooks" not in _message_of(again))
    ours, theirs = (re.sub(r"\d+", "", _message_of(each))[:40] for each in (again, error))
    return type(again) is type(error) and ours == theirs


def _message_of(error: BaseException) -> str:
    """Without running its `__str__`, which is the program's code."""
    return next((each for each in error.args if type(each) is str), "")
