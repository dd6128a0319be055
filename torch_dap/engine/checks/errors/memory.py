"""Which lines and modules hold the memory that has run out. It reads no element, and allocates nothing on a device."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter
from torch.optim import Optimizer

from ....tensors import torch_internals as internals
from ....tensors.devices import has_host_run_out
from ....tensors.graphs import nodes_under
from ....tensors.notation import byte_size
from ....tensors.values import PLAIN_TYPES, gradient_of
from ...base.stacks import Place, Site, Stack, place_in
from ...context import Context
from ...ops import lineage
from ...report import wording
from . import places, variables

_MOST_ROWS, _LEAST_SHARE, _MOST_NODES = 5, 0.02, 200_000
_UNKNOWN = "made while operations were not watched"


@dataclass(slots=True)
class _Block:
    size: int
    device: torch.device
    #: The line that allocated it, or else what it is.
    holder: Place | str = _UNKNOWN
    module: str | None = None
    step: int = -1
    #: The tensor whose graph has saved it.
    kept_by: lineage.Made | None = None


def explain(error: BaseException, context: Context) -> list[str]:
    census = _Census(context)
    blocks = dict(census.blocks)
    totals: Counter[torch.device] = Counter()
    for block in blocks.values():
        totals[block.device] += block.size
    is_host = has_host_run_out(error)
    device = next((each for each, _ in totals.most_common() if (each.type == "cpu") == is_host), None)
    if device is None:
        return []
    on_device = {address: block for (_, address), block in blocks.items() if block.device == device}
    remarks = _consult_allocator(device, on_device, context)
    if any(block.holder is _UNKNOWN for block in on_device.values()):
        for name, tensor in variables.tensors_in_reach(error):
            if (found := census.block_of(tensor)) and found.holder is _UNKNOWN:
                found.holder = f"the variable {name}"
    held, step = list(on_device.values()), context.session.step
    total = sum(block.size for block in held)
    lines = [f"Tensors hold {byte_size(total)} on {device}{remarks}. The most is held by:"]
    for holder, group in _largest(held, total, lambda block: block.holder):
        old = sum(0 <= block.step < step for block in group) if isinstance(holder, Place) else 0
        count = f"{len(group):,} tensor{'s' * (len(group) > 1)}" + f", {old:,} from earlier steps" * bool(old)
        text = f"{holder} ({count})"
        lines.append(_row(group, wording.quoted(text, holder) if isinstance(holder, Place) else text))
    if modules := _largest(held, total, lambda block: block.module or None):
        lines += ["By module:", *(_row(group, module) for module, group in modules)]
    for site, group in _largest(held, total, lambda b: b.kept_by.site if b.kept_by and b.kept_by.step < step else None):
        size = byte_size(sum(block.size for block in group))
        lines.append(
            places.at(f"Graphs of earlier steps keep {size}, through tensors made", site, context.session.scope)
        )
    return lines


def _largest(blocks: list[_Block], total: int, key: Any) -> list[tuple[Any, list[_Block]]]:
    groups: dict[Any, list[_Block]] = defaultdict(list)
    for block in blocks:
        groups[key(block)].append(block)
    sizes = Counter({name: sum(block.size for block in group) for name, group in groups.items() if name is not None})
    return [(name, groups[name]) for name, size in sizes.most_common(_MOST_ROWS) if size >= _LEAST_SHARE * total]


def _row(group: list[_Block], text: str) -> str:
    return f"  {byte_size(sum(block.size for block in group)):>10}  {text}"


class _Census:
    """All the storages that Python or a graph can reach."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.blocks: dict[tuple[torch.device, int], _Block] = {}
        # By type, since isinstance would run a proxy object's __class__.
        things = [each for each in gc.get_objects() if issubclass(type(each), Tensor | UntypedStorage | Optimizer)]
        tensors = [each for each in things if type(each) in PLAIN_TYPES]
        for thing in things:
            self.block_of(thing)
        self._add_graphs(tensors)
        parameters = [each for each in tensors if type(each) is Parameter]
        names = context.modules.names_by_id(parameters)
        optimizers = [each for each in things if issubclass(type(each), Optimizer)]
        for parameter in parameters:
            for kind, tensor in _belongings(parameter, optimizers):
                if block := self.block_of(tensor):
                    block.holder, block.module = kind, names.get(id(parameter), "").rpartition(".")[0]
                    block.kept_by = None

    def _add_graphs(self, tensors: list[Tensor]) -> None:
        seen: set[Any] = set()
        with_graphs = []
        for tensor in tensors:
            with suppress(RuntimeError):  # It has no storage, or torch refuses to rebuild its history.
                if tensor.grad_fn is not None:
                    with_graphs.append((internals.sequence_number_of(tensor.grad_fn), tensor, lineage.made(tensor)))
        # Smallest first: a graph also holds its own activations, and it is the loss that was kept by mistake.
        for _, tensor, record in sorted(with_graphs, key=lambda each: (each[1].numel(), each[0])):
            for node in nodes_under([tensor], lambda each: each not in seen) if len(seen) < _MOST_NODES else ():
                seen.add(node)
                for block in filter(None, map(self.block_of, internals.saved_tensors_of(node))):
                    block.kept_by = block.kept_by or record
                    if block.holder is _UNKNOWN:
                        made = places.forward_of(node, self._context)
                        block.holder = "saved for backward"
                        self._place(block, made and made[0])

    def block_of(self, thing: Any) -> _Block | None:
        try:
            storage = thing.untyped_storage() if type(thing) in PLAIN_TYPES else thing
            if type(storage) is not UntypedStorage or storage.device.type == "meta" or not storage.nbytes():
                return None
            key = (storage.device, storage.data_ptr())
        except RuntimeError:  # Sparse and transformed tensors have no storage.
            return None
        if key not in self.blocks:
            block = self.blocks[key] = _Block(storage.nbytes(), storage.device)
            if record := lineage.allocation_of(storage):
                block.step = record.step
                self._place(block, record.site)
        return self.blocks[key]

    def _place(self, block: _Block, site: Site | None) -> None:
        if site and (place := self._context.session.scope.blame(site.stack)):
            block.holder, block.module = place, site.module


def _belongings(parameter: Tensor, optimizers: list[Optimizer]) -> Iterator[tuple[str, object]]:
    yield "weights", parameter
    yield "gradients", gradient_of(parameter)
    for optimizer in optimizers:
        state = vars(optimizer).get("state", {}).get(parameter)
        for value in state.values() if isinstance(state, dict) else ():
            yield f"the state of {type(optimizer).__name__}", value


def _consult_allocator(device: torch.device, blocks: dict[int, _Block], context: Context) -> str:
    """Adds the blocks that only the allocator knows, and their lines if it has been recording. Returns its remark."""
    snapshot = getattr(getattr(torch, device.type, None), "memory_snapshot", None)
    segments = [each for each in (snapshot() if snapshot else ()) if each["device"] == (device.index or 0)]
    cached = 0
    for segment in segments:
        address = segment["address"]
        for entry in segment["blocks"]:
            if entry["state"] == "active_allocated":
                block = blocks.setdefault(address, _Block(entry["size"], device))
                frames = (each for each in entry.get("frames", ()) if each["filename"].endswith((".py", ">")))
                stack = Stack(tuple(filter(None, (place_in(each["filename"], each["line"]) for each in frames))))
                if stack.places and block.holder in (_UNKNOWN, "saved for backward"):
                    block.holder = context.session.scope.blame(stack) or block.holder
            else:
                cached += entry["size"]
            address += entry["size"]
    return f", and torch's allocator has {byte_size(cached)} more in free pieces" if cached else ""
