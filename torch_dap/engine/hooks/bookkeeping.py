"""Torch's bookkeeping round each backward and update computes nothing, so it is kept from the mode."""

from types import NoneType
from typing import Any

from torch import ScriptObject, Tensor, ones_like
from torch.compiler import is_dynamo_compiling

from ...tensors import torch_internals as internals
from ...tensors.torch_internals import (
    has_function_mode,
    mode_at,
    mode_count,
    pop_mode,
    push_plain_mode,
    tracing_state,
)
from ..base.stacks import leave_out_this_frame
from ..context import Context
from .dispatch import Mode
from .patches import Function, Patches


class _MarksRange:
    """Stands for the function behind an operator of the profiler, and goes round it unless another would see it."""

    def __init__(self, original: Function, direct: Function, plain: tuple[type, ...]) -> None:
        self.__wrapped__, self._direct, self._plain = original, direct, plain

    def __hash__(self) -> int:
        """An operator hashes as its function, and torch keeps these in sets."""
        return hash(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if kwargs or mode_count() != 1 or type(mode_at(0)) is not Mode or tuple(map(type, args)) != self._plain:
                return self.__wrapped__(*args, **kwargs)
            return self.__wrapped__(*args) if has_function_mode() or tracing_state() else self._direct(args[0])
        except BaseException as error:
            leave_out_this_frame(error)
            raise


def hide_profiler_ranges(patches: Patches) -> None:
    """The mode neither counts nor tests these."""
    if internals.supports(internals.PROFILER):
        internals.hide_from_compiler(_MarksRange.__call__)
        begins = _MarksRange(getattr(*internals.RANGE_BEGINS), internals.begin_range, (str, NoneType))
        ends = _MarksRange(getattr(*internals.RANGE_ENDS), internals.end_range, (ScriptObject,))
        patches.replace(*internals.RANGE_BEGINS, begins)
        patches.replace(*internals.RANGE_ENDS, ends)
        patches.on_undo(internals.script_as_operator(begins, internals.RANGE_OPERATOR))


def hide_first_gradient(context: Context, patches: Patches) -> None:
    """Making it is an operation, and has an address wherever operations are counted."""

    def around(original: Function) -> Function:
        def make_gradients(*args: Any, **kwargs: Any) -> Any:
            is_hidden = not is_dynamo_compiling() and context.plan.is_cheap and not context.plan.records_calls
            mode = pop_mode(None) if is_hidden and mode_count() == 1 and type(mode_at(0)) is Mode else None
            try:
                if mode is not None and _is_one_loss(*args[:2]):
                    return (ones_like(args[0][0]),)
                return original(*args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                raise
            finally:
                if mode is not None:
                    push_plain_mode(mode)

        return make_gradients

    patches.wrap(*internals.MAKE_GRADS, around, hides_callees=False)


def _is_one_loss(outputs: Any = (), gradients: Any = ()) -> bool:
    """Torch's own tests of the other cases cost more than making the gradient."""
    if len(outputs) != 1 or len(gradients) != 1 or gradients[0] is not None or has_function_mode():
        return False
    (loss,) = outputs
    return type(loss) is Tensor and loss.requires_grad and not loss.ndim and loss.is_floating_point()
