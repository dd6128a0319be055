"""The step so far, as its calls, its backwards and the operations between them. It holds only the tensors that came
from outside, since running it again makes the others.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...tensors.references import TensorRef, reference_to
from ..base.stacks import Site
from ..context import Context
from ..ops.finite import memory_of
from ..ops.table import OpInfo, tensors_in
from ..ops.thread_state import ThreadState
from ..ops.training import Backward
from .calls import KeptCall
from .state.environment import Environment

_MOST_ITEMS = 20_000
_MOST_BYTES = 256 << 20
#: A validation makes thousands, and the last few are all that can bear on a failure.
_MOST_CALLS_WITHOUT_GRAD = 8


class Result:
    """Stands for a tensor that an item made."""

    #: The tensor that it stands for while the step runs again.
    again: Tensor | None = None


@dataclass(frozen=True)
class Use:
    result: Result
    requires_grad: bool


@dataclass(eq=False)
class Item:
    """An operation, a backward or a call. Each tensor among its arguments that an earlier one made is a `Use`."""

    function: Any
    site: Site
    args: Any
    kwargs: dict[str, Any]
    has_grad: bool
    call: KeptCall | None = None
    #: Of an operation that draws random numbers.
    environment: Environment | None = None
    results: list[Result] = field(default_factory=list)
    size: int = 0

    @property
    def name(self) -> str:
        return self.call.callee.name if self.call else str(self.function.__name__).partition(".")[0]

    @property
    def is_backward(self) -> bool:
        return self.function in (torch.autograd.backward, torch.autograd.grad)


@dataclass
class LoggedStep:
    items: list[Item]
    #: By `id`, tensors from outside that operations have overwritten, with their values from before.
    originals: dict[int, tuple[Tensor, Tensor]]


class StepLog:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.items: deque[Item] = deque()
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._results: weakref.WeakKeyDictionary[Any, dict[object, Result]] = weakref.WeakKeyDictionary()
        self._outside: weakref.WeakKeyDictionary[Any, set[TensorRef]] = weakref.WeakKeyDictionary()
        self._without_grad: deque[Item] = deque()
        self._gradients: dict[int, TensorRef] | None = None
        self._size = 0
        self._is_busy = False
        #: False until the first step that it has from its start.
        self.is_whole = False

    def so_far(self) -> LoggedStep:
        return LoggedStep(list(self.items), dict(self._originals))

    def is_between_calls(self, state: ThreadState) -> bool:
        return not (self._is_busy or state.call or state.rerun or state.backward_frame)

    def run(self, handler: Callable[..., Any], func: Any, types: Any, args: Any, kwargs: Any, info: OpInfo) -> Any:
        item = None
        with self._context.shield():
            site = self._context.sites.here(sys._getframe(1))
            if not (site.in_optimizer or info.communicates or self._is_about_weights(info, args, kwargs)):
                item = self._add_operation(func, site, info, args, kwargs)
        self._is_busy = True
        try:
            result = handler(func, types, args, kwargs)
        finally:
            self._is_busy = False
        if item is not None:
            with self._context.shield():
                item.results = [self._note_result(each) for each in tensors_in([result])]
        return result

    def add_call(self, call: KeptCall) -> None:
        item = Item(None, call.site, self.encoded(call.given), {}, call.environment.has_grad, call)
        self._add(item, call.inputs)
        if not item.has_grad:
            self._without_grad.append(item)
            while len(self._without_grad) > _MOST_CALLS_WITHOUT_GRAD:
                self._drop_oldest()

    def end_call(self, call: KeptCall, outputs: list[Tensor]) -> None:
        if self.items and self.items[-1].call is call:
            self.items[-1].results = list(map(self._note_result, outputs))

    def add_backward(self, backward: Backward, gradients: Sequence[Any], makes_graph: bool, wanted: Any) -> None:
        with self._context.shield():
            site, self._gradients = self._context.sites.here(sys._getframe(1)), None
            function = torch.autograd.backward if backward.accumulates else torch.autograd.grad
            args = [backward.roots, *([] if backward.accumulates else [wanted]), gradients]
            flags = {"retain_graph": backward.keeps_graph, "create_graph": makes_graph}
            flags |= {} if backward.accumulates else {"allow_unused": True}
            self._add(Item(function, site, self.encoded(args), flags, has_grad=True), [])

    def end_backward(self, results: Any) -> None:
        with self._context.shield():
            if self.items and self.items[-1].is_backward:
                self.items[-1].results = list(map(self._note_result, tensors_in(results)))

    def begin_step(self, live: list[KeptCall]) -> None:
        """A generator's call may still await its backward when its critic's update has ended the step."""
        recent = {call for call in live if call.step >= self._context.session.step - 1}
        kept = [item for item in self.items if item.call in recent]
        results = {result for item in kept for result in item.results}
        self.items, self._size = deque(kept), sum(item.size for item in kept)
        for storage, views in list(self._results.items()):
            self._results[storage] = {view: result for view, result in views.items() if result in results}
        self._originals, self._gradients, self.is_whole = {}, None, True
        self._outside.clear()
        self._without_grad.clear()

    def encoded(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and type(value) is not torch.Size:
            return [self.encoded(each) for each in value]
        if not isinstance(value, Tensor) or (memory := memory_of(value)) is None:
            return value
        storage = memory.untyped_storage()
        if result := self._results.get(storage, {}).get(_view_of(memory)):
            return Use(result, value.requires_grad)
        self._outside.setdefault(storage, set()).add(reference_to(value))
        return value

    def _is_about_weights(self, info: OpInfo, args: Any, kwargs: Any) -> bool:
        """Clipping and moving averages cannot be run again, and copying what they overwrite would cost too much."""
        if self._gradients is None:
            optimizers = self._context.update_counts.optimizers()
            groups = (group for each in optimizers for group in each.param_groups)
            gradients = (each.grad for group in groups for each in group["params"] if each.is_leaf)
            self._gradients = {id(each): reference_to(each) for each in gradients if each is not None}
        # One that `zero_grad` has freed since leaves its `id` to another tensor.
        if any(id(each) in self._gradients and self._gradients[id(each)].get() is each for each in tensors_in(args)):
            return True
        return bool(info.writes) and any(isinstance(each, Parameter) for _, each, _ in info.written(args, kwargs))

    def _add_operation(self, func: Any, site: Site, info: OpInfo, args: Any, kwargs: Any) -> Item:
        given = {name: self.encoded(value) for name, value in kwargs.items()}
        item = Item(func, site, self.encoded(args), given, torch.is_grad_enabled())
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            devices = {each.device for each in tensors_in(args)} | {torch.device(kwargs.get("device") or "cpu")}
            item.environment = Environment([each for each in devices if each.type not in ("cpu", "meta")], False)
            if isinstance(generator := kwargs.get("generator"), torch.Generator):
                given["generator"] = generator.clone_state()
        for _, target, _ in info.written(args, kwargs) if info.writes else ():
            self._keep_original(target)
        self._add(item, list(tensors_in(item.args)))
        return item

    def _keep_original(self, target: Tensor) -> None:
        memory = memory_of(target)
        for reference in self._outside.pop(memory.untyped_storage(), ()) if memory is not None else ():
            tensor = reference.get()
            if tensor is not None and id(tensor) not in self._originals and self._size + _bytes(tensor) < _MOST_BYTES:
                self._originals[id(tensor)] = (tensor, tensor.detach().clone())
                self._size += _bytes(tensor)

    def _note_result(self, tensor: Tensor) -> Result:
        """By its place in memory, since autograd may hand the program another object for it."""
        result = Result()
        if (memory := memory_of(tensor)) is not None:
            self._results.setdefault(memory.untyped_storage(), {}).setdefault(_view_of(memory), result)
        return result

    def _add(self, item: Item, held: list[Tensor]) -> None:
        item.size = sum(_bytes(each) for each in held if not isinstance(each, Parameter))
        self.items.append(item)
        self._size += item.size
        # A batch that is larger still is held by the program anyway.
        while len(self.items) > _MOST_ITEMS or (
            self._size - self.items[0].size > _MOST_BYTES and self.items[0] is not item
        ):
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        item = self.items.popleft()
        self._size -= item.size
        if self._without_grad and self._without_grad[0] is item:
            self._without_grad.popleft()


def _view_of(memory: Tensor) -> object:
    return memory.storage_offset(), memory.shape, memory.stride(), memory.dtype


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
