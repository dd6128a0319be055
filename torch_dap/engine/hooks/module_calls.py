"""The events around an outermost call of a module, and around a call of a compiled function."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...tensors import torch_internals as internals
from ..base.import_hooks import when_imported
from ..base.stacks import leave_out_this_frame
from ..context import Context
from ..ops.thread_state import ThreadState
from ..ops.training import ModuleCall
from ..rewind.calls import KeptCall, kind_of_call
from ..rewind.steady.calls import PlainCall, SteadyCalls
from ..rewind.watcher import Watcher
from .patches import Function, Patches, boxed

_MOST_KINDS = 256


class ModuleCallHooks:
    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context = context
        self._watcher = watcher

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.nn.Module, "__call__", self._around_module, hides_callees=False)

    def install_for_compiler(self, patches: Patches) -> None:
        def wrap() -> None:
            with self._context.faults:
                patches.wrap(*internals.compiler_entrance(), self._around_compiler)

        patches.on_undo(when_imported(internals.COMPILER_MODULE, wrap))

    def _around_module(self, original: Function) -> Function:
        context, watcher, thread = self._context, self._watcher, self._context.threads.inside
        ours = boxed((thread, SteadyCalls(context, watcher, original)))

        def call_outermost(module: Any, args: Any, kwargs: Any) -> Any:
            """Returns what the module's frame needs to go on."""
            if internals.in_backward() or not context.is_running():
                return None
            state, announced, call, kept = context.threads.current(), context.plan.announced, None, None
            if announced is None or not _is_repeat(announced, module, args, kwargs):
                call = ModuleCall(state, module, args, kwargs)
                context.emit("module_called", call)
            if context.plan.keeps_calls or state.log is not None:
                function = functools.partial(original, module)
                kept = watcher.begin(state, module, function, args, kwargs, bool(call and call.wants_operations))
            thread.is_inside = kept is not None or not watcher.is_transparent(module)
            return state, kept, call, leave

        def leave(state: ThreadState, kept: KeptCall | None, call: ModuleCall | None, result: Any) -> None:
            thread.is_inside = False
            if kept is not None:
                watcher.end(state, kept, result)
            if call is not None:
                call.result = result
                context.emit("module_returned", call)

        def abandon(state: ThreadState, kept: KeptCall | None, error: BaseException) -> None:
            thread.is_inside = False
            if kept is not None:
                watcher.abandon(state, kept, error)

        def call_module(*args: Any, **kwargs: Any) -> Any:
            """It runs for every layer, so it passes the arguments on as they came, with the module among them."""
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            if ours.value[0].is_inside or not args:
                outermost = None
            elif (outermost := ours.value[1].begin(args[0], args[1:], kwargs)) is None:
                outermost = call_outermost(args[0], args[1:], kwargs)
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as error:
                leave_out_this_frame(error)
                if outermost:
                    abandon(outermost[0], outermost[1], error)
                raise
            if outermost:
                state, kept, call, end = outermost
                end(state, kept, call, result)
            return result

        for function in (call_outermost, leave, abandon):
            internals.hide_from_compiler(function)
        return call_module

    def _around_compiler(self, original: Function) -> Function:
        def compile_(compiler: Any, function: Any) -> Any:
            compiled = original(compiler, function)
            return self._kept(compiled) if internals.is_compiled_for_speed(compiler, compiled) else compiled

        return compile_

    def _kept(self, compiled: Function) -> Function:
        context, watcher, thread = self._context, self._watcher, self._context.threads.inside

        def enter(args: Any, kwargs: Any) -> Any:
            if type(inside := thread.is_inside) is PlainCall and not internals.mode_count():
                inside.has_compiled = True
                return None, None, ()
            if not (context.plan.keeps_calls and context.is_running()):
                return None, None, ()
            state = context.threads.current()
            if state.rerun is not None:
                return None, None, ()
            if internals.in_backward():  # A checkpoint is running it again.
                return None, None, state.lift_mode()
            if state.call is not None and not state.call.is_watched:
                state.call.has_compiled = True
                return None, None, ()
            return state, watcher.begin(state, compiled, compiled, args, kwargs, False), ()

        @functools.wraps(compiled)
        def call_compiled(*args: Any, **kwargs: Any) -> Any:
            state, kept, lifted = enter(args, kwargs)
            was_inside, thread.is_inside = thread.is_inside, thread.is_inside or kept is not None
            try:
                result = compiled(*args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                thread.is_inside = was_inside
                if kept is not None:
                    watcher.abandon(state, kept, error)
                raise
            finally:
                for mode in lifted:
                    internals.push_mode(mode)
            thread.is_inside = was_inside
            if kept is not None:
                watcher.end(state, kept, result)
            return result

        internals.hide_from_compiler(call_compiled)
        internals.pass_for_compiled(call_compiled)
        return call_compiled


def _is_repeat(announced: set[object], module: Any, args: Any, kwargs: Any) -> bool:
    """Whether training has called this module on such tensors since anything else, such as a validation, ran."""
    if not (torch.is_grad_enabled() and vars(internals.uncompiled(module)).get("training")):
        announced.clear()
        return False
    with internals.without_torch_function():
        kind, _ = kind_of_call(module, args, kwargs)
    if kind in announced:
        return True
    if kind is not None and len(announced) < _MOST_KINDS:
        announced.add(kind)
    return False
