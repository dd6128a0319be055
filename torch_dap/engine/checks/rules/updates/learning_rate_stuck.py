"""The learning rate stays at zero, or the scheduler drives another optimizer.

Every rate was zero for the last quarter of the run and at least ten steps, or for 300 steps running. Or a scheduler
stepped five times and changed the rate of an optimizer that never steps, while another one updated the same weights at
a constant rate.

It is quiet about a warm-up from zero, about a short tail at zero, and about one part of a model that is held at zero
while another learns.

Example:
    scheduler = LambdaLR(optimizer, lambda step: step / 100)
    for batch in loader:
        ...
        optimizer.step()  # scheduler.step() is never called

Fix: Size the schedule in the steps that it is given, attach it to the optimizer in use, and step it.
"""

from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ....base.stacks import Site
from ....check import FunctionCall
from ....ops.training import Update
from ..observed.optimizers import parameters_of, rates_of
from ..observed.program import Observed
from ..observed.tables import WeakTable
from ..rule import LONG_ENOUGH, SilentRule

_CONSTRUCTORS = ((LRScheduler, "__init__"), (ReduceLROnPlateau, "__init__"))
_FEWEST_STEPS_AT_ZERO = 10
_FEWEST_SCHEDULER_STEPS = 5


@dataclass
class _Stray:
    """A scheduler whose optimizer has not stepped since another one took up its weights."""

    own_updates: int
    own_rates: list[float] | None
    used_rates: list[float] | None
    used_updates: int = 0
    steps: int = 0
    steps_since_change: int = 0


class LearningRateStuck(SilentRule):
    steady_events = ("after_update",)
    is_light = True
    steady_functions = _CONSTRUCTORS

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._schedulers: WeakTable[LRScheduler, Site] = WeakTable()
        self._scheduled_at: WeakTable[Optimizer, Site] = WeakTable()
        #: For each optimizer in use, the strays that hold its weights.
        self._strays: WeakTable[Optimizer, WeakTable[LRScheduler, _Stray]] = WeakTable()
        self._met: WeakTable[Optimizer, bool] = WeakTable()
        #: The first and the last step of the present stretch at zero.
        self._zero: tuple[int, int] | None = None
        self._sites: tuple[Site, Site | None] | None = None
        self._was_said = False

    def function_returned(self, call: FunctionCall) -> None:
        scheduler = call.args[0]
        if call.function in _CONSTRUCTORS:
            self._scheduled_at.set(scheduler.optimizer, self._schedulers.set(scheduler, self.here()))
            self._hear_every_update(True)
            return
        for used, strays in self._strays.items():
            if stray := strays.get(scheduler):
                self._follow(scheduler, stray, used)

    def after_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if self._schedulers and not self._met.get(optimizer):
            self._met.set(optimizer, True)
            self._find_strays(optimizer)
        self._follow_zero(optimizer)
        self._hear_every_update(bool(self._strays or self._zero))

    def finish(self) -> None:
        if self._zero:
            first, last = self._zero
            if last - first + 1 >= max(_FEWEST_STEPS_AT_ZERO, (last + 1) / 4):
                self._say_zero(first, last)

    def _follow_zero(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            rate = group.get("lr")
            if type(rate) is float and rate:
                self._zero = None
                return
        rates = rates_of(optimizer)
        if not rates or any(rates):
            self._zero = None
            return
        first = self._zero[0] if self._zero else self.step
        self._zero = (first, self.step)
        if self.step - first + 1 == _FEWEST_STEPS_AT_ZERO:
            self._sites = (self.here(), self._scheduled_at.get(optimizer))
        elif self.step - first + 1 == LONG_ENOUGH:
            self._say_zero(*self._zero)

    def _hear_every_update(self, is_wanted: bool) -> None:
        if self.is_light is is_wanted:
            self.is_light = not is_wanted
            self.replan()

    def _say_zero(self, first: int, last: int) -> None:
        if self._sites and not self._was_said:
            self._was_said = True
            detail = f"Every rate has been 0 in the last {last - first + 1} steps, so they have taught nothing."
            self.warn("The learning rate stays at zero", self._sites[0], detail, [("the scheduler", self._sites[1])])

    def _find_strays(self, used: Optimizer) -> None:
        if self._scheduled_at.get(used):
            return
        ids, groups = set(map(id, parameters_of(used))), set(map(id, used.param_groups))
        for scheduler, _ in self._schedulers.items():
            own = scheduler.optimizer
            if groups.isdisjoint(map(id, own.param_groups)) and not ids.isdisjoint(map(id, parameters_of(own))):
                stray = _Stray(self.observed.optimizers.of(own).updates, rates_of(own), rates_of(used))
                self._strays.ensure(used, WeakTable).set(scheduler, stray)
                owner = next(kind for kind in type(scheduler).__mro__ if "step" in vars(kind))
                self.steady_functions = (*self.steady_functions, (owner, "step"))  # type: ignore[assignment]
                self.replan()

    def _follow(self, scheduler: LRScheduler, stray: _Stray, used: Optimizer) -> None:
        own, optimizers = scheduler.optimizer, self.observed.optimizers
        if optimizers.of(own).updates != stray.own_updates or rates_of(used) != stray.used_rates:
            self._strays.remove(used)
            return
        if optimizers.of(used).updates == stray.used_updates:
            return
        stray.used_updates = optimizers.of(used).updates
        stray.steps += 1
        stray.steps_since_change += rates_of(own) != stray.own_rates
        # A program may copy the rate across by hand, which shows by the scheduler's next step.
        if stray.steps >= _FEWEST_SCHEDULER_STEPS and stray.steps_since_change >= 2:
            self._strays.remove(used)
            self.warn(
                "The scheduler drives an optimizer that is not in use",
                self.here(),
                f"It has stepped {stray.steps} times, while another optimizer updated its weights at a constant rate.",
                [("the scheduler", self._schedulers.get(scheduler)), ("in use", optimizers.of(used).made_at)],
            )
