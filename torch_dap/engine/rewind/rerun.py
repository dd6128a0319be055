"""Running one kept call again, eagerly and under the mode, in a way that leaves no mark."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from ...tensors import torch_internals as internals
from ...tensors.values import PLAIN_TYPES
from ..context import Context
from ..ops.call_sites import run_as_if_at
from ..ops.finite import all_finite
from ..ops.thread_state import ThreadState
from .calls import Edge, KeptCall, edge_of
from .state.environment import Environment
from .state.objects import contents_of, put_back
from .state.snapshot import Snapshot, TensorState
from .state.spilling import LEAST_FOR_ROOM, Spilling, release_free_memory
from .state.write_guard import WriteGuard


class EndOfRerun(BaseException):
    """The rerun has come as far as is needed, or to an optimizer's step, which it must never take."""


class Rerun:
    """Use it as `with rerun.isolated(): rerun.forward()`, and perhaps `rerun.backward(...)` after that."""

    def __init__(self, context: Context, state: ThreadState, call: KeptCall, seed: int | None = None) -> None:
        self._context, self._state, self.call, self.seed = context, state, call, seed
        self._guard = WriteGuard(context)
        with context.session.muting:
            self._anchor = torch.zeros((), requires_grad=True, device="cpu")
        #: By `id` of the real tensor.
        self.stand_ins: dict[int, Any] = {}
        self.first_node = self._first_stand_in = 0
        self.outputs: list[Tensor] = []
        #: The gradients that its backward has for the graph before the call.
        self.passed_on: list[tuple[Edge, Tensor]] = []
        #: Given each tensor that would get a gradient, and the gradient, which is then dropped.
        self.on_gradient: Callable[[Tensor, Tensor], None] = lambda leaf, gradient: None
        #: Given the roots of each `backward` that the call itself makes, before and after it runs.
        self.on_backward: Callable[[Sequence[Any], bool], None] = lambda roots, has_run: None

    @property
    def has_drawn(self) -> bool:
        return self._guard.has_drawn

    def real_number(self, number: int) -> int:
        """What one of its nodes was numbered in the real call."""
        return self.call.first_node + number - self.first_node

    @contextmanager
    def isolated(self) -> Iterator[None]:
        state = self._state
        with ExitStack() as undo:
            undo.callback(_put_modes_back, state, state.mode, state.paused_mode, internals.pop_modes())
            mode = state.mode or state.paused_mode
            self._first_stand_in = internals.next_sequence_number()
            with self._context.session.muting:
                self._go_back(undo)
            if internals.has_compiler():
                undo.callback(internals.EagerStance(lambda: None).end)
            undo.enter_context(internals.backward_may_nest())
            undo.enter_context(_without_data_parallel(self._context, state))
            if sys.breakpointhook is not _pass_breakpoint:  # Another thread may be in a rerun.
                undo.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
                sys.breakpointhook = _pass_breakpoint
            undo.callback(setattr, state, "rerun", state.rerun)
            for name in ("defers", "count", "counted_from_start"):
                undo.callback(setattr, state, name, getattr(state, name))
            inside = self._context.threads.inside
            undo.callback(setattr, inside, "is_inside", inside.is_inside)
            inside.is_inside, state.defers = True, False
            undo.callback(internals.pop_modes)
            state.rerun, state.mode, state.paused_mode, state.counted_from_start = self, mode, None, False
            state.sequence_number = self.first_node = internals.next_sequence_number()
            internals.push_mode(mode)
            internals.push_mode(self._guard)
            yield

    def forward(self, keeps_graph: bool, spills: int = 0) -> None:
        """Without its graph a rerun needs next to no memory, which matters while the real graph is alive.

        With it, about `spills` bytes of it are kept on disk.
        """
        call = self.call
        if self.seed is None and call.callee.bytes_of_parameters >= LEAST_FOR_ROOM and not call.callee.devices:
            release_free_memory()
        before = [(thing, contents_of(thing) or {}) for thing, _ in call.earlier_contents()]
        with call.environment.entered(), ExitStack() as hooks:
            if not keeps_graph:
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_to_unpack))
            elif spills:
                spilling = Spilling(self._context, spills)
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(spilling.pack, spilling.unpack))
            elif internals.has_saved_tensors_hooks():  # Those of a checkpoint count what is saved.
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            try:
                result = run_as_if_at(call.site, call.function, self.args, self.kwargs)
            except EndOfRerun:
                return
        self.outputs = call.outputs_of(result, before)

    def backward(self, arriving: dict[Edge, list[Tensor]]) -> None:
        """`arriving` has the gradients at the real call's outputs."""
        pairs = [
            (self.outputs[position], gradient)
            for edge, gradients in arriving.items()
            if (position := self.call.edges.get(edge, len(self.outputs))) < len(self.outputs)
            for gradient in gradients
        ]
        pairs = [(output, each) for output, each in pairs if output.requires_grad and output.shape == each.shape]
        if pairs:
            outputs, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, gradients)

    def end(self) -> None:
        raise EndOfRerun

    def run_backward(self, engine: Callable[..., Any], roots: Sequence[Any], *args: Any, **flags: Any) -> Any:
        """In place of one that would add to `.grad`, and call the hooks of DDP or of an optimizer."""
        gradients, keeps_graph, makes_graph = args[:3]
        leaves, meets_real_graph = self._leaves_under(roots)
        with ExitStack() as hooks:
            for leaf in leaves:
                if leaf is not self._anchor and not _is_a_checkpoints_input(leaf):
                    hooks.callback(leaf.register_hook(self._dropping(leaf)).remove)
            flags |= {"allow_unreachable": True, "accumulate_grad": False}
            wanted = tuple(leaves or [self._anchor])
            results = engine(roots, gradients, keeps_graph or meets_real_graph, makes_graph, wanted, **flags)
        for leaf, gradient in zip(wanted, results, strict=True):
            if _is_a_checkpoints_input(leaf) and leaf is not self._anchor:
                leaf.grad = gradient
        return ()

    def _dropping(self, leaf: Tensor) -> Callable[[Tensor | None], Tensor | None]:
        def drop(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            with self._context.shield():
                self.on_gradient(leaf, gradient)
                if gradient.layout is torch.strided and type(gradient) in PLAIN_TYPES:
                    return gradient.new_zeros(()).expand_as(gradient)
            return None

        return drop

    def _leaves_under(self, roots: Sequence[Any]) -> tuple[list[Tensor], bool]:
        pending, seen, leaves = [getattr(root, "grad_fn", None) for root in roots], {None}, []
        is_nested, meets_real_graph = internals.in_backward(), False
        while pending:
            node: Any = pending.pop()
            if node not in seen:
                seen.add(node)
                if hasattr(node, "variable"):
                    leaves.append(node.variable)
                elif is_nested or internals.sequence_number_of(node) >= self._first_stand_in:
                    pending += (following for following, _ in node.next_functions)
                else:
                    meets_real_graph = True
        return leaves, meets_real_graph

    def _go_back(self, undo: ExitStack) -> None:
        """Brings back the state from before the call, and arranges for the present one to return."""
        call = self.call
        now = [Snapshot(call.target, foreign_depth=1), Snapshot((call.args, call.kwargs), foreign_depth=4)]
        tensors = [each for snapshot in now for each, _, _ in snapshot.tensors]
        # It may zero their gradients by a way that no snapshot follows.
        for optimizer in self._context.update_counts.optimizers():
            tensors += (each for group in optimizer.param_groups for each in group["params"])
        now.append(Snapshot(dict(enumerate(filter(None, map(internals.hooks_of, tensors)))), foreign_depth=1))
        tensors += (each for each, _, _ in now[-1].tensors)
        for tensor in {id(each): each for each in tensors}.values():
            undo.callback(TensorState(tensor).restore)
        for snapshot in now:
            undo.callback(snapshot.restore)
        for thing, contents in call.earlier_contents():
            undo.callback(put_back, thing, contents_of(thing) or {})
            put_back(thing, contents)
        present = Environment(call.callee.devices, with_others=True)
        undo.callback(present.restore_generators)
        if not call.environment.has_others:
            undo.callback(lambda: setattr(call, "lacks_draws", present.others_have_drawn))
        undo.callback(self._guard.undo)
        if isinstance(call.target, Module) and call.target.training != call.is_training:
            for module in call.target.modules():
                vars(module)["training"] = call.is_training
        with torch.inference_mode(False), torch.enable_grad():
            for buffer in call.buffers():  # They were finite before, and their values do not matter.
                if id(buffer) not in call.copies and not all_finite([buffer]):
                    call.copies[id(buffer)] = (buffer, buffer.nan_to_num(0, 0, 0))
            for root, depth in ((call.target, 1), ((call.args, call.kwargs), 4)):
                for entry in Snapshot(root, depth).entries:
                    replaced = {key: self.stand_in(value) for key, value in entry.contents.items()}
                    if entry.thing is not call.kwargs and any(replaced[k] is not v for k, v in entry.contents.items()):
                        undo.callback(put_back, entry.thing, entry.contents)
                        put_back(entry.thing, replaced)
            self.args = self.stand_in(call.args)
            self.kwargs = {name: self.stand_in(value) for name, value in call.kwargs.items()}
        call.environment.restore_generators()
        if self.seed is not None:
            call.environment.draw_otherwise(self.seed)

    def stand_in(self, value: Any) -> Any:
        """A tensor of the same values, through which the rerun cannot reach the real graph or change the real shape."""
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
            items = [self.stand_in(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(type(value), "_make", tuple)(items)
        if not isinstance(value, Tensor) or isinstance(value, Parameter):
            return value
        if id(value) not in self.stand_ins:
            if value.requires_grad and value.is_leaf:
                return value
            values, edge = value, None if value.grad_fn is None else edge_of(value)
            if id(value) in self.call.copies:
                values, edge = self.call.copies[id(value)][1].clone(), None
                self._context.plan.emit("reproduced", values, value, "")
            if edge := self.call.first_edges.get(id(value), edge):
                enter: Any = _Entrance.apply
                values = enter(self._anchor, [values], lambda each: self.passed_on.append((edge, each)))
            elif type(value) is Tensor and not value.is_inference():
                values = values.detach()
            vars(values).update(vars(value))
            self.stand_ins[id(value)] = self.stand_ins[id(values)] = values
        return self.stand_ins[id(value)]


class _Entrance(torch.autograd.Function):
    """Cuts a tensor from its graph. Unlike a leaf, its result may be changed in place."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, untracked: list[Tensor], take: Callable[[Tensor], None]) -> Tensor:
        context.take = take
        return untracked[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        context.take(gradient)
        return None, None, None


class NeedsGraph(BaseException):
    """The call differentiates something, so it cannot run without its saved tensors."""


def _pass_breakpoint(*_: object, **__: object) -> None:
    """The program has stopped there already."""


def _refuse_to_unpack(_: None) -> Tensor:
    raise NeedsGraph


def _is_a_checkpoints_input(leaf: Tensor) -> bool:
    """Reentrant checkpointing makes leaves of its inputs, and reads their `.grad` after a backward of its own."""
    return internals.in_backward() and not isinstance(leaf, Parameter) and leaf.grad is None


def _put_modes_back(state: ThreadState, mode: Any, paused_mode: Any, modes: list[Any]) -> None:
    state.mode, state.paused_mode, state.sequence_number = mode, paused_mode, internals.next_sequence_number()
    for each in modes:
        internals.push_mode(each)


@contextmanager
def _without_data_parallel(context: Context, state: ThreadState) -> Iterator[None]:
    """DDP would broadcast buffers, and wait for the other ranks' gradients."""
    original: Any = DistributedDataParallel.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if context.threads.current() is not state:
            return original(self, *args, **kwargs)
        if self.device_ids:
            device = torch.device(self.device_type, self.device_ids[0])
            args, kwargs = internals.map_tensors(lambda each: each.to(device), (args, kwargs))
        return self.module(*args, **kwargs)

    DistributedDataParallel.forward = forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        DistributedDataParallel.forward = original  # type: ignore[method-assign]
