"""What a watch follows. This much is needed before torch is there, to restore watches when a session restarts."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .modules import ModuleNames

#: Each watched tensor by its label. None for a gradient that does not exist just now.
Watched = dict[str, Any]


class Target:
    label: str
    #: What `Engine.target_named` takes in a later run. None for a target that cannot be found by name.
    lasting_name: str | None = None

    def current(self, modules: "ModuleNames") -> Watched:
        raise NotImplementedError


class MemberTarget(Target):
    """A module's parameter, buffer or gradient, or with no name all its parameters and buffers."""

    def __init__(self, label: str, owner: Any, name: str, is_grad: bool) -> None:
        self.label = label
        self._owner: Callable[[], Any] = weakref.ref(owner) if owner is not None else lambda: None
        self._name = name
        self._is_grad = is_grad

    def current(self, modules: "ModuleNames") -> Watched:
        owner = self._owner()
        if owner is None:
            return {}
        if not self._name:
            return {f"{self.label}.{name}": each for name, each in (*owner.named_parameters(), *owner.named_buffers())}
        member = getattr(owner, self._name, None)
        return {self.label: member.grad if self._is_grad and member is not None else member}


class NamedTarget(MemberTarget):
    """Binds to the first outermost module that has such a member. Its name is `kind|owner's class|shape|path`."""

    def __init__(self, lasting_name: str) -> None:
        parts = lasting_name.split("|", 3)
        if len(parts) != 4 or parts[0] not in ("module", "member", "grad"):
            raise ValueError(f"{lasting_name!r} does not name a module, parameter, buffer or gradient")
        kind, self._class_name, self._shape, path = parts
        self._path, _, name = (path, "", "") if kind == "module" else path.rpartition(".")
        super().__init__((path or self._class_name) + (".grad" if kind == "grad" else ""), None, name, kind == "grad")
        self.lasting_name = lasting_name

    def current(self, modules: "ModuleNames") -> Watched:
        for root in modules.roots() if self._owner() is None else ():
            try:
                owner = root.get_submodule(self._path)
            except AttributeError:
                continue
            if type(owner).__name__ == self._class_name and _shape_of(owner, self._name) == self._shape:
                self._owner = weakref.ref(owner)
                break
        return super().current(modules)


def lasting_name(kind: str, owner: Any, name: str, path: str) -> str:
    """The class and the shape tell apart two models, such as a generator and a critic, that use the same paths."""
    return f"{kind}|{type(owner).__name__}|{_shape_of(owner, name)}|{path}"


def _shape_of(owner: Any, name: str) -> str:
    return "x".join(map(str, getattr(getattr(owner, name, None), "shape", ()))) if name else ""
