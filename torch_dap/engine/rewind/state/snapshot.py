"""A record of all the objects under some roots, to find what a call has changed and to undo it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....tensors import torch_internals as internals
from ....tensors.values import PLAIN_TYPES, gradient_of
from ...ops.finite import memory_of
from .objects import ATOMS, Contents, contents_of, differs, is_foreign, put_back

#: The keys that lead from a root to an object.
Path = tuple[Any, ...]


@dataclass(slots=True)
class Entry:
    thing: Any
    path: Path
    contents: Contents


class Snapshot:
    """`foreign_depth` is how many objects of installed packages it passes through."""

    def __init__(self, root: object, foreign_depth: int, most: int = 500_000) -> None:
        self.entries: list[Entry] = []
        self.tensors: list[tuple[Tensor, Path, int | None]] = []
        #: The way to an iterator or an open file, which cannot be put back.
        self.iterator: Path | None = None
        self.is_whole = True
        self._bytes: dict[int, Tensor] = {}
        seen = set()
        pending: deque[tuple[Any, Path, int]] = deque([(root, (), foreign_depth)])
        while pending:
            thing, path, depth = pending.popleft()
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            if isinstance(thing, Tensor):
                self.tensors.append((thing, path, internals.version_of(thing)))
                continue
            if hasattr(type(thing), "__next__"):
                self.iterator = self.iterator or path
            depth -= is_foreign(thing)
            if depth >= 0 and (contents := contents_of(thing)) is not None:
                self.entries.append(Entry(thing, path, contents))
                pending += ((each, (*path, key), depth) for key, each in contents.items() if type(each) not in ATOMS)
            if len(seen) > most:
                self.is_whole = False
                break

    def changed(self) -> Iterator[Entry]:
        return (entry for entry in self.entries if differs(contents_of(entry.thing) or {}, entry.contents))

    def copy_values(self, tensors: Iterable[Tensor], room: int) -> None:
        """A write through `.data` counts no version. Of these, as far as there is room, `written` then knows too."""
        for tensor in tensors:
            if (values := _bytes_of(tensor)) is not None and len(values) <= room:
                room -= len(values)
                self._bytes[id(tensor)] = values.clone()

    def written(self) -> Iterator[tuple[Tensor, Path]]:
        for tensor, path, version in self.tensors:
            if internals.version_of(tensor) != version or self._has_other_bytes(tensor):
                yield tensor, path

    def _has_other_bytes(self, tensor: Tensor) -> bool:
        if (then := self._bytes.get(id(tensor))) is None or (now := _bytes_of(tensor)) is None:
            return False
        return now.device != then.device or not now.equal(then)

    def restore(self) -> None:
        for entry in self.entries:
            put_back(entry.thing, entry.contents)


class TensorState:
    """All that can change about a tensor, but for its values."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._data = tensor.data if type(tensor) in PLAIN_TYPES else None
        self._gradient = gradient_of(tensor) if tensor.is_leaf else None
        self._requires_grad = tensor.requires_grad
        self._version = internals.version_of(tensor)
        self._attributes = dict(vars(tensor))

    def restore(self) -> None:
        tensor, data = self._tensor, self._data
        if data is not None and not internals.is_same_memory(tensor, data):
            tensor.data = data
        if tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if gradient_of(tensor) is not self._gradient:
                tensor.grad = self._gradient
        if self._version is not None and internals.version_of(tensor) != self._version:
            internals.set_version(tensor, self._version)
        put_back(vars(tensor), self._attributes)


def _bytes_of(tensor: Tensor) -> Tensor | None:
    if type(tensor) is not Tensor or memory_of(tensor) is not tensor:
        return None
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def follow(root: object, path: Path) -> Any:
    """None where the path no longer leads anywhere."""
    for key in path:
        if isinstance(root, dict):
            root = dict.get(root, key)
        elif type(key) is str and key in (attributes := getattr(root, "__dict__", ())) and not isinstance(root, type):
            root = attributes[key]  # type: ignore[call-overload]
        else:
            root = (contents_of(root) or {}).get(key)
    return root
