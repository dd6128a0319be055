"""A call in training that repeats an earlier one, and changes nothing but random generators."""

import weakref
from collections.abc import Callable
from functools import partial
from math import isfinite
from sys import _getframe
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled

from ....tensors.caching import once
from ....tensors.torch_internals import (
    hide_from_compiler,
    hooks_of,
    in_transform,
    item_of,
    mode_count,
    next_sequence_number,
    pop_mode,
    sequence_number_of,
)
from ...context import Context
from ...ops.finite import SUMMABLE
from ...ops.lineage import UNREAD
from ...ops.spans import Layouts
from ...ops.thread_state import ThreadState
from ..calls import KeptCall, kind_of_call
from ..past_calls import MOST_BYTES_HELD
from ..state.environment import Environment
from ..watcher import Watcher
from .part import Steady

_copy_generator = torch.default_generator.clone_state
_NO_LAYOUTS: Layouts = {}


class PlainCall(KeptCall):
    """It holds its module weakly. So if its inputs are small, it can also stand for its own `PastCall`."""

    is_training = True
    before = ()
    # Whoever makes one sets the rest, since a constructor would be one more call.
    __init__ = object.__init__
    method: Callable[..., Any]
    generator: torch.Generator

    @property
    def target(self) -> Any:  # type: ignore[override]
        return self.callee.target()

    @property
    def function(self) -> Callable[..., Any]:  # type: ignore[override]
        return partial(self.method, self.target)

    @once
    def environment(self) -> Environment:
        return Environment.of_training(self.generator.get_state())

    @once
    def copies(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    def revived(self) -> KeptCall | None:
        return None if self.target is None else self


class SteadyCalls(Steady):
    def __init__(self, context: Context, watcher: Watcher, method: Callable[..., Any]) -> None:
        super().__init__(context, watcher)
        self._method, self._thread = method, context.threads.inside

    def begin(self, module: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        """Called by the wrapper of `Module.__call__`, and returns what that gives to `end`. It takes the mode off."""
        if not (state := self._state()) or in_transform():
            return None
        try:
            plan, (kind, inputs) = self._context.plan, kind_of_call(module, args, kwargs)
            if kind not in (plan.announced or ()) or not (is_grad_enabled() and module.training):
                return None
            if not plan.is_cheap:
                self._thread.is_inside = True
                return state, None, None, self._end_watched
            callee = self._watcher.callees.of(module)
            if callee.is_transparent:
                return ()
            for tensor in inputs:
                if tensor.requires_grad:
                    return None
            if not (state.calls and callee.count_plain_call()):
                return None
            call = PlainCall()
            call.callee, call.method, call.site = callee, self._method, self._site_of(_getframe(1).f_back)
            call.args, call.kwargs, call.inputs, call.edges = args, kwargs, inputs, {}
            if callee.uses_other_generators or is_autocast_enabled("cpu"):
                call.environment = Environment((), callee.uses_other_generators)
            else:
                call.generator = _copy_generator()
        except Exception as error:
            self._context.session.fault(error)
            return None
        call.step, call.first_node, call.has_compiled = self._clock.step, next_sequence_number(), callee.is_compiled
        state.call = call
        state.paused_mode, state.mode, self._thread.is_inside = pop_mode(None), None, call
        return state, call, None, self.end

    def end(self, state: ThreadState, call: Any, _: None, result: Any) -> None:
        plan, self._thread.is_inside = self._context.plan, False
        is_plain = state.call is call and type(result) is Tensor and not (call.has_bad_read or mode_count())
        try:
            if is_plain and plan.is_steady and plan.is_cheap and self._pass(state, call, result):
                state.call = None
                state.resume()
                return
        except Exception as error:
            self._context.session.fault(error)
        self._watcher.end(state, call, result)

    def _end_watched(self, *_: object) -> None:
        self._thread.is_inside = False

    def _pass(self, state: ThreadState, call: PlainCall, result: Tensor) -> bool:
        """False leaves all as it was."""
        node, first, end = result.grad_fn, call.first_node, next_sequence_number()
        if not (node and first <= (number := sequence_number_of(node)) < end and result.is_cpu) or result.is_nested:
            return False
        try:
            storage, held = result.untyped_storage(), 0
            for tensor in call.inputs:
                held += tensor.untyped_storage().nbytes()
        except RuntimeError:  # Some tensor is sparse.
            return False
        dtype = result.dtype
        if dtype not in SUMMABLE or storage.nbytes() < result.nbytes or not isfinite(item_of(result.data.sum())):
            return False
        call.end_node, call.edges[number, (position := result.output_nr)] = end, 0
        live, callee, site = state.calls.live, call.callee, call.site
        # A hook of the call's own would come before ours, and again in a rerun.
        if not (live.calls or position or hooks_of(result)):
            state.calls.keeper.attach_to(node)
            call.has_keeper = True
        if live.calls or held > MOST_BYTES_HELD:
            self._watcher.failures.note(state, call, [result])
            live.add(call, [result])
            return True
        live.calls[call] = None
        state.spans.recent.append((first, end, site, callee.name, _NO_LAYOUTS if call.has_compiled else callee.layouts))
        self._watcher.failures.recent.append((state, call))
        setattr(storage, UNREAD, (result.shape, dtype, callee.name, site, call.step, weakref.ref(call)))
        return True


for _function in (SteadyCalls.begin, SteadyCalls.end, SteadyCalls._end_watched):
    hide_from_compiler(_function)
