"""A call, with all that is needed to run it again."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...tensors.torch_internals import next_sequence_number, sequence_number_of, uncompiled
from ...tensors.values import unwrapped
from ..base.stacks import Site
from .callees import Callee
from .held_graphs import Allowance, ignores_some, replaces_graph_in
from .state.environment import Environment
from .state.objects import ATOMS, Contents, contents_of, tensors_left_in, tensors_under
from .state.snapshot import Snapshot, follow

#: An autograd node's sequence number, and one of its inputs: where a gradient arrives.
Edge = tuple[int, int]
_MOST_OBJECTS_IN_ARGUMENTS = 2000
_MOST_KEPT = 4096


class KeptCall:
    """An outermost call of a module, or a call of a compiled function."""

    #: It ran under the mode, so all is known of its values.
    is_watched = False
    #: Some of it ran compiled.
    has_compiled = False
    #: A non-finite value was read inside it.
    has_bad_read = False
    #: The gradient of its one result goes to its thread's `GradientKeeper`.
    has_keeper = False
    #: No backward that frees its graph has come to it.
    awaits_backward = True
    #: A rerun has drawn from a generator whose state was not kept.
    lacks_draws = False
    #: One was overwritten, and there was no room for a copy.
    has_lost_an_input = False
    #: How many times it has called `backward`.
    backwards = 0
    #: Of the objects among the arguments, if there are any.
    argument_objects: Snapshot | None = None
    #: Of the callee, in a call that is learnt from.
    _whole: Snapshot | None = None
    #: The watched call that a compiled one is inside, while it runs.
    outer: "KeptCall | None" = None
    #: For compiled code, the seed with which its fault came again.
    seed: int | None = None
    #: Its autograd nodes are numbered from the first up to the end.
    first_node = end_node = 0
    #: The nodes that its gradients go on to.
    sources: Sequence[Any] = ()
    #: The numbers of the nodes of earlier calls' outputs that it finds in attributes. To hold those would chain calls.
    earlier_outputs: Sequence[int] = ()
    #: Its inputs and what else was left for it in attributes, and those among them that get gradients of their own.
    given: Sequence[Tensor] = ()
    leaves: Sequence[Tensor] = ()
    #: By `id`, the edge that a tensor had, in case it is cut from its graph or overwritten.
    first_edges: Mapping[int, Edge] = MappingProxyType({})
    step = 0

    def __init__(
        self, callee: Callee, target: Any, function: Callable[..., Any], args: Any, kwargs: Any, site: Site
    ) -> None:
        self.callee, self.function = callee, function
        #: What the call's state is reached from.
        self.target = target = target if isinstance(target, Module) else uncompiled(target)
        self.args, self.kwargs = args, kwargs
        self.site = site
        self.is_training = getattr(target, "training", False)
        self.inputs: list[Tensor] = []
        #: Each output that needs a gradient, as its position among the outputs.
        self.edges: dict[Edge, int] = {}
        #: The objects that it is known to change, with what they held before.
        self.before: Sequence[tuple[Any, Contents]] = ()
        #: By `id`, tensors that have been overwritten since it began, with their values from then.
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def begin(self, has_grad: bool, first_live_node: int = 0) -> None:
        callee, values = self.callee, (*self.args, *self.kwargs.values())
        for value in values:
            if isinstance(value, Tensor):
                self.inputs.append(value)
            elif type(value) not in ATOMS:
                self.argument_objects = Snapshot(values, foreign_depth=4, most=_MOST_OBJECTS_IN_ARGUMENTS)
                self.inputs = [tensor for tensor, _, _ in self.argument_objects.tensors]
                break
        learns = callee.count_call((self.is_training is True, has_grad))
        if learns:
            self._whole = Snapshot(self.target, foreign_depth=1)
            self._given = self.argument_objects or Snapshot(values, foreign_depth=0)
            callee.learn_before(self._whole, self.inputs)
            callee.learn_before(self._given, [])
            callee.copy_buffers(self.target, self._whole)
            callee.learn_reach(self._whole, first_live_node)
        self.environment = Environment(callee.devices, learns or callee.uses_other_generators)
        if callee.changes:
            things = (follow(self.target, path) for path in callee.changes)
            self.before = [(thing, contents) for thing in things if (contents := contents_of(thing)) is not None]
        for path in callee.overwrites:
            self.preserve(follow(self.target, path))
        if callee.overwrites_arguments:
            for tensor in self.inputs:
                self.preserve(tensor)
        given = self.given = self.inputs
        if callee.entrances:
            held = [each for path in callee.entrances if isinstance(each := follow(self.target, path), Tensor)]
            given = self.given = given + [each for each in held if not _is_output(each)]
            self.earlier_outputs = [sequence_number_of(each.grad_fn) for each in held if _is_output(each)]
        self.sources = [tensor.grad_fn for tensor in given if tensor.grad_fn is not None]
        self.leaves = [tensor for tensor in given if tensor.requires_grad and tensor.is_leaf]
        if self.sources or self.copies:
            at_risk = (*self.inputs, *(each for each, _ in self.copies.values()))
            self.first_edges = {id(each): edge_of(each) for each in at_risk if each.grad_fn is not None}
        self.first_node = next_sequence_number()

    def learn(self) -> None:
        """When it has returned or raised, or is about to be run again from inside."""
        whole, self._whole = self._whole, None
        if whole is not None:
            self.callee.learn_after(self.target, whole)
            self.callee.overwrites_arguments |= any(True for _ in self._given.written())
            self.callee.uses_other_generators |= self.environment.others_have_drawn
            paths = {entry.path for entry in whole.changed()} | self.callee.changes.keys()
            self.before = [(entry.thing, entry.contents) for entry in whole.entries if entry.path in paths]
            del self._given

    def end(self, result: Any) -> list[Tensor]:
        """Returns its outputs."""
        is_lesson = self._whole is not None
        self.learn()
        outputs = self.outputs_of(result, self.earlier_contents())
        self.note_edges(outputs)
        # With its graph, the state from the call before would keep that call, and so on without end.
        for _, contents in self.before:
            for key, value in contents.items():
                if isinstance(value, Tensor) and value.grad_fn is not None and _was_replaced(value, self.before, key):
                    contents[key] = cut = value.detach()
                    self.first_edges = {**self.first_edges, id(cut): edge_of(value)}
        if is_lesson and self.edges and self.callee.allowance is None and self._holds_a_graph(outputs):
            self.callee.allowance = Allowance()
        return outputs

    def _holds_a_graph(self, outputs: list[Tensor]) -> bool:
        """Whether to keep it is to keep its own graph, or one that its own does not lead to."""
        return (
            self.has_graph_in_arguments()
            or replaces_graph_in(self.before)
            or ignores_some(self.sources, outputs, self.first_node)
        )

    def has_graph_in_arguments(self) -> bool:
        """It may have left one there, or its caller may have, as with `batch["logits"] = model(batch)`."""
        return any(each.grad_fn is not None for each in tensors_left_in(self._argument_contents()))

    def earlier_contents(self) -> list[tuple[Any, Contents]]:
        """The objects in which it may leave something, with what they held before it."""
        return [*self._argument_contents(), *self.before]

    def _argument_contents(self) -> list[tuple[Any, Contents]]:
        entries = self.argument_objects.entries if self.argument_objects else ()
        return [(entry.thing, entry.contents) for entry in entries]

    def note_edges(self, outputs: list[Tensor]) -> None:
        self.end_node = next_sequence_number()
        for position, output in enumerate(outputs):
            node = output.grad_fn
            if node is not None and self.first_node <= (number := sequence_number_of(node)) < self.end_node:
                self.edges[number, output.output_nr] = position

    def preserve(self, tensor: object) -> None:
        if isinstance(tensor, Tensor) and id(tensor) not in self.copies and unwrapped(tensor) is not None:
            self.copies[id(tensor)] = (tensor, tensor.detach().clone())

    def detach_input(self, position: int) -> bool:
        """Holds only its values, and not whatever graph it gets. False if one of the program's objects may hold it."""
        old = self.inputs[position]
        if self.argument_objects is not None or type(old) is not Tensor:
            return False
        new = old.detach()
        vars(new).update(vars(old))

        def swapped(value: Any) -> Any:
            return new if value is old else value

        self.args, self.kwargs = tuple(map(swapped, self.args)), {k: swapped(v) for k, v in self.kwargs.items()}
        self.inputs, self.given = list(map(swapped, self.inputs)), list(map(swapped, self.given))
        self.first_edges = {id(new) if key == id(old) else key: edge for key, edge in self.first_edges.items()}
        if id(old) in self.copies:
            self.copies[id(new)] = (new, self.copies.pop(id(old))[1])
        return True

    def outputs_of(self, result: Any, before: Sequence[tuple[Any, Contents]]) -> list[Tensor]:
        """What it returned, and then what it left in objects, as a hook that keeps activations does."""
        outputs = [result] if isinstance(result, Tensor) else list(tensors_under(result))
        outputs += tensors_left_in(before)
        return outputs + self.buffers() if self.callee.buffers else outputs

    def buffers(self) -> list[Tensor]:
        found = (follow(self.target, path) for path in self.callee.buffers)
        return [each for each in found if isinstance(each, Tensor)]


def edge_of(tensor: Tensor) -> Edge:
    return sequence_number_of(tensor.grad_fn), tensor.output_nr


def kind_of_call(module: Module, args: Any, kwargs: Any) -> tuple[object, list[Tensor]]:
    """What a repeat would have in common with it, and its tensors. None where it has other objects as arguments."""
    kind: list[object] = [id(module), type(module)]
    tensors = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is Tensor and not value.is_nested:
            kind += value.shape, value.dtype
            tensors.append(value)
        elif type(value) not in ATOMS:
            return None, []
    return tuple(kind), tensors


def _is_output(tensor: Tensor) -> bool:
    node: Any = tensor.grad_fn
    return node is not None and _Token in map(type, node.metadata.values())


def _was_replaced(value: Tensor, before: Sequence[tuple[Any, Contents]], key: object) -> bool:
    return all((contents_of(thing) or {}).get(key) is not value for thing, then in before if then.get(key) is value)


class _Token:
    """Hangs on the nodes of a call's outputs, and so dies with its graph."""


class LiveCalls:
    """One thread's calls that a backward can still reach, oldest first."""

    def __init__(self) -> None:
        #: With its token. One that holds next to nothing may go without, and outlive its graph by some steps.
        self.calls: dict[KeptCall, weakref.ref[_Token] | None] = {}

    def __iter__(self) -> Iterator[KeptCall]:
        for call in [call for call in list(self.calls) if call.target is None]:  # It held its module weakly.
            self.drop(call)
        return iter(list(self.calls))

    def add(self, call: KeptCall, outputs: list[Tensor]) -> None:
        calls, token, key = self.calls, _Token(), weakref.ref(call)
        for position in call.edges.values():
            node: Any = outputs[position].grad_fn
            node.metadata[call.first_node, "torch_dap"] = token
        calls[call] = weakref.ref(token, lambda _: calls.pop(key(), None))  # type: ignore[arg-type]
        if len(calls) > _MOST_KEPT:
            del calls[next(iter(calls))]

    def drop(self, call: KeptCall) -> None:
        self.calls.pop(call, None)
