"""What a tensor does not show in public."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import older_torch
from .names import REWIND, private

_set_version = private("_C._autograd._unsafe_set_version_counter", REWIND)
_map_only = private("utils._pytree.tree_map_only", REWIND)
#: The methods themselves, past any wrapper.
item_of: Callable[[Tensor], Any] = private("_C.TensorBase.item")
pointer_of: Callable[[Tensor], int] = private("_C.TensorBase.data_ptr")
norms_of: Callable[[list[Tensor]], list[Tensor]] = private("_foreach_norm")
#: The tensor under the wrappers of `torch.func`'s transforms. Public since torch 2.7.
untransformed = getattr(torch.func, "debug_unwrap", None) or older_torch.debug_unwrap_by(private("_C._functorch"))


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def sparse_indices(tensor: Tensor) -> Tensor:
    """Of a COO tensor, without the sort that coalescing takes. They may repeat."""
    return tensor._indices()


def uncoalesced_values(sparse: Tensor) -> Tensor:
    """`values()` refuses a COO tensor that may repeat an index, as the gradient of an embedding does."""
    return sparse._values()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


custom_backend_name: Callable[[], str] = private("_C._get_privateuse1_backend_name")


def set_version(tensor: Tensor, version: int) -> None:
    _set_version(*((tensor, version) if torch.__version__ < "2.7" else ((tensor,), (version,))))


def is_same_memory(tensor: Tensor, other: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return True
    ours, theirs = (
        (id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (tensor, other)
    )
    return ours == theirs


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    return _map_only(Tensor, function, values)
