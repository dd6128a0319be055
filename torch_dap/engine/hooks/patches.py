"""Wrapping attributes of torch, in a way that can be undone."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from ...tensors.torch_internals import hide_from_compiler

Function = Callable[..., Any]
_Value = TypeVar("_Value")
_INHERITED = object()


class Box(Protocol[_Value]):
    value: _Value


def boxed(value: _Value) -> Box[_Value]:
    """Where compiled code builds a module, Dynamo accepts only functions in the closures of its methods."""
    box = cast(Box[_Value], lambda: None)
    box.value = value
    return box


class Patches:
    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undoers)

    def wrap(
        self, owner: Any, name: str, make_wrapper: Callable[[Function], Function], hides_callees: bool = True
    ) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make_wrapper(original))
        if inspect.ismethoddescriptor(original):  # Pickle finds a function by these, and one written in C has neither.
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        hide_from_compiler(wrapper, hides_callees)
        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, wrapper: Function) -> None:
        own = vars(owner).get(name, _INHERITED)
        setattr(owner, name, wrapper)

        def undo() -> None:
            if vars(owner).get(name) is not wrapper:
                return  # Someone has wrapped ours in turn. It stays, with nothing to do.
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self.on_undo(undo)

    def on_undo(self, undoer: Callable[[], object]) -> None:
        self._undoers.append(undoer)

    def undo(self) -> None:
        while self._undoers:
            self._undoers.pop()()
