"""NumPy arrays seen as tensors, so that one body of code describes both. NumPy is never imported for this."""

import sys
from typing import Any

import torch
from torch import Tensor

_LARGEST_ITEM = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}


def is_array(value: object) -> bool:
    """True for a NumPy array whose dtype torch also has. A masked array is left out: its data is not its values."""
    array_type = getattr(sys.modules.get("numpy"), "ndarray", None)
    masked_type = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    if array_type is None or not issubclass(type(value), array_type) or issubclass(type(value), masked_type):
        return False
    array: Any = value
    return bool(0 < array.dtype.itemsize <= _LARGEST_ITEM.get(array.dtype.kind, 0))


def as_tensor(array: Any) -> Tensor:
    """The array's elements, for reading only; copied only if torch cannot address them in place."""
    numpy = sys.modules["numpy"]
    array = numpy.asarray(array)
    # By size, since torch knows only one of NumPy's two names for a 64-bit integer.
    dtype = numpy.dtype(f"{array.dtype.kind}{array.itemsize}")
    if array.dtype != dtype or not array.flags.aligned or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(dtype, order="C")
    elif not array.flags.writeable:
        array = numpy.asarray(_Writable(array))
    return torch.from_numpy(array.view(dtype))


def in_any_order(array: Any) -> Any:
    """The same elements with reversed axes turned back, which spares statistics a copy."""
    return array[(*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...)]


class _Writable:
    """Presents a read-only array as writable, because torch warns the program about any that is not."""

    def __init__(self, array: Any) -> None:
        self._owner = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
