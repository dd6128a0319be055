"""Deciding what a watch on some value should follow."""

import weakref
from itertools import chain

from torch import Tensor
from torch.nn import Module, Parameter

from ....tensors.torch_internals import base_of, is_built
from ....tensors.unobserved import unobserved
from ....tensors.values import gradient_of, is_freed
from ...base.hits import Target, Watched
from ...ops.finite import memory_of
from ...ops.module_names import ModuleNames
from ...ops.regions import share_elements
from .elements import ElementsTarget, Holder
from .named_targets import MemberTarget, lasting_name


class LooseGradTarget(Target):
    """The gradient of a tensor that no module owns."""

    def __init__(self, label: str, tensor: Tensor) -> None:
        self.label = label
        self._tensor = weakref.ref(tensor)

    def current(self, modules: ModuleNames) -> Watched:
        tensor = self._tensor()
        return {} if tensor is None else {self.label: tensor.grad}


class Targets:
    def __init__(self, modules: ModuleNames) -> None:
        self._modules = modules

    def of(self, value: object, label: str, is_running: bool = False) -> Target:
        """While the program runs it is taken for no gradient: to read `grad` as `zero_grad` frees it would crash."""
        if isinstance(value, Module):
            return self._of_module(value, label)
        if not isinstance(value, Tensor):
            raise ValueError(f"only a tensor or a module can be watched, and {label} is a {type(value).__name__}")
        with unobserved():
            target, memory = self._of_any_member(value, label, False, not is_running), memory_of(value)
        if target is not None:
            return target
        if memory is None or not memory.numel() or is_freed(memory):
            raise ValueError(f"{label} has no elements in memory to watch")
        with unobserved():
            # A variable that holds a view keeps the old elements when its base's data is replaced.
            if label.isidentifier():
                return ElementsTarget(label, memory, weakref.ref(value))
            return ElementsTarget(label, memory, self._holder_of(base_of(value), memory, not is_running))

    def grad_of(self, tensor: object, label: str) -> Target:
        if not isinstance(tensor, Tensor) or not (tensor.is_leaf or tensor.retains_grad):
            raise ValueError(f"{label} is never set: only a leaf tensor, or one that retains it, has a gradient")
        with unobserved():
            return self._of_any_member(tensor, label, as_grad=True) or LooseGradTarget(label, tensor)

    def _of_module(self, module: Module, label: str) -> Target:
        if not is_built(module) or next(chain(module.parameters(), module.buffers()), None) is None:
            raise ValueError(f"{label} has no parameters or buffers to watch")
        self._modules.search([module])
        target = MemberTarget(label, module, "", is_grad=False)
        target.lasting_name = lasting_name(
            "module", self._modules.root_of(module), module, "", self._modules.path_of(module)
        )
        return target

    def _of_member(self, tensor: Tensor, label: str, as_grad: bool, may_be_grad: bool = False) -> Target | None:
        for path, owner, name, member in self._modules.members():
            if member is tensor or (may_be_grad and isinstance(member, Parameter) and member.grad is tensor):
                is_grad = as_grad or member is not tensor
                target, kind = MemberTarget(label, owner, name, is_grad), "grad" if is_grad else "member"
                target.lasting_name = lasting_name(kind, self._modules.root_of(owner), owner, name, path)
                return target
        return None if as_grad else self._of_attribute(tensor, label)

    def _of_attribute(self, tensor: Tensor, label: str) -> Target | None:
        """A tensor that a module holds without having registered it, where it was asked for as that attribute."""
        _, dot, name = label.rpartition(".")
        modules = (module for root in self._modules.roots() for module in root.modules()) if dot else ()
        owner = next((module for module in modules if vars(module).get(name) is tensor), None)
        return None if owner is None else MemberTarget(label, owner, name, is_grad=False)

    def _holder_of(self, base: Tensor, memory: Tensor, may_be_grad: bool) -> Holder:
        """The parameter, buffer or gradient that this memory is part of, by its name. Failing that, the view's base."""
        if isinstance(base, Parameter):
            self._of_any_member(base, "", as_grad=False)
        for _, owner, name, member in self._modules.members():
            for is_grad, tensor in ((False, member), (True, gradient_of(member) if may_be_grad else None)):
                other = None if tensor is None else memory_of(tensor)
                if other is not None and share_elements(memory, other):
                    return MemberTarget("", owner, name, is_grad).member
        return weakref.ref(base)

    def _of_any_member(self, tensor: Tensor, label: str, as_grad: bool, may_be_grad: bool = False) -> Target | None:
        """Editors ask on every right click, so all objects are searched only for what could be a member."""
        target = self._of_member(tensor, label, as_grad, may_be_grad)
        if target is None and tensor.is_leaf:
            self._modules.search([tensor], may_be_grad)
            target = self._of_member(tensor, label, as_grad, may_be_grad)
        return target
