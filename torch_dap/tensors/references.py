"""Weak references to tensors. Torch refuses to swap a tensor that has one, so ours step aside for that."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

_known: dict[int, "TensorRef"] = {}


class TensorRef:
    """There is one for each tensor, so they can be compared and used as keys."""

    __slots__ = ("get",)
    get: Callable[[], Tensor | None]

    def point_to(self, tensor: Tensor) -> None:
        key, known = id(tensor), _known
        self.get = weakref.ref(tensor, lambda _: known.pop(key, None))


def reference_to(tensor: Tensor) -> TensorRef:
    reference = _known.get(id(tensor))
    if reference is None:
        reference = _known[id(tensor)] = TensorRef()
        reference.point_to(tensor)
    return reference


def references_to(tensors: list[Tensor]) -> list[TensorRef]:
    """For many, of which most have one already."""
    found: list[Any] = list(map(_known.get, map(id, tensors)))
    return found if all(found) else list(map(reference_to, tensors))


def allowing_swaps(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `torch.utils.swap_tensors`."""

    def swap_tensors(t1: Tensor, t2: Tensor) -> Any:
        held = [(_known[id(each)], each) for each in (t1, t2) if id(each) in _known]
        for reference, _ in held:
            reference.get = lambda: None
        try:
            return original(t1, t2)
        finally:
            for reference, tensor in held:
                reference.point_to(tensor)

    return swap_tensors
