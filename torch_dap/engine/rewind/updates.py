"""Cheap watching of an optimizer's step, which cannot run twice: when it may go unwatched, and the test after it."""

import math

from torch import Tensor

from ..context import Context
from ..ops.bounded_updates import is_bounded
from ..ops.call_sites import run_as_if_at
from ..ops.finite import measure
from ..ops.training import Unexplained, Update
from .watcher import Watcher


class UpdateWatcher:
    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context, self._watcher = context, watcher
        self._leaves, self._updates = watcher.leaves, watcher.updates

    def before_update(self, update: Update) -> None:
        state = update.state
        if state.backward_frame is not None:
            for call in self._watcher.calls_of(state).live:
                call.callee.obstacle = call.callee.obstacle or "an optimizer changes weights during its backward"
        if state.call is not None:
            self._watcher.dissolve(state)
        if state.call is not None:
            state.call.callee.updates_weights = True
        self._watcher.calls_of(state).has_updated, has_changed = True, False
        with self._context.faults:
            has_changed = self._leaves.note_optimizer(update.optimizer)
        self._watcher.settle(state)
        self._updates.is_doubtful |= has_changed  # The gradient of a new parameter may have had no test.

    def may_skip(self, update: Update) -> bool:
        """Whether the weights may now be changed with the mode off."""
        context = self._context
        if not context.plan.is_cheap or self._updates.is_doubtful or update.state.mode is None:
            return False
        if any(isinstance(rate, float) and not math.isfinite(rate) for rate in _rates_of(update)):
            return False
        if context.marks:
            with context.shield():
                return not any(context.is_marked(each.grad) for each in update.with_gradients)  # type: ignore[arg-type]
            return False
        return True

    def after_unwatched_update(self, update: Update) -> None:
        context, optimizer, state, tensors = self._context, update.optimizer, update.state, []
        flags: list[Tensor] = []
        with context.faults:
            if not self._updates.is_doubtful:
                if is_bounded(optimizer):
                    return
                self._updates.may_join = False
        with context.shield():
            tensors = update.with_gradients
            states = [each for parameter in tensors for each in optimizer.state.get(parameter, {}).values()]
            tensors += (each for each in states if isinstance(each, Tensor) and each.dim())
            flags = measure([each.detach() for each in tensors])
        name, site, is_deferred = type(optimizer).__name__, update.site, state.defers

        def answer(norms: list[float]) -> None:
            if not math.isfinite(sum(norms)):
                cause = f"it was made inside {name}.step, which cannot run twice; check 'op' shows how"
                context.emit("unexplained", Unexplained(tensors, "step", site, "optimizer", cause))
                if is_deferred:
                    run_as_if_at(site, context.emit, ("settled", update), {})

        self._watcher.test(state, flags, answer, [], always=False)


def _rates_of(update: Update) -> list[object]:
    return [group.get("lr") for group in update.optimizer.param_groups]
