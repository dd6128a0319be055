"""Calls that need care on an accelerator, where a kernel runs after its call has returned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....tensors import devices
from ....tensors.torch_internals import current_node
from ...context import Context
from ...ops import ranges
from ...ops.operation import Operation
from ...ops.table import OpInfo, Role, tensors_in


def careful_call(info: OpInfo, args: Any, kwargs: Any) -> Callable[[Context, Operation], Any] | None:
    """What to call in place of the kernel, for an operation that `may_need_care`."""
    if info.may_assert:
        return _judge_then_call if is_at_risk(args) else None
    if info.role is Role.READ:
        return _read_replayed if devices.has_captured else None
    return _copy_then_wait if late_source(info, args, kwargs) is not None else None


def is_at_risk(args: Any) -> bool:
    """For an operation that `may_assert`. Backward uses the indices that forward did."""
    return devices.may_assert(args[0]) and current_node() is None


def waited_for(info: OpInfo, args: Any, kwargs: Any) -> torch.device | None:
    """The device that the program itself waits for in this call, to take values from it."""
    if info.role is Role.READ or info.name == "equal":
        source = args[0]
    elif info.name in ("to_copy", "copy") and not (given := info.named(args, kwargs)).get("non_blocking"):
        source = given.get("src", args[0])
        if torch.device(given.get("device") or args[0].device).type != "cpu":
            return None
    else:
        return None
    return source.device if isinstance(source, Tensor) and not (source.is_cpu or source.is_meta) else None


def late_source(info: OpInfo, args: Any, kwargs: Any) -> Tensor | None:
    """What a `non_blocking` copy takes from a device. On the host, its result is garbage until the next wait."""
    given = info.named(args, kwargs)
    if not given.get("non_blocking"):
        return None
    return next((source for source in tensors_in(given.get("src", given["self"])) if not source.is_cpu), None)


def _read_replayed(context: Context, operation: Operation) -> Any:
    """No storage is marked for what a graph's replay wrote."""
    result = operation.info.call(*operation.args, **operation.kwargs)
    operation.is_suspect |= result != result
    return result


def _copy_then_wait(context: Context, operation: Operation) -> Any:
    info, args, kwargs = operation.info, operation.args, operation.kwargs
    result, source = info.call(*args, **kwargs), late_source(info, args, kwargs)
    if source is not None and any(each.is_cpu for each in tensors_in([result, args[0]])):
        with context.shield():
            devices.wait_for([source])
    return result


def _judge_then_call(context: Context, operation: Operation) -> Any:
    """After a failed assert no tensor can be read, so the checks hear of the failure before it."""
    sentence = None
    with context.shield():
        sentence = ranges.out_of_range(operation.name, operation.arguments)
    if sentence is None:
        return operation.info.call(*operation.args, **operation.kwargs)
    foreseen = RuntimeError(f"device-side assert: {sentence}")
    context.emit("operation_failed", operation, foreseen)
    if operation.state.rerun is not None:
        operation.state.rerun.end()
    result = operation.info.call(*operation.args, **operation.kwargs)
    text = f"in {operation.name} at {operation.place}, {sentence}"
    try:
        devices.wait_for(operation.args[:1])
    except RuntimeError as error:
        vars(error).update(vars(foreseen))
        raise
    context.session.notice(f"{text}. This device does not check.", key=("out of range", operation.place))
    return result
