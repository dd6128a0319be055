"""Each step's autograd graph is kept, so memory grows with every step.

The graphs of fifteen steps were all still alive, because the program adds up or collects tensors that have a history.
The warning gives what each step adds. Backward frees most saved tensors, so the growth is large only where the kept
tensor has a part that no backward has gone through. That holds for all of it in a validation without `no_grad`: there
the rule speaks if the graphs of thirty calls after `eval()` were alive together, and were then dropped, or outlived
the weights, with no backward through them.

It is quiet about a sum or a list that is started afresh at least every fifteen steps, about a `deque` with a `maxlen`,
and about losses that are kept for one later backward, even if it uses only some. A validation that stays in train mode
is missed, as is a sum that is still there, unused, when the program ends.

Example:
    loss.backward()
    total += loss  # keeps this step's graph

Fix: Keep loss.detach() or loss.item() in place of the tensor itself, and validate under torch.no_grad().
"""

import gc
import itertools
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Module, Parameter

from .....tensors.torch_internals import (
    base_of,
    hide_from_compiler,
    next_sequence_number,
    saved_tensors_of,
    sequence_number_of,
)
from ....base.stacks import Site
from ....check import FunctionCall, FunctionName
from ....ops.table import tensors_in
from ....ops.training import Backward, ModuleCall
from ..observed.graph import goes_through, node_of, nodes_under, site_of
from ..observed.program import Observed
from ..observed.tables import storage_of
from ..observed.values import Stamp, stamp_of
from ..rule import SilentRule

_FEWEST_STEPS = 15
_KEY = "torch-dap"
_FEWEST_CALLS = 30
_CALL_KEY = "torch-dap call"
#: Bounds on what following validations may cost a program that keeps switching its mode.
_MOST_EVALS = 50
_MOST_EVALS_OF_A_LINE = 2
_MOST_CALLS = 500
_MOST_BACKWARDS = 25
_MOST_TAGGED = 500
_MOST_SEARCHED = 200
_MOST_MEASURED = 200_000


class _Tag:
    """Only the nodes of one step's graph hold it, so it lives exactly as long as one of them does."""

    def __init__(self, step: int) -> None:
        self.step = step


@dataclass
class _Validation:
    """What follows an `eval()`. It goes by the first line that calls a model with gradients on."""

    model: "weakref.ref[Module] | None" = None
    site: Site | None = None
    #: The sequence numbers from its first call to its latest. A backward may use any one of them alone.
    nodes: range = range(0)
    #: One for each call from that line. They are numbered as calls, not as steps.
    tags: list[weakref.ref[_Tag]] = field(default_factory=list)
    calls: int = 0
    #: As the first call left them. None if the calls write them, as an embedding with `max_norm` does.
    weights: list[Stamp] | None = None
    #: The rest is set once enough of their graphs have been alive together.
    finding: tuple[Site, str] | None = None
    backwards: int = 0

    def is_dropped(self) -> bool:
        return bool(self.tags) and self.tags[0]() is None


class GraphRetained(SilentRule):
    steady_functions: Collection[FunctionName] = ((Module, "train"),)

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._tags: dict[int, weakref.ref[_Tag]] = {}
        self._is_settled = False
        #: What will be said once the line that appends to the list is known, or a step has passed.
        self._finding: tuple[Site, str] | None = None
        self._appended_at: Site | None = None
        self._evals: Counter[Site] = Counter()
        self._validation: _Validation | None = None

    def before_backward(self, backward: Backward) -> None:
        if self._validation:
            self._weigh(self._validation, backward)
        if self._finding and self.step > max(self._tags):
            self._say()
        if self._is_settled or not backward.accumulates:
            return
        self._tags = {step: ref for step, ref in self._tags.items() if ref() is not None}
        tag = (self._tags[self.step]() if self.step in self._tags else None) or _Tag(self.step)
        self._tags[self.step] = weakref.ref(tag)
        new_nodes = nodes_under(map(node_of, backward.roots), lambda n: n.next_functions and _KEY not in n.metadata)
        for node in itertools.islice(new_nodes, _MOST_TAGGED):
            node.metadata[_KEY] = tag
        if len(self._tags) > _FEWEST_STEPS:
            self._is_settled = True
            gc.collect()  # What only garbage holds does not pile up.
            if all(ref() is not None for ref in self._tags.values()):
                self._find_keeper()

    def look_ended(self) -> None:
        if not self._finding:
            self._tags.clear()

    def finish(self) -> None:
        if self._validation and self._validation.finding and self._validation.is_dropped():
            self._say_of(self._validation)
        self._say()

    # In training

    def _say(self) -> None:
        if self._finding:
            (site, growth), self._finding = self._finding, None
            detail = f"The graphs of the last {_FEWEST_STEPS} steps are all alive. Each step adds {growth}."
            self.warn("Each step's graph is kept", self._appended_at or site, detail, [("computed by", site)])

    def _find_keeper(self) -> None:
        keepers = _keepers(_KEY, {step: ref for step, ref in self._tags.items() if step < self.step - 1})
        if not keepers:
            return
        steps, keeper = max(keepers, key=lambda each: (len(each[0]), -min(each[0])))
        growth = _growth([node_of(each) for _, each in keepers], len(self._tags) - 1)
        if len(steps) > 1:  # A running total, whose own nodes belong to no step's backward.
            nodes = list(itertools.islice(nodes_under([node_of(keeper)]), _MOST_SEARCHED))
            links = [node for node in nodes if node.next_functions and _KEY not in node.metadata]
            sites = Counter(filter(None, (site_of(node, self.context) for node in links[:8] or nodes[:1])))
            self._finding = (sites.most_common(1)[0][0] if sites else self.here(), growth)
            self._say()
        else:
            del keepers
            holders = list(_collections_holding(keeper))
            if not any(isinstance(each, deque) and each.maxlen for each in holders):
                self._finding = (site_of(node_of(keeper), self.context) or self.here(), growth)
                last_step = self.step + 1
                self._wait_for_append(set(map(id, holders)), lambda: bool(self._finding) and self.step <= last_step)

    def _wait_for_append(self, collections: set[int], waits: Callable[[], bool]) -> None:
        """Appending runs no operation, so a profile function looks for it for a short while."""
        self._appended_at = None

        def on_call(frame: FrameType, event: str, callee: Any) -> None:
            if not (waits() and self.context.plan.is_on):
                sys.setprofile(None)
            elif event == "c_call" and callee.__name__ == "append" and id(callee.__self__) in collections:
                sys.setprofile(None)
                with self.context.shield():
                    self._appended_at = self.context.sites.here(frame)

        if collections and sys.getprofile() is None:
            hide_from_compiler(on_call)
            sys.setprofile(on_call)

    # In a validation

    def function_called(self, call: FunctionCall) -> None:
        if call.argument(1, "mode") is not False:
            return
        site = self.here()
        self._evals[site] += 1
        if self._evals.total() == _MOST_EVALS:
            self.steady_functions = ()
            self.replan()
        if self._evals[site] <= _MOST_EVALS_OF_A_LINE and not (self._validation and self._validation.finding):
            self._follow(_Validation())

    def module_returned(self, call: ModuleCall) -> None:
        validation = self._validation
        if validation is None:
            return
        validation.calls += 1
        if validation.model is None and not is_grad_enabled():
            self._follow(None)
        elif self._is_next_batch(validation, call):
            validation.nodes = range(validation.nodes.start, next_sequence_number())
            if validation.is_dropped():  # They do not pile up from batch to batch.
                self._follow(None)
            elif not validation.finding:
                self._tag(validation, call)
        elif validation.calls > _MOST_CALLS and not validation.finding:
            self._follow(None)

    def _follow(self, validation: _Validation | None) -> None:
        self._validation = validation
        self.steady_events = ("module_returned", "before_backward") if validation else ()
        self.replan()

    def _is_next_batch(self, validation: _Validation, call: ModuleCall) -> bool:
        if getattr(call.module, "training", True) or not any(map(node_of, call.results)):
            return False
        if any(map(node_of, tensors_in([*call.args, *call.kwargs.values()]))):  # As in a cell that is unrolled.
            return False
        if validation.model is None:
            validation.model, validation.site = weakref.ref(call.module), self.here()
            first = min(map(sequence_number_of, filter(None, map(node_of, call.results))))
            validation.nodes, validation.weights = range(first, first), _stamps(call.module)
        return validation.model() is call.module and validation.site is self.here()

    def _tag(self, validation: _Validation, call: ModuleCall) -> None:
        tag = _Tag(len(validation.tags))
        validation.tags.append(weakref.ref(tag))
        for node in filter(None, map(node_of, call.results)):
            node.metadata[_CALL_KEY] = tag
        if len(validation.tags) <= _FEWEST_CALLS:
            return
        earlier = dict(enumerate(validation.tags[:-1]))
        if all(ref() for ref in earlier.values()):
            gc.collect()
        keepers = _keepers(_CALL_KEY, earlier) if all(ref() for ref in earlier.values()) else []
        if not keepers:
            self._follow(None)
            return
        calls, keeper = max(keepers, key=lambda each: (len(each[0]), -min(each[0])))
        growth = _growth([node_of(each) for _, each in keepers], len(earlier))
        validation.finding = (site_of(node_of(keeper), self.context) or self.here(), growth)
        if _stamps(call.module) != validation.weights:
            validation.weights = None
        # With no backward to free them, the tensors that the first call's graph has saved are among these.
        firsts = [each for numbers, each in keepers if numbers == calls] if len(calls) == 1 else []
        del keepers
        holders = list(_collections_holding(*firsts)) if firsts else []
        if any(isinstance(each, deque) and each.maxlen for each in holders):
            self._follow(None)
        else:
            last_call = validation.calls + _FEWEST_CALLS
            self._wait_for_append(
                set(map(id, holders)), lambda: self._validation is validation and validation.calls < last_call
            )

    def _weigh(self, validation: _Validation, backward: Backward) -> None:
        """A backward may still come for the graphs, until they are gone or their weights have been written."""
        validation.backwards += 1
        model = validation.model() if validation.model else None
        if not validation.finding or validation.backwards > _MOST_BACKWARDS or goes_through(backward, validation.nodes):
            self._follow(None)
        elif validation.is_dropped() or (model is not None and validation.weights not in (None, _stamps(model))):
            self._say_of(validation)

    def _say_of(self, validation: _Validation) -> None:
        self._follow(None)
        if validation.finding:
            site, growth = validation.finding
            detail = (
                f"The graphs of {_FEWEST_CALLS} calls in eval mode were alive together, and no backward used them. "
                f"Each call adds {growth}."
            )
            related = [("computed by", site), ("called with gradients on", validation.site)]
            self.warn("Each batch's graph is kept", self._appended_at or site, detail, related)
            self._appended_at = None


def _stamps(model: Module) -> list[Stamp]:
    return [stamp_of(each) for each in model.parameters()]


def _keepers(key: str, tags: dict[int, weakref.ref[_Tag]]) -> list[tuple[set[int], Tensor]]:
    """The tensors whose history has some of these tags, with their numbers."""
    found = []
    for tensor in [each for each in gc.get_objects() if type(each) is Tensor and node_of(each) is not None]:
        nodes = itertools.islice(nodes_under([node_of(tensor)]), _MOST_SEARCHED)
        met = (node.metadata.get(key) for node in nodes if node.next_functions)
        numbered = ((tag.step, tag) for tag in met if tag)
        # Others are from an earlier look, or from an earlier program in this process.
        if steps := {step for step, tag in numbered if step in tags and tags[step]() is tag}:
            found.append((steps, tensor))
    return found


def _collections_holding(*tensors: Tensor) -> Iterator[object]:
    """Long lists that have one of them as an item, or in an item."""
    holders = [each for each in gc.get_referrers(*tensors) if isinstance(each, list | deque | tuple | dict)]
    for each in (*holders, *gc.get_referrers(*holders)):
        if isinstance(each, list | deque) and len(each) >= _FEWEST_STEPS:
            yield each


def _growth(roots: list[Any], steps: int) -> str:
    nodes, sizes = 0, {}
    for node in itertools.islice(nodes_under(roots), _MOST_MEASURED):
        nodes += 1
        for tensor in saved_tensors_of(node):
            if not isinstance(base_of(tensor), Parameter) and (storage := storage_of(tensor)) is not None:
                sizes[storage.data_ptr()] = storage.nbytes()
    size = sum(sizes.values()) / steps
    amount = f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
    return f"{round(nodes / steps)} autograd nodes" + (f" and {amount} of saved tensors" if size >= 100 else "")
