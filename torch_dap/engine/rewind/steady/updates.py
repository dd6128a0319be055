"""An update that ends the step, by an optimizer that makes only finite values from such gradients."""

import weakref
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled
from torch.nn import Parameter
from torch.optim import Optimizer

from ....tensors.references import TensorRef, references_to
from ....tensors.torch_internals import (
    GLOBAL_STEP_HOOKS,
    has_other_step_hooks,
    next_sequence_number,
    pop_mode,
    push_plain_mode,
    settings_of,
    version_of,
)
from ...base.stacks import Site
from ...context import Context
from ...ops.bounded_updates import is_bounded
from ...ops.thread_state import ThreadState
from ..watcher import Watcher
from .part import Steady

_GRADIENT, _KIND = attrgetter("grad"), attrgetter("__class__", "dtype", "is_cpu")
_WIDE_ON_HOST = frozenset((Parameter, dtype, True) for dtype in (torch.float32, torch.float64))


class SteadyUpdates(Steady):
    def __init__(self, context: Context, watcher: Watcher) -> None:
        super().__init__(context, watcher)
        #: A copy of all that the last one's fitness rested on. One comparison then stands for the many tests.
        self._approved: object = None
        self._until_it_dies: object = None
        self._parameters: list[Tensor] = []
        self._owners: list[TensorRef] = []

    def forget(self, *_: object) -> None:
        """Any update that goes the long way may change what is known of optimizers."""
        self._approved, self._parameters = None, []

    def begin(self, optimizer: Optimizer, frame: FrameType) -> ThreadState | None:
        """For one with no closure. It takes the mode off, and the results need no test."""
        context, state = self._context, self._state()
        if not state or state.in_optimizer or not self._clock.is_led_by(optimizer) or is_inference_mode_enabled():
            return None
        try:
            site, reference, kept = self._site_of(frame), weakref.ref(optimizer), optimizer.state
            facts = (site, context.plan, reference, id(kept), len(kept), GLOBAL_STEP_HOOKS, settings_of(optimizer))
            try:
                is_approved = facts == self._approved
            except (RuntimeError, ValueError):  # Another tensor or array stands in some group.
                is_approved = False
            if not (is_approved or self._approve(optimizer, site, facts)):
                return None
            if not (context.plan.is_cheap or self._test_gradients()) or self._watcher.updates.is_doubtful:
                return None
        except Exception as error:
            context.session.fault(error)
            return None
        context.history.updates.append((site, reference, next_sequence_number()))
        state.paused_mode, state.mode, state.in_optimizer = pop_mode(None), None, True
        return state  # type: ignore[no-any-return]

    def end(self, state: ThreadState, optimizer: Optimizer) -> None:
        context, clock, calls = self._context, self._clock, state.calls
        plan, state.in_optimizer = context.plan, False
        context.update_counts.end_unannounced()
        if (calls and (calls.has_nan or calls.live.calls)) or clock.step >= plan.last_step:
            state.resume()
            with context.faults:
                clock.optimizer_stepped(optimizer)
            return
        try:  # The mode is still off, so the thread needs no muting.
            plan.tell(plan.listeners["step_ended"], "step_ended", clock.advance_untold())
        finally:
            state.resume()
        context.threads.begin_step()

    def _test_gradients(self) -> bool:
        """Where backward was watched, only their size is still unknown. Changed ones are not for the history."""
        gradients, mode = list(map(_GRADIENT, self._parameters)), pop_mode(None)
        try:
            first = next((each for each in gradients if each is not None), None)
            if first is None or not first.is_cpu or version_of(first) or self._context.loss_scale.is_on:
                return False
            return self._watcher.updates.pass_on_host(self._clock.step, None, self._owners, gradients)
        finally:
            push_plain_mode(mode)

    def _approve(self, optimizer: Optimizer, site: Site, facts: tuple[Any, ...]) -> bool:
        if has_other_step_hooks(optimizer) or not (is_bounded(optimizer) and optimizer.param_groups[0]["lr"]):
            return False
        if not self._context.update_counts.goes_on(optimizer):
            return False
        self._until_it_dies = weakref.ref(optimizer, self.forget)  # What follows holds its parameters.
        if self._context.plan.is_cheap:
            if not self._watcher.leaves.knows(optimizer):
                return False
        else:
            self._parameters = [each for group in optimizer.param_groups for each in group["params"]]
            self._owners = references_to(self._parameters)
            if not _WIDE_ON_HOST.issuperset(map(_KIND, self._parameters)):
                return False
        if site not in (self._context.plan.announced or ()):
            self._announce(site)
            return False
        groups = [{key: _copy(value) for key, value in group.items()} for group in optimizer.param_groups]
        self._approved = (*facts[:-2], tuple(map(dict, GLOBAL_STEP_HOOKS)), (groups, {}, {}))
        return True


def _copy(setting: object) -> object:
    return [*setting] if type(setting) is list else setting
