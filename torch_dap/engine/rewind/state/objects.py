"""The Python objects that a call can reach and change: what each holds, and how to put that back."""

import dis
import inspect
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from ...base.stacks import OWN_PACKAGES, Author, author_of, is_users_file

#: A shallow copy of what an object holds, by attribute, key or position.
Contents = dict[Any, Any]
ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size, slice})
#: The key of a generator's state or an array's values, which are compared by value.
_VALUE = "<value>"
_LARGEST_ARRAY = 1 << 20
#: Of a longer list only the end is kept, since such a list is a log that calls append to.
_LONGEST_LIST = 256


def contents_of(thing: Any) -> Contents | None:
    """None for what holds nothing that we follow."""
    if isinstance(thing, dict):
        return dict(dict.items(thing))
    if isinstance(thing, list | tuple):
        start = max(0, len(thing) - _LONGEST_LIST)
        return dict(enumerate(thing[start:], start))
    if isinstance(thing, deque | set):
        return dict(enumerate(thing))
    if isinstance(thing, FunctionType):
        return _variables_of(thing) if author_of(thing.__code__) is Author.USER else None
    if isinstance(thing, MethodType):
        return {"self": thing.__self__, "function": thing.__func__}
    if isinstance(thing, partial):
        return {"function": thing.func, "args": thing.args, "keywords": thing.keywords}
    if isinstance(thing, type):
        return {name: inspect.getattr_static(thing, name, None) for name in _names_used_by_calls(thing)}
    if (value := _value_of(thing)) is not None:
        return {_VALUE: value}
    if _is_plain(thing) and (attributes := _all_attributes_of(thing)) is not None:
        return {**attributes, "__class__": type(thing)}
    return None


def differs(now: Contents, then: Contents) -> bool:
    if _VALUE in then:
        return bool(now[_VALUE] != then[_VALUE])
    return len(now) != len(then) or any(key not in now or now[key] is not value for key, value in then.items())


def values_only_in(contents: Contents, other: Contents) -> Iterator[Any]:
    """Those that `other` does not have under the same key."""
    return (value for key, value in contents.items() if other.get(key) is not value)


def put_back(thing: Any, then: Contents) -> None:
    """Goes round `__setattr__` and `__setitem__`, which are the program's code."""
    now = contents_of(thing)
    if now is None or not differs(now, then):
        return
    if _VALUE in then:
        _set_value(thing, then[_VALUE])
    elif isinstance(thing, dict):
        _put_items(thing, now, then)
    elif isinstance(thing, list):
        thing[min(then, default=0) :] = then.values()
    elif isinstance(thing, deque):
        thing.clear()
        thing.extend(then.values())
    elif isinstance(thing, set):
        thing.clear()
        thing.update(then.values())
    elif isinstance(thing, FunctionType):
        cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
        for name, value in then.items():
            if name in cells:
                cells[name].cell_contents = value
            elif "." in name:
                module, _, attribute = name.rpartition(".")
                setattr(then[module], attribute, value)
            else:
                thing.__globals__[name] = value
    elif isinstance(thing, type):
        for name in (name for name, value in then.items() if now[name] is not value):
            type.__setattr__(thing, name, then[name])
    elif not isinstance(thing, tuple | MethodType | partial):
        slots = _slots_of(cast("Any", type(thing)))
        for name, slot in slots.items():
            if name in then:
                slot.__set__(thing, then[name])
            elif name in now:
                slot.__delete__(thing)
        if (attributes := _attributes_of(thing)) is not None:
            now, then = ({key: each[key] for key in each if key not in slots} for each in (now, then))
            _put_items(attributes, now, then)


def is_foreign(thing: object) -> bool:
    """An object of an installed package. What such objects hold in turn may be a whole framework, and its threads."""
    return not isinstance(thing, torch.nn.Module) and _is_plain(thing) and not _is_users(cast("Any", type(thing)))


def tensors_left_in(objects: Iterable[tuple[Any, Contents]]) -> Iterator[Tensor]:
    """Those that have been put in the objects since they had these contents."""
    for thing, then in objects:
        for value in values_only_in(contents_of(thing) or {}, then):
            yield from tensors_under(value)


def tensors_under(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """In a call's arguments or results, in an order that two runs of the call share."""
    if isinstance(value, Tensor):
        yield value
    elif depth and type(value) not in ATOMS:
        items: Any = ()
        if isinstance(value, list | tuple):
            items = value if len(value) <= _LONGEST_LIST or type(value[0]) not in ATOMS else ()
        elif isinstance(value, dict):
            items = dict.values(value)
        elif not isinstance(value, torch.nn.Module) and _is_plain(value):
            items = (_all_attributes_of(value) or {}).values()
        for item in items:
            yield from tensors_under(item, depth - 1)


def _attributes_of(thing: object) -> Any:
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None


def _all_attributes_of(thing: object) -> Contents | None:
    attributes, slots = _attributes_of(thing), _slots_of(cast("Any", type(thing)))
    if not slots:
        return attributes if isinstance(attributes, dict) else None
    attributes = dict(attributes or {})
    for name, slot in slots.items():
        with suppress(AttributeError):  # Not assigned yet.
            attributes[name] = slot.__get__(thing)
    return attributes


@lru_cache(maxsize=2048)
def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """Only those that Python code has declared. A member of a type in C may be made anew for each read."""
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base) and _makes_plain_objects(base))
    return {name: each for base in declaring for name, each in vars(base).items() if type(each) is MemberDescriptorType}


def _put_items(items: dict[Any, Any], now: Contents, then: Contents) -> None:
    base: Any = OrderedDict if isinstance(items, OrderedDict) else dict
    for key in now.keys() - then.keys():
        base.__delitem__(items, key)
    for key, value in then.items():
        if key not in now or now[key] is not value:
            base.__setitem__(items, key, value)


def _variables_of(function: FunctionType) -> Contents:
    variables = {
        name: function.__globals__[name] for name in _globals_in(function.__code__) & function.__globals__.keys()
    }
    pending, seen = list(variables.items()), set()
    while pending:
        name, module = pending.pop()
        if type(module) is ModuleType and module not in seen and _is_users_module(module):
            seen.add(module)
            used = sorted(_names_in(function.__code__) & vars(module).keys())
            pending += (found := {f"{name}.{each}": vars(module)[each] for each in used}).items()
            variables |= found
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            variables[name] = cell.cell_contents
    return dict(sorted(variables.items(), key=lambda item: item[0]))


def _is_users_module(module: ModuleType) -> bool:
    """A package that is only a folder has no file, and holds nothing but modules."""
    file = vars(module).get("__file__")
    return is_users_file(file) if isinstance(file, str) else "__path__" in vars(module)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@lru_cache(maxsize=2048)
def _globals_in(code: CodeType) -> frozenset[str]:
    instructions = (each for inner in _codes_in(code) for each in dis.get_instructions(inner))
    return frozenset(each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))


@lru_cache(maxsize=2048)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in _codes_in(code) for name in inner.co_names)


@lru_cache(maxsize=512)
def _names_used_by_calls(kind: type) -> tuple[str, ...]:
    """The user's own methods and class attributes that calling an instance can come to."""
    own = {name: value for base in reversed(kind.__mro__) if _is_users(base) for name, value in vars(base).items()}
    pending, found = ["forward", "backward", "__call__"], []
    while pending:
        name = pending.pop()
        if name in own and name not in found:
            found.append(name)
            if isinstance(function := inspect.unwrap(own[name]), FunctionType):
                pending += sorted(_names_in(function.__code__))
    return tuple(found)


@lru_cache(maxsize=2048)
def _is_users(kind: type) -> bool:
    methods = (
        getattr(each, "__func__", each) for each in vars(kind).values() if type(each) in (FunctionType, staticmethod)
    )
    return kind.__module__ == "__main__" or any(
        isinstance(each, FunctionType) and author_of(each.__code__) is Author.USER for each in methods
    )


def _is_plain(thing: object) -> bool:
    return _makes_plain_objects(cast("Any", type(thing)))


@lru_cache(maxsize=2048)
def _makes_plain_objects(kind: type) -> bool:
    """The standard library's queues, loggers and threads are shared with other threads, and are never touched."""
    package = str(kind.__module__).partition(".")[0]
    is_standard = package != "__main__" and (package in sys.stdlib_module_names or package in OWN_PACKAGES)
    return kind is SimpleNamespace or not (is_standard or issubclass(kind, ModuleType | type))


def _value_of(thing: Any) -> object:
    if isinstance(thing, torch.Generator):
        return bytes(thing.get_state().tolist())
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return thing.getstate()
    numpy = sys.modules.get("numpy")
    if numpy is None or not type(thing).__module__.startswith("numpy"):
        return None
    if isinstance(thing, numpy.ndarray):
        is_kept = type(thing) is numpy.ndarray and thing.flags.writeable and not thing.dtype.hasobject
        return thing.tobytes() if is_kept and thing.nbytes <= _LARGEST_ARRAY else None
    if isinstance(thing, numpy.random.Generator):
        return _Arrays(thing.bit_generator.state)
    return _Arrays(thing.get_state(legacy=False)) if isinstance(thing, numpy.random.RandomState) else None


def _set_value(thing: Any, value: Any) -> None:
    if isinstance(thing, torch.Generator):
        thing.set_state(torch.tensor(list(value), dtype=torch.uint8, device="cpu"))
    elif isinstance(thing, random.Random):
        thing.setstate(value)
    elif isinstance(value, bytes):
        thing[...] = sys.modules["numpy"].frombuffer(value, thing.dtype).reshape(thing.shape)
    elif hasattr(thing, "set_state"):
        thing.set_state(value.state)
    else:
        thing.bit_generator.state = value.state


class _Arrays:
    """The state of a generator of NumPy's, which `==` cannot compare."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def __ne__(self, other: Any) -> bool:
        return bool(_flat(self.state) != _flat(other.state))


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state
