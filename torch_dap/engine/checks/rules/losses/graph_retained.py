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
import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import is_grad_enabled
from torch.nn import Module

from .....tensors.graphs import node_of, nodes_under
from .....tensors.torch_internals import next_sequence_number, sequence_number_of
from ....base.stacks import Site
from ....check import FunctionCall, FunctionName
from ....ops.table import tensors_in
from ....ops.training import Backward, ModuleCall
from ..observed.graph import goes_through, site_of
from ..observed.kept_graphs import MOST_SEARCHED, Appends, Keeper, Tag, find_keeper, lists_holding
from ..observed.program import Observed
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


@dataclass
class _Validation:
    """What follows an `eval()`. It goes by the first line that calls a model with gradients on."""

    model: "weakref.ref[Module] | None" = None
    site: Site | None = None
    #: The sequence numbers from its first call to its latest. A backward may use any one of them alone.
    nodes: range = range(0)
    #: One for each call from that line. They are numbered as calls, not as steps.
    tags: list[weakref.ref[Tag]] = field(default_factory=list)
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
        self._tags: dict[int, weakref.ref[Tag]] = {}
        self._is_settled = False
        #: What will be said once the line that appends to the list is known, or a step has passed.
        self._finding: tuple[Site, str] | None = None
        self._appends = Appends(self.context)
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
        tag = (self._tags[self.step]() if self.step in self._tags else None) or Tag(self.step)
        self._tags[self.step] = weakref.ref(tag)
        new_nodes = nodes_under(backward.roots, lambda n: n.next_functions and _KEY not in n.metadata)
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
            self.warn("Each step's graph is kept", self._appends.site or site, detail, [("computed by", site)])

    def _find_keeper(self) -> None:
        earlier = {step: ref for step, ref in self._tags.items() if step < self.step - 1}
        if (keeper := find_keeper(_KEY, earlier, len(self._tags) - 1)) is None:
            return
        if keeper.graphs > 1:  # A running total, whose own nodes belong to no step's backward.
            nodes = list(itertools.islice(nodes_under([keeper.tensor]), MOST_SEARCHED))
            links = [node for node in nodes if node.next_functions and _KEY not in node.metadata]
            sites = Counter(filter(None, (site_of(node, self.context) for node in links[:8] or nodes[:1])))
            self._finding = (sites.most_common(1)[0][0] if sites else self.here(), keeper.growth)
            self._say()
        elif (lists := lists_holding([keeper.tensor], _FEWEST_STEPS)) is not None:
            self._finding, last_step = self._finding_of(keeper), self.step + 1
            self._appends.wait_for(lists, lambda: bool(self._finding) and self.step <= last_step)

    def _finding_of(self, keeper: Keeper) -> tuple[Site, str]:
        return site_of(node_of(keeper.tensor), self.context) or self.here(), keeper.growth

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
        tag = Tag(len(validation.tags))
        validation.tags.append(weakref.ref(tag))
        for node in filter(None, map(node_of, call.results)):
            node.metadata[_CALL_KEY] = tag
        if len(validation.tags) <= _FEWEST_CALLS:
            return
        earlier = dict(enumerate(validation.tags[:-1]))
        if all(ref() for ref in earlier.values()):
            gc.collect()
        keeper = find_keeper(_CALL_KEY, earlier, len(earlier)) if all(ref() for ref in earlier.values()) else None
        # With no backward to free them, the tensors that the first call's graph has saved are among its peers.
        lists = lists_holding(keeper.peers, _FEWEST_STEPS) if keeper and keeper.graphs == 1 else set()
        if keeper is None or lists is None:
            self._follow(None)
            return
        validation.finding, last_call = self._finding_of(keeper), validation.calls + _FEWEST_CALLS
        if _stamps(call.module) != validation.weights:
            validation.weights = None
        self._appends.wait_for(lists, lambda: self._validation is validation and validation.calls < last_call)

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
            self.warn("Each batch's graph is kept", self._appends.site or site, detail, related)
            self._appends.site = None


def _stamps(model: Module) -> list[Stamp]:
    return [stamp_of(each) for each in model.parameters()]
