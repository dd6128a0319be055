"""Torch's bookkeeping round each backward and update computes nothing, so it is kept from the mode."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...tensors import torch_internals as internals
from ...tensors.torch_internals import mode_at, mode_count, pop_mode, push_plain_mode
from ..base.stacks import leave_out_this_frame
from ..context import Context
from .dispatch import Mode
from .patches import Function, Patches


def hide_profiler_ranges(patches: Patches) -> None:
    """The mode neither counts nor tests these, so it is always spared them."""
    for name in ("__enter__", "__exit__"):
        patches.wrap(torch.autograd.profiler.record_function, name, _without_the_mode, hides_callees=False)


def hide_first_gradient(context: Context, patches: Patches) -> None:
    """Making it is an operation, and has an address wherever operations are counted."""

    def around(original: Function) -> Function:
        def make_gradients(*args: Any, **kwargs: Any) -> Any:
            is_hidden = not is_dynamo_compiling() and context.plan.is_cheap and not context.plan.records_calls
            mode = pop_mode(None) if is_hidden and mode_count() == 1 and type(mode_at(0)) is Mode else None
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                raise
            finally:
                if mode is not None:
                    push_plain_mode(mode)

        return make_gradients

    patches.wrap(*internals.MAKE_GRADS, around, hides_callees=False)


def _without_the_mode(original: Function) -> Function:
    def unwatched(*args: Any) -> Any:
        try:
            if is_dynamo_compiling() or mode_count() != 1 or type(mode_at(0)) is not Mode:
                return original(*args)
            mode = pop_mode(None)
            try:
                return original(*args)
            finally:
                push_plain_mode(mode)
        except BaseException as error:
            leave_out_this_frame(error)
            raise

    return unwatched
