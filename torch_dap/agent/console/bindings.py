"""What the names in an expression stood for, since `self.weight` is another tensor in each layer."""

import ast
import sys
import weakref
from dataclasses import dataclass
from types import FrameType

from ...engine.core import get_engine
from .command import namespace


@dataclass(frozen=True)
class Binding:
    #: Equal for two bindings only if they are to the same thing. It keeps nothing alive.
    identity: object
    description: str


def bindings_of(frame: FrameType, expression: str) -> dict[str, Binding]:
    """Those that choose a tensor. An activation is new in each step, so it goes by its function and module."""
    names = {node.id for node in ast.walk(ast.parse(expression.strip(), mode="eval")) if isinstance(node, ast.Name)}
    found, values = {}, namespace(frame)
    if frame.f_locals is not frame.f_globals and names.intersection(frame.f_locals):
        names.add("self")
        found["the function"] = Binding(frame.f_code.co_qualname, frame.f_code.co_qualname)
    nn = sys.modules["torch.nn"]
    for name in sorted(names & values.keys()):
        value = values[name]
        if isinstance(value, int | str):
            found[name] = Binding(value, repr(value))
        elif isinstance(value, nn.Module | nn.Parameter):
            path, kind = get_engine().module_path(value, frame), type(value).__name__
            found[name] = Binding(_Same(value), f"{path} ({kind})" if path else f"a {kind}")
    return found


def changes(then: dict[str, Binding], now: dict[str, Binding]) -> list[str]:
    changed = []
    for name, old in then.items():
        if (new := now.get(name)) is not None and new.identity != old.identity:
            present = "another" if new.description == old.description else new.description
            changed.append(f"{name} was {old.description} and is now {present}")
    return changed


class _Same:
    """A weak reference compares its objects, which tensors do element by element."""

    def __init__(self, value: object) -> None:
        self._value = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value() is other._value()
