"""Gradients are cleared before any step has used them.

In three steps running, all the gradients of one backward were cleared, and nothing had read them or stepped with them.
Or an optimizer found, each time that it stepped, that all its new gradients had been cleared.

It is quiet about the share of a backward that a GAN drops, about a backward that is run for the gradient of an input,
and about gradients that the program reads first, as sharpness-aware training does.

Example:
    loss.backward()
    optimizer.zero_grad()  # the step will find nothing
    optimizer.step()

Fix: Clear the gradients after the step, and clear only those of that optimizer.
"""

from collections import deque
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from .....tensors.graphs import node_of
from .....tensors.torch_internals import has_gradient_hooks
from ....base.stacks import Site
from ....check import FunctionCall
from ....ops.operation import Operation
from ....ops.table import tensors_in
from ....ops.thread_state import ThreadState
from ....ops.training import Backward, Update
from ..observed.program import Observed
from ..observed.tables import Labels, WeakTable
from ..observed.values import CLEARINGS, Stamp, are_nonzero, cleared_by, copy_of, gradient_stamp, spread
from ..rule import STEPS_RUNNING, SilentRule

_CLEARS = ("zero", "foreach_zero")


@dataclass(eq=False)
class _Given:
    """The gradients of one backward."""

    site: Site
    #: The `id` of each leaf, and of those whose gradients have not been cleared.
    reached: set[int]
    left: set[int]
    #: Of a few of them.
    stamps: list[Stamp]
    #: Operations are being heard, so a read would be known.
    is_watched: bool
    was_read: bool = False


@dataclass
class _Interval:
    """What has happened to an optimizer's gradients since its last step."""

    reached: set[int] = field(default_factory=set)
    given_at: Site | None = None
    #: The call that cleared the last of them.
    emptied_at: Site | None = None
    #: A backward, and the call that discarded all that it gave.
    discard: tuple[_Given, Site] | None = None
    empty_steps: int = 0
    discarding_steps: int = 0
    has_had_gradients: bool = False


class GradientsDiscarded(SilentRule):
    functions = CLEARINGS

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._pending: deque[_Given] = deque(maxlen=4)
        self._gradients: Labels[bool] = Labels()
        self._intervals: WeakTable[Optimizer, _Interval] = WeakTable()
        self._suspects = False
        #: The program has a use for the gradients that it clears, or it has been told.
        self._is_settled = False

    def wants_operations(self) -> bool:
        return self._suspects and not self._is_settled

    def look_ended(self) -> None:
        self._pending.clear()
        self._suspects = False
        for optimizer, interval in self._intervals.items():
            self._intervals.set(optimizer, _Interval(has_had_gradients=interval.has_had_gradients))

    def after_backward(self, backward: Backward) -> None:
        leaves = backward.parameters
        if not leaves:
            return
        site, reached = self.here(), set(map(id, leaves))
        stamps = [stamp for each in spread(leaves, 8) if (stamp := gradient_stamp(each))]
        is_watched = self.wants_operations() and self.context.plan.needs_mode
        self._pending.append(_Given(site, reached, set(reached), stamps, is_watched))
        for leaf in leaves if is_watched else ():
            if leaf.grad is not None:
                self._gradients.set(leaf.grad, True)
        for optimizer, _, ids in self.observed.optimizers.each():
            if not reached.isdisjoint(ids):
                interval = self._intervals.ensure(optimizer, _Interval)
                interval.reached |= reached & ids
                interval.given_at, interval.emptied_at = site, None

    def operation(self, operation: Operation) -> None:
        for tensor in tensors_in(operation.args):
            if has_gradient_hooks(tensor) or type(node_of(tensor)).__name__.startswith("BackwardHook"):
                self._settle()
            elif not operation.info.is_view and operation.name not in _CLEARS:
                self.value_read(operation.state, tensor, operation.name)

    def value_read(self, state: ThreadState, tensor: Tensor, how: str) -> None:
        if self._gradients.get(tensor):
            for given in self._pending:
                given.was_read = True

    def function_returned(self, call: FunctionCall) -> None:
        parameters = cleared_by(call.args[0])
        cleared = set(map(id, parameters))
        for _, interval in self._intervals.items():
            if interval.reached and interval.reached <= cleared:
                interval.reached, interval.emptied_at = set(), self.here()
        are_gone = all(each.grad is None for each in parameters)
        for given in list(self._pending):
            given.left -= cleared
            if not given.left:
                self._pending.remove(given)
                is_kept = are_gone and any(stamp.storage and stamp.storage() is not None for stamp in given.stamps)
                if given.was_read or is_kept:
                    self._settle()
                elif not self._is_settled:
                    self._note_discard(given)

    def before_update(self, update: Update) -> None:
        if not update.has_closure:
            self._judge(update)

    def after_update(self, update: Update) -> None:
        if update.has_closure:
            self._judge(update)

    def _note_discard(self, given: _Given) -> None:
        for optimizer, _, ids in self.observed.optimizers.each():
            if not given.reached.isdisjoint(ids):
                self._intervals.ensure(optimizer, _Interval).discard = (given, self.here())

    def _judge(self, update: Update) -> None:
        ids = set(map(id, update.parameters))
        for given in [each for each in self._pending if not each.left.isdisjoint(ids)]:
            self._pending.remove(given)
        last = self._intervals.get(update.optimizer) or _Interval()
        is_empty = last.emptied_at is not None and not last.has_had_gradients and not _has_gradients(update)
        has_had = last.has_had_gradients or (not is_empty and bool(update.with_gradients))
        interval = self._intervals.set(update.optimizer, _Interval(has_had_gradients=has_had))
        if is_empty and last.emptied_at:
            interval.empty_steps = last.empty_steps + 1
            if interval.empty_steps == STEPS_RUNNING:
                interval.has_had_gradients = True
                self._settle()
                detail = f"In {STEPS_RUNNING} steps running, the optimizer found none of its new gradients."
                self._say(last.emptied_at, detail, last.given_at)
        elif last.discard and not self._is_settled:
            given, cleared_at = last.discard
            interval.discarding_steps = last.discarding_steps + given.is_watched
            if interval.discarding_steps == STEPS_RUNNING:
                self._settle()
                detail = f"In {STEPS_RUNNING} steps running, all that a backward gave was cleared, unread and unused."
                self._say(cleared_at, detail, given.site)
            elif not self._suspects:
                self._suspects = True
                self.replan()

    def _say(self, cleared_at: Site, detail: str, given_at: Site | None) -> None:
        related = [("computed by", given_at), ("the step", self.here())]
        self.warn("Gradients that no step has used are cleared", cleared_at, detail, related)

    def _settle(self) -> None:
        was_listening, self._is_settled = self.wants_operations(), True
        if was_listening:
            self.replan()


def _has_gradients(update: Update) -> bool:
    return any(are_nonzero([copy_of(each.grad) for each in spread(update.with_gradients, 16)]))
