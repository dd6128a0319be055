"""The events around an optimizer's step, and the step counter."""

import itertools
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...tensors.torch_internals import (
    OPTIMIZER_STEP,
    has_other_step_hooks,
    hide_from_compiler,
    leave_compiled_step,
    next_sequence_number,
)
from ..base.stacks import leave_out_this_frame
from ..check import Requires
from ..context import Context
from ..ops.thread_state import ThreadState
from ..ops.training import Update
from ..rewind.steady.updates import SteadyUpdates
from ..rewind.updates import UpdateWatcher
from ..rewind.watcher import Watcher
from .devices.graphs import GraphHooks
from .patches import Patches
from .threads import Threads


class OptimizerHooks:
    def __init__(self, context: Context, threads: Threads, watcher: Watcher) -> None:
        self._context = context
        self._threads = threads
        self._graphs = GraphHooks(context)
        self._calls, self._watcher = watcher, UpdateWatcher(context, watcher)
        self._steady = SteadyUpdates(context, watcher)
        #: Those that call their closure several times, and change the weights in between.
        self._searching: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.steps_seen = 0
        #: Torch is iterating over its hooks while ours runs, so they cannot be removed then.
        self.is_running = False
        #: By thread, the outermost step that has begun, with the `id` of its frame.
        self._updates: dict[int, tuple[Update, int]] = {}
        #: By `id` of its frame, the thread of each step that takes the short way.
        self._steady_updates: dict[int, ThreadState] = {}

    def install(self, patches: Patches) -> None:
        hide_from_compiler(OptimizerHooks._before)
        hide_from_compiler(OptimizerHooks._after)
        patches.on_undo(register_optimizer_step_pre_hook(self._before).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after).remove)
        patches.on_undo(self._updates.clear)
        self._graphs.install(patches)

    def count(self, optimizer: object) -> None:
        with self._context.faults:
            self._context.update_counts.end(optimizer)
            if not self._context.plan.is_cheap:
                self._calls.note_progress(optimizer)
            self._context.session.clock.optimizer_stepped(optimizer)

    def _read_count(self, counter: torch.Tensor) -> int | None:
        with self._context.shield():
            return int(counter.item()) if counter.numel() == 1 else None
        return None

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            leave_compiled_step(optimizer)
            return None
        context, frame = self._context, sys._getframe(1)
        if len(args) == 1 and not kwargs and (state := self._steady.begin(optimizer, frame)):
            self._steady_updates[id(frame)] = state
            return None
        self._steady_updates.pop(id(frame), None)  # Left by a step that raised.
        self._steady.forget()
        if not context.is_running():
            return None
        state = context.threads.current()
        if state.rerun is not None:
            state.rerun.end()
        state.in_optimizer = True
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure):
            with context.faults:
                context.sites.note_closure(closure)
        if not _is_outermost(frame):
            return None
        update = Update(context, state, optimizer, closure is not None, context.site_of(frame))
        self._updates[state.ident] = (update, id(frame))
        context.history.updates.append((update.site, weakref.ref(optimizer), next_sequence_number()))
        self.is_running = True
        try:
            with context.faults:
                context.update_counts.begin(optimizer, self._read_count)
            if context.plan.keeps_calls:
                self._watcher.before_update(update)
            if not context.plan.is_cheap:
                with context.faults:
                    update.may_go_unwatched = self._may_go_unwatched(update)
            context.emit("before_update", update)
        finally:
            self.is_running = False
        if context.plan.is_cheap and callable(closure):
            wrapped = self._around_closure(update, closure)
            return (
                (args, kwargs | {"closure": wrapped})
                if "closure" in kwargs
                else ((args[0], wrapped, *args[2:]), kwargs)
            )
        if (update.may_go_unwatched and update.is_tame) or self._watcher.may_skip(update):
            with context.faults:
                self._threads.pause(state)
        return None

    def _around_closure(self, update: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The weights change only once it has returned."""
        state, watcher, calls = update.state, self._watcher, itertools.count()

        def run_closure(*args: Any, **kwargs: Any) -> Any:
            if next(calls):
                self._searching.add(update.optimizer)
            if state.call is None:
                state.resume()
            outer, state.closure_of = state.closure_of, update
            try:
                loss = closure(*args, **kwargs)
                self._calls.settle(state)
            except BaseException as error:
                leave_out_this_frame(error)
                raise
            finally:
                state.closure_of = outer
            if update.optimizer not in self._searching and watcher.may_skip(update):
                self._threads.pause(state)
            return loss

        hide_from_compiler(run_closure, with_callees=False)
        return run_closure

    def _may_go_unwatched(self, update: Update) -> bool:
        plan, optimizer = self._context.plan, update.optimizer
        if update.state.mode is None or update.has_closure or plan.inspects_all or plan.requires > Requires.ORIGINS:
            return False
        # Only the step that ends a step: any other's operations count towards the addresses that follow.
        return self._context.session.clock.is_led_by(optimizer) and not has_other_step_hooks(optimizer)

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_dynamo_compiling():
            return
        context, frame = self._context, sys._getframe(1)
        if (state := self._steady_updates.pop(id(frame), None)) and context.plan.is_steady:
            self.steps_seen += 1
            self.is_running = True
            try:
                self._steady.end(state, optimizer)
            finally:
                self.is_running = False
            return
        update, began_in = self._updates.get(get_ident(), (None, 0))
        if began_in != id(frame) and not _is_outermost(frame):
            return
        if not context.is_running():
            self._graphs.note_step(optimizer)
            return
        state = update.state if update and began_in == id(frame) else context.threads.current()
        state.in_optimizer = False
        self.steps_seen += 1
        self.is_running = True
        try:
            update, _ = self._updates.pop(state.ident, (None, 0))
            if update is None or update.optimizer is not optimizer:  # The engine began inside the step.
                update = Update(context, state, optimizer, False, context.site_of(frame))
            update.was_paused = state.paused_mode is not None
            if state.call is None and state.backward_frame is None:  # A backward would undo it as its node ends.
                state.resume()
            if update.was_paused and not update.was_unwatched and context.plan.keeps_calls:
                self._watcher.after_unwatched_update(update)
            elif state.defers and not type(optimizer).__module__.startswith("torch.optim."):
                self._calls.settle(state)  # Its results are read next, and its operations may explain them.
            context.emit("after_update", update)
        finally:
            self.count(optimizer)
            self.is_running = False


def _is_outermost(step_frame: FrameType) -> bool:
    """A subclass that calls `super().step()`, or an optimizer that wraps another, runs the hooks twice."""
    frame = step_frame.f_back
    while frame is not None and frame.f_code is not OPTIMIZER_STEP:
        frame = frame.f_back
    return frame is None
