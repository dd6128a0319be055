"""Cheap watching of calls. It says which run without the mode, tests their results, and has the rewinder explain
those that are not finite. `backwards` and `updates` do the same for the rest of a step.
"""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...tensors import torch_internals as internals
from ...tensors.references import TensorRef
from ..context import Context
from ..ops.finite import all_finite, are_finite_on_host
from ..ops.thread_state import ThreadState
from ..plan import FIRST_STEPS, Plan
from .callees import Callee, Callees
from .calls import KeptCall, LiveCalls
from .failures import Failures
from .gradients import Updates
from .held_graphs import Allowance
from .inputs import LiveInputs
from .leaves import Leaves
from .pending import Answer, PendingTests, flags_of_results, read_flags
from .rewinder import Rewinder
from .step_log import StepLog

#: With more than so many in one step, the rest of it is watched cheaply.
_UPDATES_IN_A_STEP = FIRST_STEPS
_CALLS_IN_A_STEP = 1000
#: Of one callee in a later step that is watched in full, which may hold a whole validation.
_CALLS_IN_A_LATER_STEP = 8
#: How many steps a call is kept. Its backward may come late, as a generator's does after the steps of its critic.
_STEPS_KEPT, _STEPS_KEPT_FOR_BACKWARD = 2, 16


class ThreadCalls:
    def __init__(self, context: Context) -> None:
        self.live = LiveCalls()
        self.inputs = LiveInputs(self.live)
        self.pending = PendingTests(context)
        with context.shield():
            self.keeper = internals.GradientKeeper()
        self.has_watched_graph = False
        self.has_updated = False
        #: The program differentiates gradients, so its steps are logged.
        self.is_second_order = False
        #: While there is a graph of gradients, the calls that it may reach. It need not keep their outputs alive.
        self.under_gradients: dict[KeptCall, None] | None = None
        #: A call has returned NaN in this step.
        self.has_nan = False
        #: This step's bad sparse gradients, with their values. To add to one gives it new memory, with no mark.
        self.sparse_gradients: dict[TensorRef, Tensor] = {}


class Watcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.callees = Callees()
        self.leaves = Leaves()
        self.updates = Updates(context.history)
        self.has_device = False
        self._progress: Counter[int] = Counter()
        self.rewinder = Rewinder(context)
        self.failures = Failures(context)
        context.trace_back = self._trace_back
        self.on_unwatched_device_call: Callable[[], None] = lambda: None

    def calls_of(self, state: ThreadState) -> ThreadCalls:
        if state.calls is None:
            state.calls = ThreadCalls(self._context)
        return state.calls  # type: ignore[no-any-return]

    def follow(self, plan: Plan) -> None:
        if not plan.keeps_calls:
            self.failures.forget()
        if plan.keeps_step:
            self._context.threads.current()
        for state in list(self._context.threads.by_ident.values()):
            is_logged = plan.keeps_step or (plan.keeps_calls and state.calls and state.calls.is_second_order)
            state.log = (state.log or StepLog(self._context)) if is_logged else None
            state.defers = state.defers and plan.may_defer
            if not plan.keeps_calls:
                state.calls = None

    def settle(self, state: ThreadState) -> None:
        if state.calls is not None and state.calls.pending.tests and state.rerun is None:
            state.calls.pending.settle()

    def step_ended(self, state: ThreadState) -> None:
        calls, step = state.calls, self._context.session.step
        self._progress.clear()
        if calls is not None:
            if not (calls.has_updated and state.defers):
                self.settle(state)
            calls.has_updated = calls.has_nan = False
            calls.under_gradients, calls.sparse_gradients = None, {}
            for call in calls.live:
                may_wait = call.awaits_backward and not (call.is_watched or call.callee.allowance)
                if call.step < step - (_STEPS_KEPT_FOR_BACKWARD if may_wait else _STEPS_KEPT):
                    calls.live.drop(call)
        if state.log is not None:
            state.log.begin_step(list(calls.live) if calls else [])

    def note_progress(self, owner: object, most: int = _UPDATES_IN_A_STEP) -> None:
        """A second training beside a first optimizer that is still alive, or one with none, never ends a step."""
        session = self._context.session
        if self._context.plan.keeps_calls and not self._context.plan.is_cheap:
            self._progress[id(owner)] += 1
            if self._progress[id(owner)] > most:
                session.endless_step = session.step
                session.replan()

    def begin(self, state: ThreadState, target: Any, function: Any, args: Any, kwargs: Any, is_wanted: bool) -> Any:
        """Returns the kept call, if it is one. The caller runs it, and then calls `end` or `abandon`."""
        context, outer = self._context, state.call
        if state.rerun is not None or (outer is not None and not outer.is_watched):
            return None
        if outer is None and state.paused_mode is not None:
            state.resume()  # After an optimizer's step that raised.
        if not internals.mode_count() or internals.mode_at(0) is not state.mode:
            return None
        call, calls = None, state.calls or self.calls_of(state)
        with context.shield():
            callee = self.callees.of(target)
            if callee.is_transparent or (outer is not None and not callee.is_compiled):
                return None
            if not context.plan.is_cheap:
                self.note_progress(callee, _CALLS_IN_A_STEP)
            kept = KeptCall(callee, target, function, args, kwargs, context.sites.here(sys._getframe(1)))
            kept.begin(torch.is_grad_enabled(), context.history.first_live_node)
            kept.step, kept.outer, kept.has_compiled = context.session.step, outer, callee.is_compiled
            kept.is_watched = not callee.is_compiled and self._must_watch(state, kept, is_wanted)
            if kept.environment.has_grad and (callee.allowance or kept.argument_objects):
                self._make_way(calls.live, kept)
            self.has_device |= bool(callee.devices)
            if callee.devices and not kept.is_watched:
                self.on_unwatched_device_call()
            self.rewinder.is_data_parallel |= callee.is_data_parallel
            if state.log is not None and outer is None:
                state.log.add_call(kept)
            call = kept
        if call is None:
            return None
        state.defers = self.has_device and context.plan.may_defer and not call.is_watched and outer is None
        if not state.defers and calls.pending.tests:
            calls.pending.settle()
        state.call = call
        if not call.is_watched:
            state.pause()
        return call

    def _make_way(self, live: LiveCalls, call: KeptCall) -> None:
        callee, last_backward = call.callee, self._context.history.first_live_node
        last, callee.last_with_objects = callee.last_with_objects(), weakref.ref(call)
        if callee.allowance is None and last in live.calls and last.has_graph_in_arguments():
            callee.allowance = Allowance()
            callee.allowance.admit(last, last_backward)
        for old in callee.allowance.admit(call, last_backward) if callee.allowance else ():
            live.drop(old)

    def is_transparent(self, module: Any) -> bool:
        plan = self._context.plan
        with self._context.faults:
            return (plan.keeps_calls or plan.keeps_step) and self.callees.of(module).is_transparent
        return False

    def end(self, state: ThreadState, call: KeptCall, result: Any) -> None:
        if not self._leave(state, call):
            return
        context, calls, outputs, flags = self._context, state.calls or self.calls_of(state), [], []
        with context.shield():
            outputs = call.end(result)
            if state.log is not None:
                state.log.end_call(call, outputs)
            self.failures.note(state, call, outputs)
            if call.edges:
                calls.live.add(call, outputs)
                calls.has_watched_graph |= call.is_watched
            if not (call.is_watched or call.has_bad_read or self.has_device) and are_finite_on_host(outputs):
                return
            if not call.is_watched:
                flags = flags_of_results(outputs, call.callee.devices)
            elif context.marks and (marked := [each for each in outputs if context.is_marked(each)]):
                self.rewinder.note_watched(call, marked)
        if call.is_watched:
            self._say_if_watched_for_good(call.callee)
            return

        def answer(sums: list[float]) -> None:
            if call.has_bad_read or not math.isfinite(sum(sums)):
                calls.has_nan |= any(map(math.isnan, sums))
                self.rewinder.explain_outputs(state, call, outputs)

        if state.defers:
            with context.shield():
                calls.pending.protect(call)
        self.test(state, flags, answer, outputs + call.inputs, always=call.has_bad_read)
        if call.has_bad_read:
            calls.pending.settle()

    def abandon(self, state: ThreadState, call: KeptCall, error: BaseException) -> None:
        if not self._leave(state, call) or call.is_watched:
            return
        with self._context.shield():
            call.learn()
            self.failures.note(state, call, [])
        if self.failures.is_worth_reruns(error):
            self.settle(state)
            self.failures.call_failed(state, call, error)

    def before_assert(self, state: ThreadState) -> None:
        """Inside a call, a kernel is about to end the device. Until then the call can run again, as far as that."""
        with self._context.shield():
            state.call.learn()
        self.settle(state)
        self.rewinder.run_again(state, state.call, None)

    def _trace_back(self, state: ThreadState, tensors: list[Tensor], error: BaseException) -> None:
        is_free = state.rerun is None and state.backward_frame is None and state.mode is not None
        if is_free and self._context.plan.keeps_calls and not internals.in_transform():
            self.failures.trace_back(state, tensors, error)

    def before_read(self, state: ThreadState, tensor: Tensor) -> None:
        """Of values that dispatch no operation. The program is about to wait for the device anyway."""
        call = state.call
        if call is None or call.is_watched:
            if state.defers and tensor.is_floating_point():
                self.settle(state)
        elif not call.has_bad_read:
            with self._context.shield():
                call.has_bad_read = not all_finite([tensor])

    def after_bad_number(self, state: ThreadState) -> None:
        if state.call is None or state.call.is_watched:
            self.settle(state)
        else:
            state.call.has_bad_read = True

    def _must_watch(self, state: ThreadState, call: KeptCall, is_wanted: bool) -> bool:
        context, callee, plan, calls = self._context, call.callee, self._context.plan, state.calls
        if is_wanted and context.session.endless_step != call.step:
            return True
        if calls.is_second_order and not state.log.is_whole:
            return True
        if calls.has_nan and any(map(context.is_marked, call.inputs)):  # It would only be run twice.
            return True
        if not plan.keeps_calls or callee.obstacle or callee.is_rewound_too_often or internals.in_transform():
            return True
        if call.argument_objects is not None and not call.argument_objects.is_whole:
            callee.obstacle = "its arguments hold too many objects to keep"
            return True
        if plan.is_cheap:
            return False
        return call.step < FIRST_STEPS or callee.count_in_step(call.step) <= _CALLS_IN_A_LATER_STEP

    def _say_if_watched_for_good(self, callee: Callee) -> None:
        if self._context.plan.is_cheap and not callee.has_said_obstacle:
            why = "it keeps returning NaN" if callee.is_rewound_too_often else None
            if why := callee.obstacle or why:
                callee.has_said_obstacle = True
                text = f"{callee.name} stays watched operation by operation, which is slower, because {why}."
                self._context.session.notice(text)

    def _leave(self, state: ThreadState, call: KeptCall) -> bool:
        if state.call is not call:
            return False
        state.call, call.outer = call.outer, None
        if not call.is_watched:
            state.resume()
        elif state.call is None:
            state.defers = self.has_device and self._context.plan.may_defer
        return self._context.plan.keeps_calls or state.log is not None

    def dissolve(self, state: ThreadState) -> None:
        """A module that trains inside its `forward` is the program's loop, and its children are the calls."""
        call = state.call
        if call is not None and not call.callee.is_compiled:
            call.callee.is_transparent = True
            self._leave(state, call)
            self._context.threads.inside.is_inside = False

    def test(self, state: ThreadState, flags: list[Tensor], answer: Answer, holds: list[Tensor], always: bool) -> None:
        pending = self.calls_of(state).pending
        if state.defers:
            pending.add(flags, answer, holds, always)
            pending.settle_if_full()
            return
        values = None
        with self._context.shield():
            values = read_flags(flags)
        if values is not None:
            with self._context.faults:
                answer(values)
