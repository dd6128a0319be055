"""The ways to take values out of a tensor that the mode does not see."""

import sys
from functools import partial
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...tensors.torch_internals import hide_from_compiler, item_of, step_count_readers
from ..base.import_hooks import when_imported
from ..base.stacks import leave_out_this_frame
from ..context import Context
from ..rewind.watcher import Watcher
from .patches import Function, Patches

_READERS = {"tolist": "tolist", "numpy": "numpy", "__repr__": "printing", "__reduce_ex__": "saving"}
_SAFETENSORS = "safetensors.torch"
#: Every way of saving calls one, before and from version 0.8. The program may hold the public functions already.
_FLATTENERS = ("_flatten", "_flatten_as_ptr")
_CALL = compile("function(tensor)", "", "eval")


def watch_reads(context: Context, watcher: Watcher, patches: Patches) -> None:
    def watching(how: str, original: Function) -> Function:
        def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if context.plan.keeps_calls and not torch.compiler.is_compiling() and context.is_running():
                watcher.before_read(context.threads.current(), tensor)
            is_heard = not torch.compiler.is_compiling() and (context.marks or context.plan.listeners["operation"])
            if is_heard and context.is_running():
                context.emit("value_read", context.threads.current(), tensor, how)
            try:
                return original(tensor, *args, **kwargs)
            except Exception as error:
                leave_out_this_frame(error)
                raise

        return read

    def before_saving(original: Function) -> Function:
        def flatten(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(tensors, dict) and context.is_running():
                watcher.settle(context.threads.current())
                for tensor in (each for each in tensors.values() if context.marks and isinstance(each, torch.Tensor)):
                    context.emit("value_read", context.threads.current(), tensor, "saving")
            return original(tensors, *args, **kwargs)

        return flatten

    def wrap_safetensors() -> None:
        module = sys.modules[_SAFETENSORS]
        for name in filter(vars(module).__contains__, _FLATTENERS):
            patches.wrap(module, name, before_saving)

    patches.on_undo(when_imported(_SAFETENSORS, wrap_safetensors))
    for name, how in _READERS.items():
        patches.wrap(torch.Tensor, name, partial(watching, how))


def watch_numbers(context: Context, watcher: Watcher, patches: Patches) -> None:
    """These dispatch an operation, but inside a call the mode is off. The number itself shows if anything is wrong."""

    def watching(original: Function) -> Function:
        def read(tensor: Any) -> Any:
            try:
                number = original(tensor)
            except Exception as error:
                leave_out_this_frame(error)
                raise
            if type(number) is float and not isfinite(number) and context.is_running():
                watcher.after_bad_number(context.threads.current())
            return number

        return read

    for module, name in step_count_readers():
        patches.wrap(module, name, _past_our_wrapper, hides_callees=False)
    patches.wrap(torch.Tensor, "item", watching)
    patches.wrap(torch.Tensor, "__float__", lambda original: watching(_warning_at_caller(original)))


def _past_our_wrapper(original: Function) -> Function:
    """An optimizer reads the count of each parameter twice in a step, and no count is ever NaN."""

    def read_count(count: Any) -> Any:
        return item_of(count) if not is_dynamo_compiling() and type(count) is Tensor else original(count)

    read_count.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return read_count


def _warning_at_caller(original: Function) -> Function:
    """Torch warns, once, of converting a tensor that requires a gradient. It would name our line."""
    has_warned = False

    def convert(tensor: Any) -> Any:
        nonlocal has_warned
        try:
            may_warn = not (torch.compiler.is_compiling() or has_warned) and type(tensor) is torch.Tensor
            if not (may_warn and tensor.requires_grad and tensor.numel() == 1):
                return original(tensor)
            has_warned, caller = torch.is_grad_enabled(), sys._getframe(1).f_back or sys._getframe()
            names = {name: getattr(caller.f_code, name) for name in ("co_filename", "co_name", "co_qualname")}
            code = _CALL.replace(co_firstlineno=caller.f_lineno, **names)
            return eval(code, caller.f_globals, {"function": original, "tensor": tensor})
        except Exception as error:
            leave_out_this_frame(error)
            raise

    hide_from_compiler(convert)
    return convert
