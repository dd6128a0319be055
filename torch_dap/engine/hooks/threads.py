"""Putting the mode on a thread, and taking it off."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...tensors import torch_internals as internals
from ..context import Context
from ..ops.thread_state import ThreadState


class Threads:
    def __init__(self, context: Context, make_mode: Callable[[ThreadState], Any]) -> None:
        self._context = context
        self._session = context.session
        self._states = context.threads
        self._make_mode = make_mode
        self._earlier_profile: Any = None
        self._greets = False

    def in_sync(self, ident: int) -> bool:
        state = self._states.by_ident.get(ident)
        if state is not None and state.paused_mode is not None:
            return self._context.plan.keeps_calls
        return (state is not None and state.mode is not None) == self._context.plan.needs_mode

    def sync(self, step_begins: bool) -> bool:
        state = self._states.current()
        wanted = self._context.plan.needs_mode
        if state.paused_mode is not None:
            return self._end_pause(state, wanted)
        if wanted == (state.mode is not None):
            return True
        if wanted and self._session.ignores_thread(state.thread):
            return True
        if self._session.muting.is_on or not self._can_switch(state, wanted):
            return False
        if wanted:
            self._push(state, step_begins)
        else:
            state.take_mode_off()
        return True

    def pause(self, state: ThreadState) -> None:
        is_alone = internals.mode_count() == 1 and internals.mode_at(0) is state.mode and not internals.in_backward()
        if not torch.is_inference_mode_enabled() and (is_alone or self._can_switch(state, wanted=False)):
            state.pause()

    def greet_new_threads(self, wanted: bool) -> None:
        """Threads do not inherit the mode. A profile function is the public way to run something in each new one."""
        if wanted and not self._greets:
            self._earlier_profile = threading.getprofile()
            threading.setprofile(self._greet)
        elif self._greets and not wanted and threading.getprofile() == self._greet:
            threading.setprofile(self._earlier_profile)
        self._greets = wanted

    def _end_pause(self, state: ThreadState, wanted: bool) -> bool:
        """The user may ask for operations at a stop inside a call that runs without the mode."""
        if not wanted:
            state.end_pause()
        elif not self._context.plan.keeps_calls:
            if self._session.muting.is_on or not self._can_switch(state, wanted):
                return False
            self._context.missed_some = True
            state.resume()
        return True

    def _greet(self, frame: FrameType, event: str, argument: Any) -> None:
        sys.setprofile(self._earlier_profile)
        try:
            if self._context.plan.may_need_mode and not self._session.ignores_thread(threading.current_thread()):
                # Even before its steps begin: nothing else may get the chance to run in this thread.
                self._push(self._states.current(is_new=True), step_begins=True)
        except Exception as error:
            self._session.fault(error, "a thread goes unwatched")
        if self._earlier_profile is not None:
            self._earlier_profile(frame, event, argument)

    def _can_switch(self, state: ThreadState, wanted: bool) -> bool:
        """Backward, handlers, compiled regions and `inference_mode` all put back the state they began with."""
        if internals.in_backward() or internals.is_being_traced():
            return False
        if not wanted:
            is_on_stack = any(internals.mode_at(depth) is state.mode for depth in range(internals.mode_count()))
            if not is_on_stack or (torch.is_inference_mode_enabled() and not state.pushed_in_inference):
                return False
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "__torch_dispatch__":
                return False
            if not wanted and frame.f_globals.get("__name__") == internals.COMPILED_REGION_MODULE:
                return False
            frame = frame.f_back
        return True

    def _push(self, state: ThreadState, step_begins: bool) -> None:
        state.count, state.counted_from_start = 0, step_begins
        state.sequence_number = internals.next_sequence_number()
        state.pushed_in_inference = torch.is_inference_mode_enabled()
        state.put_mode_on(self._make_mode(state))
