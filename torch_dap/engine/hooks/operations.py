"""Sends the events of the operations that the mode's handler cannot finish with."""

import sys
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from torch import is_grad_enabled

from ...tensors import devices
from ...tensors import torch_internals as internals
from ..base.stacks import Site, receives_from_a_process
from ..context import Context
from ..ops.call_sites import ForwardSites
from ..ops.finite import is_clean
from ..ops.operation import Operation
from ..ops.table import OpInfo, tensors_in
from ..ops.thread_state import ThreadState
from .devices.autograd_threads import numbering_here
from .pending_births import PendingBirths
from .sampling import Sampling

_MOST_NODES_OF_AN_OPERATION = 4


class Operations:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.sampling = Sampling(context)
        self.pending_births = PendingBirths(context)

    def note_node(self, state: ThreadState, info: OpInfo, next_number: int) -> Site | None:
        """Autograd has just made a node for this operation. Its backward will be blamed on this site.

        Outside backward, that is also its live site, and is returned.
        """
        # Under `torch.func` one operation makes a node for each level.
        own = state if get_ident() == state.sole_thread else numbering_here(self._context, state)
        numbers = range(max(own.sequence_number, next_number - _MOST_NODES_OF_AN_OPERATION), next_number)
        own.sequence_number = next_number
        if not numbers:
            return None
        try:
            site, name = self._context.sites.here(sys._getframe(1).f_back), info.name
            if state.backward_frame is not None and internals.current_node() is not None:
                operation = Operation(self._context, state, info, (), {})  # A gradient's graph belongs to its forward.
                site, name = operation.site, operation.forward_op or name
            own.forward_sites = own.forward_sites or ForwardSites(numbers[0])
            for number in numbers:
                own.forward_sites.note(number, site, name)
            if not site.stack.was_seen:
                state.until_detailed = 0
        except Exception as error:
            self._context.session.fault(error)
            return None
        return None if state.backward_frame else site

    def note_write(self, state: ThreadState, info: OpInfo, args: Any, kwargs: Any) -> None:
        context, calls = self._context, state.calls
        context.plan.emit("before_write", Operation(context, state, info, args, kwargs))
        if calls and calls.live.calls and state.backward_frame is None and state.rerun is None:
            with context.faults:
                for _, target, _ in info.written(args, kwargs):
                    if not calls.inputs.is_unread(target):
                        is_recorded = is_grad_enabled() and any(each.requires_grad for each in tensors_in(args))
                        with context.shield():
                            calls.inputs.before_write(target, is_recorded, context.history.first_live_node)

    def run_in_detail(
        self,
        state: ThreadState,
        info: OpInfo,
        args: Any,
        kwargs: Any,
        is_suspect: bool,
        call: Callable[[Context, Operation], Any] | None = None,
    ) -> Any:
        context = self._context
        operation = Operation(context, state, info, args, kwargs)
        operation.is_suspect = is_suspect
        if info.communicates and state.call is not None:
            with context.faults:
                state.call.callee.note_collective(operation.stack)
        if context.plan.looks_before or (is_suspect and (info.writes or info.updates_statistics or info.communicates)):
            context.emit("before_operation", operation)
        operation.started = perf_counter()
        try:
            operation.result = call(context, operation) if call else info.call(*args, **kwargs)
        except Exception as error:
            self.failed(state, info, args, kwargs, error)
            raise
        operation.seconds = perf_counter() - operation.started
        context.lineage.note(state, info, args, operation.result, None)
        self.conclude(operation, needs_scan=info.scans and not operation.is_suspect)
        return operation.result

    def follow(self, state: ThreadState, info: OpInfo, args: Any, kwargs: Any, result: Any) -> None:
        """An operation on unmarked operands may have made a non-finite value."""
        operation = Operation(self._context, state, info, args, kwargs)
        operation.result, operation.started, operation.is_suspect = result, perf_counter(), True
        self.conclude(operation, needs_scan=False)

    def failed(self, state: ThreadState, info: OpInfo, args: Any, kwargs: Any, error: Exception) -> None:
        devices.note_failure(error)
        if not info.refused_a_number(error):  # Then the mode tries again.
            if self._context.plan.keeps_calls and state.mode is not None:
                with self._context.faults, internals.as_outside_dispatch(state.mode):
                    self._context.trace_back(state, list(tensors_in((*args, *kwargs.values()))), error)
            self._context.emit("operation_failed", Operation(self._context, state, info, args, kwargs), error)

    def conclude(self, operation: Operation, needs_scan: bool) -> None:
        info, args, kwargs, lost = operation.info, operation.args, operation.kwargs, None
        with self._context.shield():
            try:
                if needs_scan:
                    operation.is_suspect = not is_clean(info, args, kwargs, operation.result)
                elif operation.is_suspect and devices.capture_probes and info.scans:
                    devices.wait_for(tensors_in(args))
            except RuntimeError as error:
                if not devices.note_failure(lost := error):
                    raise
            else:
                self._send(operation)
        if lost and devices.has_failed:  # The program gets it from the line that caused it, not from a later one.
            self.failed(operation.state, info, args, kwargs, lost)
            raise lost.with_traceback(None)

    def _send(self, operation: Operation) -> None:
        context, plan, state = self._context, self._context.plan, operation.state
        operation.has_run = True
        if operation.info.always_follows and receives_from_a_process(operation.live_stack):
            operation.is_numbered = False
            state.count -= 1
        if operation.info.is_higher_order:
            text = f"the operations inside {operation.name} go unwatched; its results are watched."
            context.session.notice_for_good(text)
        if operation.is_suspect:
            plan.emit("suspect_operation", operation)
        is_birth = operation.is_suspect and bool(plan.listeners["birth"]) and operation.is_birth
        if is_birth and operation.forward_op and not operation.is_deferred:
            self.pending_births.add(operation)
        hearers = plan.listeners["operation"]
        plan.tell(
            (c for c in hearers if not (operation.was_scanned and c is plan.scanning_check)), "operation", operation
        )
        if is_birth and operation.is_judged:
            plan.emit("birth", operation)
        if state.until_detailed < 0:
            self.sampling.offer(operation)
        plan.emit("after_operation", operation)
        context.delivery.report_operation(operation)
