"""Assignments that replace a tensor or its data, or add to a module, and dispatch no operation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from ...tensors.torch_internals import brings_parameters, hide_from_compiler
from ..base.stacks import leave_out_this_frame
from ..context import Context
from ..rewind.callees import Callees
from .patches import Function, Patches, boxed


def watch_assignments(context: Context, patches: Patches) -> None:
    ours = boxed(context)

    def around(matters: Callable[..., bool], original: Function) -> Function:
        def assign(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(owner, *args, **kwargs)
            context = ours.value
            try:
                if not matters(*args) or not context.is_running():
                    return original(owner, *args, **kwargs)
                state = context.threads.current()
                context.emit("before_assignment", state)
                result = original(owner, *args, **kwargs)
                context.emit("after_assignment", state)
            except Exception as error:
                leave_out_this_frame(error)
                raise
            return result

        return assign

    # Not the properties themselves: subclasses and the compiler know those by identity.
    patches.wrap(Tensor, "__setattr__", partial(around, lambda name, value: name in ("data", "grad")))
    patches.wrap(Module, "__setattr__", partial(around, lambda name, value: isinstance(value, Tensor | Module)))
    for method in ("register_buffer", "register_parameter"):
        patches.wrap(Module, method, partial(around, lambda *args: True))


def watch_new_parameters(context: Context, callees: Callees, patches: Patches) -> None:
    """Only the gradients of known parameters are tested. One that a call makes anew each time is not worth knowing."""

    def note(owner: Module, name: str, new: Any) -> None:
        if not is_dynamo_compiling() and new is not None and not context.threads.inside.is_inside:
            with context.faults:
                if brings_parameters(owner, name, new):
                    callees.note_new_parameters(owner)

    hide_from_compiler(note)
    patches.on_undo(register_module_parameter_registration_hook(note).remove)
    patches.on_undo(register_module_module_registration_hook(note).remove)
