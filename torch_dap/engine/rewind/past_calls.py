"""What is kept of a call once no backward needs it, in case one of its results makes a later line raise.

It keeps alive no module, no graph and no large tensor. If the program has let one of those go, there is no rerun.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .calls import KeptCall
from .state.objects import ATOMS

MOST_BYTES_HELD, _MOST_ITEMS = 1 << 20, 64


class Past(Protocol):
    step: int

    def revived(self) -> KeptCall | None: ...


class PastCall:
    def __init__(self, call: KeptCall) -> None:
        self._kept = weakref.ref(call)
        self._callee, self._site, self._environment = call.callee, call.site, call.environment
        self._is_training, self._first_node, self.step = call.is_training, call.first_node, call.step
        self._method = call.function.func if isinstance(call.function, partial) else None
        self._held: list[object] = []
        self._room = MOST_BYTES_HELD
        try:
            self._target: Callable[[], Any] = weakref.ref(call.target)
            self._args = list(map(self._loosely, call.args))
            self._kwargs: Callable[[], Any] = self._loosely(call.kwargs) if call.kwargs else dict
        except (TypeError, RuntimeError):  # An argument takes no weak reference, or has no storage.
            self._target = _gone

    def revived(self) -> KeptCall | None:
        """Its modules may have changed since. That bears on values, and seldom on the shapes that are asked for."""
        if (call := self._kept()) is not None:
            return call
        try:
            target, args, kwargs = _alive(self._target), tuple(map(_given_back, self._args)), self._kwargs()
        except ReferenceError:
            return None
        function = partial(self._method, target) if self._method else target
        call = KeptCall(self._callee, target, function, args, kwargs, self._site)
        call.environment, call.is_training, call.first_node = self._environment, self._is_training, self._first_node
        return call

    def _loosely(self, value: Any) -> Any:
        """An atom, or a function that gives the value back."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is Tensor:
            storage = value.untyped_storage()
            if (size := storage.nbytes()) <= self._room:
                self._room -= size
                self._held.append(storage)
            layout = (value.storage_offset(), value.shape, value.stride())
            return partial(_tensor_on, weakref.ref(storage), value.dtype, layout)
        if kind in (tuple, list) and len(value) <= _MOST_ITEMS:
            items = list(map(self._loosely, value))
            return lambda: kind(map(_given_back, items))
        if kind is dict and len(value) <= _MOST_ITEMS:
            named = {key: self._loosely(item) for key, item in value.items()}
            return lambda: {key: _given_back(item) for key, item in named.items()}
        return partial(_alive, weakref.ref(value))


def _given_back(kept: Any) -> Any:
    return kept if type(kept) in ATOMS else kept()


def _tensor_on(reference: "weakref.ref[Any]", dtype: torch.dtype, layout: tuple[Any, ...]) -> Tensor:
    storage = _alive(reference)
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _alive(reference: Callable[[], Any]) -> Any:
    thing = reference()
    return _gone() if thing is None else thing


def _gone() -> Any:
    raise ReferenceError
