"""What the viewer shows of a value: a strided tensor that can be indexed, and a note where that is not the whole."""

from dataclasses import dataclass

from torch import Tensor

from ...tensors.arrays import as_tensor, is_array
from ...tensors.values import SPARSE_LAYOUTS, stored, unwrapped, widened
from ..errors import UserError

_LARGEST_TO_DENSIFY = 1 << 22


@dataclass(frozen=True)
class Subject:
    original: Tensor
    values: Tensor
    note: str


def subject_of(value: object) -> Subject:
    tensor = as_tensor(value) if is_array(value) else value
    if not isinstance(tensor, Tensor):
        raise UserError(f"This is a {type(value).__name__}, not a tensor or a NumPy array of numbers.")
    local = unwrapped(tensor)
    if local is not None and local.layout in SPARSE_LAYOUTS and local.numel() <= _LARGEST_TO_DENSIFY:
        local = local.to_dense()
    values = None if local is None else stored(local)
    if local is None or values is None:
        raise UserError("This tensor has no values to show: it is meta, fake or lazy, or its storage was freed.")
    notes = ["Colours show magnitudes."] if values.is_complex() else []
    if local.is_nested or local.layout in SPARSE_LAYOUTS:
        notes.append("Showing the stored values in order; the indices are theirs, not the tensor's.")
    elif values.shape != tensor.shape:
        notes.append(f"Showing what this process holds, of shape {list(values.shape)}.")
    # Scales for each channel do not survive slicing.
    return Subject(tensor, widened(values) if values.is_quantized else values, " ".join(notes))
