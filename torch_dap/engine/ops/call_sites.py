"""Where operations run, and for each autograd node where its forward ran."""

import functools
import itertools
import math
import os
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter
from types import CodeType, FrameType
from typing import Any

from torch.nn import Module

from ...tensors import torch_internals as internals
from ...tensors.torch_internals import CHECKPOINT_MODULES, MODULE_CALL, OPTIMIZER_STEP
from ..base.stacks import Author, Place, Site, Stack, launcher_of, place_of, program_frames
from .module_names import ModuleNames

_MAX_STACKS = 20_000
#: The forward lines of the nodes of so many steps are remembered, within these bounds.
_REMEMBERED_STEPS, _FEWEST_NODES, _MOST_NODES = 16, 1 << 12, 1 << 16
_EARLIEST_NODES = _MOST_RUNS = 256
_FIRST = itemgetter(0)
#: In the metadata of a node that one of autograd's own threads may have made.
MADE_IN_BACKWARD = "torch_dap_made_in_backward"
_tick = itertools.count().__next__


@dataclass(slots=True)
class _Shape:
    """All that follows from the code on a stack, whichever objects it is running on."""

    stack: Stack
    codes: list[CodeType]  # Keeps the `id`s in its key from being reused.
    calls: list[int]
    method: int | None
    in_optimizer: bool
    in_checkpoint: bool
    sites: dict[object, Site]
    #: The depth of the frame of `run_as_if_at`. All else then describes the frames inside it.
    as_if: int | None = None
    #: Where no module is running, the objects make no difference.
    only_site: Site | None = None


def run_as_if_at(site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Stacks taken inside the function go on with that site's, which may have returned long ago."""
    return function(*args, **kwargs)


class Sites:
    def __init__(self, modules: ModuleNames) -> None:
        self._modules = modules
        self._shapes: dict[tuple[int, ...], _Shape] = {}
        self._stacks: dict[tuple[Place, ...], Stack] = {}
        #: Shared by the shapes that differ only in frames of ours.
        self._sites: dict[object, dict[object, Site]] = {}
        self._closures: dict[int, CodeType] = {}
        self._is_module_method: dict[int, tuple[CodeType, bool]] = {}
        #: The code that started the program. Nothing beyond it belongs to a stack, so walks end there.
        self._floor: CodeType | None = None

    def here(self, frame: FrameType | None) -> Site:
        """Equal sites are one object. This runs for every operation that makes an autograd node."""
        frames = []
        key: list[int] = []
        floor = self._floor
        while frame is not None and (code := frame.f_code) is not floor:
            frames.append(frame)
            key += id(code), frame.f_lasti
            frame = frame.f_back
        shape = self._shapes.get(tuple(key)) or self._learn(tuple(key), frames)
        if shape.only_site is not None:
            return shape.only_site
        if shape.as_if is not None:
            return self._joined(shape, frames)
        method = None if shape.method is None else frames[shape.method]
        where = self._modules.locate(list(map(frames.__getitem__, shape.calls)), method, shape.in_checkpoint)
        site = shape.sites.get(where)
        if site is None:
            site = shape.sites[where] = Site(shape.stack, *where, shape.in_optimizer, shape.in_checkpoint)
        return site

    def frames_that_decide(self, frame: FrameType | None) -> tuple[int, bool] | None:
        """How many frames make the site, and whether a launcher's follows. None if their objects matter too."""
        key: list[int] = []
        while frame is not None and frame.f_code is not self._floor:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        shape = self._shapes.get(tuple(key))
        return (len(shape.codes), frame is not None) if shape and shape.only_site else None

    def _joined(self, shape: _Shape, frames: list[FrameType]) -> Site:
        assert shape.as_if is not None
        outer: Site = frames[shape.as_if].f_locals["site"]
        places = shape.stack.places + outer.stack.places
        stack = self._stacks.get(places) or self._stacks.setdefault(places, Stack(places))
        where = (outer.module, outer.in_model)
        if shape.calls:
            where = self._modules.locate([frames[depth] for depth in shape.calls], None, is_rerun=True)
        site = shape.sites.get((stack, where))
        if site is None:
            site = shape.sites[stack, where] = Site(stack, *where, outer.in_optimizer, shape.in_checkpoint)
        return site

    def places_seen(self) -> set[Place]:
        return {place for places in list(self._stacks) for place in places}

    def note_closure(self, closure: Any) -> None:
        """What an optimizer's closure runs is forward and backward, though `step` is on its stack."""
        while isinstance(closure, functools.partial):
            closure = closure.func
        code = getattr(closure, "__code__", None) or getattr(type(closure).__call__, "__code__", None)
        if isinstance(code, CodeType):
            self._closures[id(code)] = code

    def _learn(self, key: tuple[int, ...], frames: list[FrameType]) -> _Shape:
        codes = [frame.f_code for frame in frames]
        self._floor = self._floor or launcher_of(frames)
        as_if = next((depth for depth, code in enumerate(codes) if code is run_as_if_at.__code__), None)
        beyond = 0 if as_if is None else len(Stack.of(frames[as_if]).places)
        frames = frames[:as_if]
        calls = [depth for depth, code in enumerate(codes[:as_if]) if code is MODULE_CALL]
        turns = (code for code in codes if code is OPTIMIZER_STEP or code is MODULE_CALL or id(code) in self._closures)
        in_optimizer = next(turns, None) is OPTIMIZER_STEP
        beyond_calls = range(len(frames) - 1, calls[-1] if calls else -1, -1)
        method = None if in_optimizer else next((d for d in beyond_calls if self._is_method(frames[d])), None)
        stack = Stack.of(frames[0] if frames else None)
        if as_if is not None:
            stack = Stack(stack.places[: len(stack.places) - beyond])
        else:
            stack = self._stacks.setdefault(stack.places, stack)  # Ours differ from one caller to the next.
        in_checkpoint = internals.in_backward() and any(p.python_module in CHECKPOINT_MODULES for p in _own_part(stack))
        if len(self._shapes) >= _MAX_STACKS:
            self._shapes.clear()
            self._stacks.clear()
            self._sites.clear()
            self._is_module_method.clear()
        instructions = tuple((id(each.f_code), each.f_lasti) for each in program_frames(next(iter(frames), None)))
        sites = self._sites.setdefault((instructions, in_checkpoint), {}) if as_if is None else {}
        shape = self._shapes[key] = _Shape(stack, codes, calls, method, in_optimizer, in_checkpoint, sites, as_if)
        if as_if is None and method is None and not calls:
            shape.only_site = sites.setdefault(None, Site(stack, None, False, in_optimizer, in_checkpoint))
        return shape

    def _is_method(self, frame: FrameType) -> bool:
        """Whether a module is running here without having been called, as in `training_step` or `generate`."""
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) or code.co_name == "__init__":
            return False
        if id(code) not in self._is_module_method:
            is_method = place_of(frame).author is not Author.TORCH and isinstance(frame.f_locals.get("self"), Module)
            self._is_module_method[id(code)] = (code, is_method)
        return self._is_module_method[id(code)][1]


def _own_part(stack: Stack) -> list[Place]:
    """The frames inside the innermost `backward`."""
    inside = []
    for place in stack.places:
        if place.function == internals.RUN_BACKWARD[1]:
            break
        inside.append(place)
    return inside


class ForwardSites:
    """One thread's autograd nodes by sequence number, in a ring that grows only with the length of a step."""

    def __init__(self, first: int) -> None:
        self._step_began = first
        #: The first nodes of all, since a graph that is made before training may be used at any time.
        self._earliest: dict[int, tuple[Site, str] | None] = {}
        self._size = size = _FEWEST_NODES
        self._longest_step: float = size // _REMEMBERED_STEPS
        self._numbers, self._times = array("q", [-1]) * size, array("q", [0]) * size
        self._sites: list[Site | None] = [None] * size
        self._ops = [""] * size
        #: Nodes that one site made without the mode: the number of the first, the site, and each one's operation.
        self.runs: deque[tuple[int, Site, list[str]]] = deque(maxlen=_MOST_RUNS)

    def begin_step(self, number: int) -> None:
        if not self._earliest:
            self._earliest = {each: self.get(each) for each in range(self._step_began, number)[:_EARLIEST_NODES]}
        self._step_began = number

    def note(self, number: int, site: Site, op: str) -> None:
        if number - self._step_began > self._longest_step:
            self._grow()
        slot = number % self._size
        self._numbers[slot], self._sites[slot], self._ops[slot] = number, site, op
        self._times[slot] = _tick()

    def time_of(self, number: int) -> int:
        """Comparable between threads."""
        return self._times[number % self._size]

    def get(self, number: int) -> tuple[Site, str] | None:
        slot = number % self._size
        site = self._sites[slot]
        if site and self._numbers[slot] == number:
            return site, self._ops[slot]
        if runs := list(self.runs):  # Another thread may be adding one.
            first, site, ops = runs[bisect_right(runs, number, key=_FIRST) - 1]
            if first <= number < first + len(ops):
                return site, ops[number - first]
        return self._earliest.get(number)

    def _grow(self) -> None:
        """Repeating the ring puts each entry where it now belongs. Other threads may read it meanwhile."""
        self._numbers, self._times = self._numbers * 2, self._times * 2
        self._sites, self._ops = self._sites * 2, self._ops * 2
        self._size *= 2
        self._longest_step = self._size // _REMEMBERED_STEPS if self._size < _MOST_NODES else math.inf


class Numbering:
    """The autograd nodes of one thread of the operating system."""

    def __init__(self) -> None:
        #: That of its next node, when last seen.
        self.sequence_number = 0
        self.forward_sites: ForwardSites | None = None


def is_ordinary(kind: type) -> bool:
    """Whether a class of nodes stands for one of torch's operations, so that its number alone finds its forward."""
    return kind.__module__ == "builtins" and "Backward" in kind.__name__


def forward_of(node: Any, threads: Iterable[ForwardSites]) -> tuple[Site, str] | None:
    """The site and name of the operation that made the node. `threads` has the likeliest first."""
    number, name = internals.sequence_number_of(node), node.name()
    # An in-place operation on a view is wrapped in a node that is made after the operation has returned.
    numbers = (number - 1, number - 2, number) if name.endswith("CopySlices") else (number,)
    found = [made for ring in threads for each in numbers if (made := ring.get(each))]
    if not found:
        return None
    if (forward := internals.python_forward_of(node)) is not None:
        return _call_of_function(found[0][0], forward), name.removesuffix("Backward")
    # Each thread numbers its own nodes, so several may have this number.
    return next((made for made in found if is_named_after(node, made[1])), found[0])


def is_named_after(node: Any, op: str) -> bool:
    return bool(node.name().lower().removeprefix("native").startswith(op.replace("_", "").removeprefix("native")))


@functools.lru_cache(maxsize=256)
def _call_of_function(site: Site, forward: CodeType) -> Site:
    """The node of an `autograd.Function` is first seen inside its `forward`. The line that made it calls `apply`."""
    places, file = site.stack.places, os.path.abspath(forward.co_filename)
    lines = {line for _, _, line in forward.co_lines()}
    for depth, place in enumerate(places):
        if place.file == file and place.line in lines:
            return Site(Stack(places[depth + 1 :]), site.module, site.in_model)
    return site
