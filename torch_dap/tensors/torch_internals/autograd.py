"""The autograd engine, its nodes and what they have saved."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from .dynamo import hide_from_compiler
from .names import BACKWARD, private

next_sequence_number: Callable[[], int] = private("_C._autograd._get_sequence_nr")
current_node: Callable[[], Any] = private("_C._current_autograd_node")
#: -1 outside backward.
graph_task: Callable[[], int] = private("_C._current_graph_task_id")
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
private("autograd._engine_run_backward", BACKWARD)
#: The function through which `backward` and `autograd.grad` enter the engine: its owner and name.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")


def in_backward() -> bool:
    return graph_task() != -1


def python_forward_of(node: Any) -> CodeType | None:
    """None unless the node belongs to an `autograd.Function`."""
    forward = getattr(getattr(node, "_forward_cls", None), "forward", None)
    return getattr(inspect.unwrap(forward), "__code__", None) if forward else None


def function_of(node: Any) -> Any:
    """The `autograd.Function` that a node belongs to."""
    return node._forward_cls


def around_function_apply(make_wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Callable[[], None]:
    """Wraps what `Function.apply` calls, and returns the undoing. Dynamo knows `apply` itself, and programs keep it.

    From torch 2.14 on it calls nothing in Python, and so has to be replaced.
    """
    in_c: Any = vars(torch._C._FunctionBase)["apply"]
    is_direct = vars(torch.autograd.Function)["apply"] is in_c
    owner: Any = torch.autograd.Function if is_direct else torch.autograd.function._SingleLevelFunction
    wrapper = make_wrapper(in_c)
    hide_from_compiler(wrapper, with_callees=False)
    owner.apply = classmethod(wrapper)
    return lambda: setattr(owner, "apply", in_c) if is_direct else delattr(owner, "apply")


def saved_tensors_of(node: Any) -> Iterator[Tensor]:
    """Without unpacking them, which could run a checkpoint again. An older torch shows none."""
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # The node has run, and freed them.
            raw = getattr(node, name)
            found = (getattr(each, "data", None) for each in (raw if isinstance(raw, tuple | list) else (raw,)))
            yield from (each for each in found if isinstance(each, Tensor))


def output_of(node: Any, position: int) -> tuple[torch.dtype, list[int]] | None:
    """The dtype and shape of one result of the node's forward. A nested tensor's shape is empty."""
    outputs = getattr(node, "_input_metadata", ())
    if position >= len(outputs):
        return None
    return outputs[position].dtype, [] if outputs[position].is_nested_tensor else list(outputs[position].shape)


def shape_of_result(node: Any) -> list[int]:
    """Of the first."""
    output = output_of(node, 0)
    return output[1] if output else []


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensor_faults(node: Any) -> Iterator[tuple[str, Tensor | None]]:
    """Why each of a node's saved tensors cannot be unpacked, with the tensor where torch lets us see it."""
    for name in _saved_names(node.__class__):
        try:
            raw = getattr(node, name)
        except RuntimeError as error:  # The node has run, and freed them.
            yield str(error), None
            continue
        saved = raw if isinstance(raw, tuple | list) else (raw,)
        if any(getattr(each, "unpack_hook", None) for each in saved):
            continue  # Unpacking would run the program's hooks, and such tensors have no version check.
        try:
            getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
        except RuntimeError as error:
            for each in saved:
                yield str(error), getattr(each, "data", None)


def saved_number(node: Any, name: str) -> int:
    return int(getattr(node, f"_saved_{name}"))


def saved_axes(node: Any) -> list[int]:
    """The `dim` that its operation was given. Torch shows a negative one as unsigned."""
    saved = getattr(node, "_saved_dim", None)
    axes = () if saved is None else saved if isinstance(saved, tuple) else (saved,)
    return [axis - (1 << 64) if axis >= 1 << 63 else axis for axis in axes]


hooks_of: Callable[[Tensor], object] = attrgetter("_backward_hooks")


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor.retains_grad or tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


class GradientKeeper:
    """Keeps the gradient that arrives at a node's first input, after its tensor's hooks.

    `register_hook` would make a handle each time, and call Python code in backward.
    """

    def __init__(self) -> None:
        self.arrived: list[Tensor | None] = []
        # Torch takes the hooks, and the input's position, from a tensor.
        holder = torch.empty(0, device="cpu")
        holder._backward_hooks = {0: self.arrived.append}
        self.attach_to: Callable[[Any], None] = methodcaller("_register_hook_dict", holder)
