"""The events around kernels that bypass the dispatcher, as those of Triton and of C++ extensions do."""

import sys
from functools import partial
from math import isfinite
from threading import get_ident
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ....tensors import torch_internals as internals
from ...context import Context
from ...ops.custom_functions import CustomFunction, info_of
from ...ops.table import tensors_in
from ...ops.thread_state import ThreadState
from ...rewind.pending import flags_of_results
from ..operations import Operations
from ..patches import Function, Patches


class ForeignKernelHooks:
    def __init__(self, context: Context, operations: Operations) -> None:
        self._context = context
        self._operations = operations

    def install(self, patches: Patches) -> None:
        internals.hide_from_compiler(ForeignKernelHooks._run, with_callees=False)
        patches.on_undo(internals.around_function_apply(self._around_apply))
        patches.wrap(BackwardCFunction, "apply", self._around_backward, hides_callees=False)
        patches.wrap(torch.Tensor, "data_ptr", self._around_pointer)

    def _watching(self, function: Any) -> ThreadState | None:
        """torch's own functions, as in checkpoints, DDP and compiled code, hand on tensors that may not be ready."""
        if function.__module__.startswith("torch.") or torch.compiler.is_compiling() or not internals.mode_count():
            return None
        state = self._context.threads.current()
        return state if internals.mode_at(0) is state.mode and self._context.is_running() else None

    def _around_apply(self, original: Function) -> Function:
        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            state = self._watching(function)
            if state is None:
                return original(function, *args, **kwargs)
            operation = CustomFunction(self._context, state, info_of(function, "apply"), args, kwargs)
            result = self._run(operation, original, function)
            number = internals.next_sequence_number()
            if number != state.sequence_number and get_ident() == state.sole_thread:  # It ran no operation.
                with self._context.shield():
                    self._operations.note_node(state, operation.info, number)
            return result

        return apply

    def _around_backward(self, original: Function) -> Function:
        def apply(node: Any, /, *gradients: Any) -> Any:
            function = internals.function_of(node)
            state = self._watching(function)
            if state is None:
                return original(node, *gradients)
            operation = CustomFunction(self._context, state, info_of(function, "backward"), gradients, {})
            return self._run(operation, original, node)

        return apply

    def _run(self, operation: CustomFunction, original: Function, first: Any) -> Any:
        operation.is_numbered = False
        self._context.emit("before_custom_function", operation)
        operation.result = original(first, *operation.args, **operation.kwargs)
        state, results = operation.state, list(tensors_in(operation.result))
        if state.defers and state.calls is not None and not all(each.is_cpu for each in results):
            with self._context.shield():
                operation.freeze()
                flags = flags_of_results(results, {each.device for each in results if not each.is_cpu})
                state.calls.pending.add(flags, partial(self._answer, operation), results)
        else:
            self._judge(operation)
        return operation.result

    def _answer(self, operation: CustomFunction, sums: list[float]) -> None:
        if not isfinite(sum(sums)):
            self._judge(operation)

    def _judge(self, operation: CustomFunction) -> None:
        self._context.emit("after_custom_function", operation)
        if operation.is_suspect:
            self._operations.conclude(operation, needs_scan=False)

    def _around_pointer(self, original: Function) -> Function:
        context = self._context

        def data_ptr(tensor: Any) -> Any:
            if not torch.compiler.is_compiling() and context.marks and internals.mode_count() and context.is_running():
                caller = sys._getframe().f_back
                if caller and not caller.f_globals.get("__name__", "").startswith("torch."):
                    context.emit("pointer_taken", context.threads.current(), tensor)
            return original(tensor)

        return data_ptr
