"""What has been learnt of each module or compiled function that is called: what it changes, and if it can run twice."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ...tensors import torch_internals as internals
from ...tensors.references import TensorRef, reference_to
from ...tensors.values import PLAIN_TYPES
from ..base.stacks import Stack
from ..ops.finite import all_finite
from ..ops.spans import Layouts
from .held_graphs import Allowance
from .state.snapshot import Path, Snapshot, follow

#: Tensors that a call overwrites are copied before each call, up to this size in all. A larger one is a cache or a
#: queue, and running the call again on what it wrote there mostly gives the same.
_MOST_BYTES_COPIED = 8 << 20
#: A rewind costs about as much as watching this many calls, and so adds as much to a debt that each call pays 1 of.
_COST_OF_A_REWIND = 20
_MOST_DEBT = 400
#: Later lessons may come in a cheap step, which must not wait for a device.
_LESSONS_FOR_BUFFERS = 4
#: The calls of one step may differ, and every fourfold call may be the same one of them.
_FIRST_IN_TRAINING = 8


class Callee:
    def __init__(self, target: Any, reference: Callable[[], Any]) -> None:
        self.target = reference
        self.name = name_of(target)
        self.is_compiled = not isinstance(target, Module) or internals.is_compiled(target)
        #: It is no call: its operations are watched like those between calls, and its children are the calls.
        self.is_transparent = isinstance(target, internals.LOSS) and type(target).__module__.startswith("torch.")
        #: Why it cannot be run again, to complete "because".
        self.obstacle: str | None = None
        self.has_said_obstacle = False
        #: The objects that its calls change, the tensors that they overwrite, and whether arguments are among those.
        self.changes: dict[Path, None] = {}
        self.overwrites: dict[Path, None] = {}
        self.overwrites_arguments = False
        #: The buffers that its calls update in place. They are tested with its outputs.
        self.buffers: dict[Path, None] = {}
        #: Where the program leaves tensors for it that gradients flow on through, as `functional_call` does.
        self.entrances: dict[Path, None] = {}
        #: If what is kept of its calls holds graphs.
        self.allowance: Allowance | None = None
        #: Gives the last call that had gradients on and objects as arguments, while that is kept.
        self.last_with_objects: Callable[[], Any] = lambda: None
        self.uses_other_generators = False
        self.updates_weights = False
        self.is_data_parallel = False
        self.devices: set[torch.device] = set()
        #: The tensors within its reach that can get gradients, and how many calls they were learnt from.
        self.parameters: dict[TensorRef, None] = {}
        self.lessons = 0
        #: The `id` of each module within its reach, and whether one has got new parameters since.
        self.module_ids: set[int] = set()
        self.is_outdated = False
        self.bytes_of_parameters = 0
        #: For a set of kinds of non-finite value, a few such values with the provenance that its last ones had.
        self.samples: dict[tuple[bool, int], Tensor] = {}
        self.layouts: Layouts = {}
        self._debt = 0
        self._counts: dict[tuple[bool, bool], int] = {}
        self._calls_in_step = (-1, 0)

    @property
    def is_rewound_too_often(self) -> bool:
        return self._debt > _MOST_DEBT

    def note_rewind(self) -> None:
        self._debt = min(self._debt + _COST_OF_A_REWIND, _MOST_DEBT + _COST_OF_A_REWIND)

    def count_call(self, way: tuple[bool, bool]) -> bool:
        """True for the calls to learn from: in each way of calling, the first few and every fourfold after."""
        count = self._counts.get(way, 0)
        self._counts[way] = count + 1
        self._debt -= self._debt > 0
        is_early = count < (_FIRST_IN_TRAINING if all(way) else 2)
        return is_early or self.is_outdated or (not count & (count - 1) and count.bit_length() % 2 == 1)

    def count_plain_call(self) -> bool:
        """Counts a call in training, if it changes nothing but random generators and is not one to learn from."""
        count = self._counts.get((True, True), 0)
        if count < _FIRST_IN_TRAINING or not count & (count - 1) or self.is_outdated:
            return False
        if self._debt or self.obstacle or self.devices:
            return False
        if self.changes or self.overwrites or self.overwrites_arguments or self.buffers:
            return False
        self._counts[True, True] = count + 1
        return True

    def bytes_of_gradients(self) -> int:
        gradients = (leaf.grad for each in self.parameters if (leaf := each.get()) is not None and leaf.is_leaf)
        return sum(map(_size_of, gradients))

    def count_in_step(self, step: int) -> int:
        self._calls_in_step = (step, self._calls_in_step[1] + 1 if self._calls_in_step[0] == step else 1)
        return self._calls_in_step[1]

    def note_collective(self, stack: Stack) -> None:
        """DDP's own are left out of a rerun. Any other would leave the other ranks waiting."""
        in_ddp = next((each for each in stack.places if each.python_module == DistributedDataParallel.__module__), None)
        if in_ddp is None or in_ddp.function == internals.DDP_CALLS_MODULE:
            self.obstacle = self.obstacle or "it talks to other ranks, so one rank cannot run it alone"

    def learn_before(self, snapshot: Snapshot, arguments: list[Tensor]) -> None:
        tensors = (*(tensor for tensor, _, _ in snapshot.tensors), *arguments)
        self.devices |= {each.device for each in tensors if not (each.is_cpu or each.is_meta)}
        parameters = [each for each, _, _ in snapshot.tensors if _can_get_gradients(each)]
        alive = (each for each in self.parameters if each.get() is not None)
        self.parameters = dict.fromkeys((*alive, *map(reference_to, parameters)))
        self.bytes_of_parameters = max(self.bytes_of_parameters, sum(map(_size_of, parameters)))
        self.lessons += 1
        self.is_data_parallel |= any(isinstance(each.thing, DistributedDataParallel) for each in snapshot.entries)
        self.obstacle = self.obstacle or _obstacle_in(snapshot)

    def copy_buffers(self, target: Any, snapshot: Snapshot) -> None:
        """So that `learn_after` can tell which have been written."""
        if self.lessons <= _LESSONS_FOR_BUFFERS and not internals.in_transform():
            buffers = ((each, path) for each, path, _ in snapshot.tensors if path[-2:-1] == ("_buffers",))
            others = (each for each, path in buffers if not _is_running_statistic(target, path))
            snapshot.copy_values(others, _MOST_BYTES_COPIED)

    def learn_reach(self, snapshot: Snapshot, first_live_node: int) -> None:
        self.module_ids = {id(each.thing) for each in snapshot.entries if isinstance(each.thing, Module)}
        self.is_outdated = False
        for tensor, path, _ in snapshot.tensors:
            is_swapped_in = path[-2:-1] == ("_parameters",) and not isinstance(tensor, torch.nn.Parameter)
            # One from before the last backward is only a record, such as the last loss.
            if is_swapped_in or (tensor.grad_fn and internals.sequence_number_of(tensor.grad_fn) >= first_live_node):
                self.entrances[path] = None

    def learn_after(self, target: Any, snapshot: Snapshot) -> None:
        for path in self.entrances:  # The program may have put others there by the time of a rerun.
            self.changes |= {path[:length]: None for length in range(len(path))}
        for entry in snapshot.changed():
            if not internals.is_compiler_state(entry.thing):
                self.changes[entry.path] = None
        room = 0 if self.updates_weights else _MOST_BYTES_COPIED
        written = [(tensor, path) for tensor, path in snapshot.written() if type(tensor) is Tensor]
        for tensor, path in written:
            room -= tensor.numel() * tensor.element_size()
            if room >= 0 and not _is_running_statistic(target, path):
                self.overwrites[path] = None
        if self.lessons <= _LESSONS_FOR_BUFFERS and getattr(target, "training", True):
            # Batch normalisation writes its statistics without counting a version.
            kept = [each for each in written if each[1] in self.overwrites and each[1][-2:-1] == ("_buffers",)]
            kept += ((each, path) for each, path, _ in snapshot.tensors if _is_running_statistic(target, path))
            kept = [(each, path) for each, path in kept if each.is_floating_point() and path not in self.buffers]
            if kept and all_finite([each for each, _ in kept]):  # A tracker of the least value may start at Inf.
                self.buffers |= {path: None for _, path in kept}


class Callees:
    """By identity, since a module may define equality, and weakly."""

    def __init__(self) -> None:
        self._known: dict[int, Callee] = {}

    def of(self, target: Any) -> Callee:
        key, known = id(target), self._known
        if key not in known:
            known[key] = Callee(target, weakref.ref(target, lambda _: known.pop(key, None)))
        return known[key]

    def note_new_parameters(self, owner: Module) -> None:
        for callee in list(self._known.values()):
            callee.is_outdated |= id(owner) in callee.module_ids


def unwrapped(target: Any) -> Any:
    target = internals.uncompiled(target)
    return unwrapped(target.module) if isinstance(target, DistributedDataParallel) else target


def name_of(target: Any) -> str:
    target = unwrapped(target)
    return type(target).__name__ if isinstance(target, Module) else getattr(target, "__name__", type(target).__name__)


def _is_running_statistic(target: Any, path: Path) -> bool:
    """These do not bear on the results of the call that updates them, so they need no copy."""
    return path[-2:-1] == ("_buffers",) and isinstance(follow(target, path[:-2]), internals.NORM)


def _size_of(tensor: Any) -> int:
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.nbytes if is_plain else 0


def _can_get_gradients(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _is_on_cudnn(module: Module) -> bool:
    return any(torch.backends.cudnn.is_acceptable(each) for each in module.parameters())


def _obstacle_in(snapshot: Snapshot) -> str | None:
    if snapshot.iterator is not None:
        name = next((key for key in reversed(snapshot.iterator) if isinstance(key, str)), "an argument")
        return f"it can reach {name}, an iterator or file that would be read or written twice"
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    for thing in (entry.thing for entry in snapshot.entries):
        if isinstance(thing, sharded):
            return "its weights are sharded, so one rank cannot run it alone"
        if isinstance(thing, torch.nn.DataParallel) and len(thing.device_ids) > 1:
            return "it runs in several threads"
        if isinstance(thing, torch.nn.RNNBase) and thing.dropout and thing.num_layers > 1 and _is_on_cudnn(thing):
            return "cuDNN draws the dropout of its recurrent layers from a state that cannot be put back"
    return None
