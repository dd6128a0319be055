"""Whether tensors hold NaN or Inf, with one read from each device for any number of them."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter, ge
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...tensors.chunks import pieces
from ...tensors.devices import is_off_limits
from ...tensors.torch_internals import item_of, norms_of, set_grad_enabled, uncoalesced_values, untransformed
from ...tensors.values import PLAIN_TYPES, has_all_its_memory, readable, unwrapped
from .table import OpInfo, tensors_in

NAN, POSITIVE_INF, NEGATIVE_INF = KINDS = (1, 2, 4)
INF = POSITIVE_INF | NEGATIVE_INF

#: Dtypes whose plain sum is the cheapest proof of finiteness. That of float16 overflows too easily.
SUMMABLE = frozenset({torch.float32, torch.float64, torch.bfloat16})


_LEAST_PIECE, _MOST_PIECES = 1 << 15, 32
_SUMMABLE_KINDS = frozenset((dtype, torch.strided, False, False) for dtype in SUMMABLE)
_kind_of = attrgetter("dtype", "layout", "is_meta", "is_nested")
_is_on_host, _size_of = attrgetter("is_cpu"), attrgetter("nbytes")


def can_be_nonfinite(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """True proves it. False may only mean that a sum overflowed: `kinds_of_each` then has the last word."""
    return math.isfinite(sum(read(sums_of(tensors))))


def are_finite_on_host(tensors: Sequence[Tensor]) -> bool:
    """The quick way, for the usual case. False proves nothing."""
    for each in tensors:
        if not (type(each) is Tensor and each.is_cpu and each.dtype in SUMMABLE and each.layout is torch.strided):
            return False
        if each.is_nested or not (has_all_its_memory(each) and math.isfinite(item_of(each.data.sum()))):
            return False
    return True


def are_summable(tensors: Sequence[Tensor]) -> bool:
    """Whether all can be reduced as they are. It is asked of many at once, so it runs no Python code for each."""
    if not (tensors and PLAIN_TYPES.issuperset(map(type, tensors))):
        return False
    if not _SUMMABLE_KINDS.issuperset(map(_kind_of, tensors)):
        return False
    try:
        room = list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
    except RuntimeError:  # Transformed tensors have no storage.
        return False
    return all(map(ge, room, map(_size_of, tensors))) and not is_off_limits(tensors[0])  # FSDP frees some.


def is_clean(info: OpInfo, args: Any, kwargs: Any, result: Any) -> bool:
    """True proves that all that an operation returned or wrote is finite."""
    if isinstance(result, Tensor) and info.returns_all_it_writes and not can_be_nonfinite(result):
        return True
    outputs = list(tensors_in(result))
    if info.has_work_space:
        del outputs[1:]
    if not (outputs and info.returns_all_it_writes):
        outputs += [tensor for _, tensor, _ in info.written(args, kwargs)]
    return all_finite(outputs)


def sums_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Of those that could hold a NaN."""
    totals = []
    was_enabled = torch.is_grad_enabled()
    set_grad_enabled(False)  # Cheaper than `no_grad`, or detaching each, and this runs in every step.
    try:
        if len(tensors) > 2 and all(map(_is_on_host, tensors)) and are_summable(tensors):
            return list(map(Tensor.sum, tensors))
        for tensor in tensors:
            is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
            is_plain = is_plain and tensor.dtype in SUMMABLE and not (tensor.is_nested or tensor.is_meta)
            if is_plain and has_all_its_memory(tensor) and (tensor.is_cpu or not is_off_limits(tensor)):
                totals.append(tensor.sum())
            elif (values := _real_values(tensor)) is not None:
                totals.append(values.sum() if values.dtype in SUMMABLE else values.sum(dtype=torch.float32))
    finally:
        set_grad_enabled(was_enabled)
    return totals


def measure(tensors: list[Tensor]) -> list[Tensor]:
    """The norm of each, left on its device. It is zero for one that cannot be read."""
    if are_summable(tensors):
        return list(norms_of(tensors))
    values = (readable(each) if can_be_nonfinite(each) else None for each in tensors)
    return [_norm(each) for each in values]


def _norm(values: Tensor | None) -> Tensor:
    if values is None:
        return torch.zeros((), device="cpu")
    return torch.linalg.vector_norm(values, dtype=torch.float32 if values.element_size() < 4 else None)  # type: ignore[no-any-return]


def kinds_of(tensor: Tensor) -> int:
    return kinds_of_each([tensor])[0]


def kinds_of_each(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, which of NAN, POSITIVE_INF and NEGATIVE_INF it holds."""
    found = [0] * len(tensors)
    present = [(slot, values) for slot, values in enumerate(map(_real_values, tensors)) if values is not None]
    bounds = read([bound for _, values in present for bound in values.aminmax()])
    for (slot, values), low, high in zip(present, bounds[::2], bounds[1::2], strict=True):
        if math.isnan(low) or math.isnan(high):
            found[slot] = NAN
            cleaned = (piece.nan_to_num(0.0, math.inf, -math.inf) for piece in _pieces_of(values))
            bounds_of_pieces = read([bound for piece in map(Tensor.aminmax, cleaned) for bound in piece])
            low, high = min(bounds_of_pieces), max(bounds_of_pieces)
        found[slot] |= (POSITIVE_INF if high == math.inf else 0) | (NEGATIVE_INF if low == -math.inf else 0)
    return found


def where_only_it_is_bad(result: Tensor, kinds: int, operands: Sequence[Tensor]) -> Tensor | None:
    """A mask of its elements of those kinds whose operands, broadcast, are all finite. None if there are none."""

    def masks() -> Iterator[Tensor]:
        alike = (_pieces_of(each.expand(result.shape)) for each in (result, *operands))
        for piece, *others in zip(*alike, strict=True):
            mask = where_kind(piece, kinds)
            for other in others:
                mask &= other.isfinite().to(mask.device)
            yield mask.reshape(-1)

    found = list(map(Tensor.any, masks()))
    return torch.cat(list(masks())).view(result.shape) if any(read(found)) else None


def _pieces_of(values: Tensor) -> Iterator[Tensor]:
    """A NaN is often met with the memory full, so no temporary is as large as its tensor."""
    return pieces(values, max(_LEAST_PIECE, values.numel() // _MOST_PIECES))


def kind_of_number(number: float) -> int:
    if math.isfinite(number):
        return 0
    return NAN if math.isnan(number) else POSITIVE_INF if number > 0 else NEGATIVE_INF


def where_kind(values: Tensor, kinds: int) -> Tensor:
    """A mask of the elements that are NaN, or Inf of either sign, as asked."""
    return ~values.isfinite() if kinds & NAN and kinds & INF else values.isnan() if kinds & NAN else values.isinf()


def dense(tensor: Tensor) -> Tensor | None:
    """The plain tensor of the same elements, if there is one."""
    local = unwrapped(tensor)
    return None if local is None or local.layout is not torch.strided or local.is_nested else readable(local)


def memory_of(tensor: Tensor) -> Tensor | None:
    """The plain, strided tensor whose storage holds the values. Never a copy."""
    if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested:
        return None if tensor.is_meta else untransformed(tensor)
    if tensor.is_mkldnn:
        return None
    local: Any = unwrapped(tensor)
    if local is None or (local.layout is torch.strided and not local.is_nested):
        return local  # type: ignore[no-any-return]
    return memory_of(uncoalesced_values(local) if local.layout is torch.sparse_coo else local.values())


def _real_values(tensor: Tensor) -> Tensor | None:
    values = readable(tensor) if can_be_nonfinite(tensor) else None
    if values is None or not values.numel():
        return None
    if 0 in values.stride():  # Reductions would copy an expanded tensor out to its full size.
        values = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def read(scalars: Sequence[Tensor]) -> list[float]:
    if len(scalars) < 2 or all(map(_is_on_host, scalars)):
        return list(map(item_of, scalars))
    devices = [scalar.device for scalar in scalars]
    if devices.count(devices[0]) == len(devices):
        return torch.stack(tuple(scalars)).tolist()
    stacked = {device: torch.stack([s for s in scalars if s.device == device]) for device in set(devices)}
    numbers = {device: iter(tensor.tolist()) for device, tensor in stacked.items()}
    return [next(numbers[device]) for device in devices]
