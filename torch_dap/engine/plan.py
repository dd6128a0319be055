"""What is watched in the current step, and who hears of it. It is replaced whole, so threads need no lock."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum

from .base.session import Session
from .check import EVENTS, STEP_EVENTS, UPDATE_EVENTS, Check, Hears, Needs, Requires

#: Under "auto", these steps are watched in full, and after them one in so many.
FIRST_STEPS = 30
FULL_STEP_EVERY = 500


class Watching(Enum):
    """The monitors, from the cheapest, under the names that the setting `check` has for them."""

    STEPS = "step"
    CALLS = "auto"
    OPERATIONS = "op"


class Plan:
    def __init__(self, session: Session, checks: Sequence[Check], on_fault: Callable[[Check, Exception], None]) -> None:
        self._on_fault = on_fault
        self._session, self._step = session, session.step
        needs = {check: self._needs_of(check) for check in sorted(checks, key=lambda check: check.comes_last)}
        #: False when the engine is idle, and torch is left as it was.
        self.is_on = bool(checks)
        self.wants_harm = any(each.harm for each in needs.values())
        self.requires = max((each.requires for each in needs.values()), default=Requires.HOOKS)
        is_full = self._step < FIRST_STEPS or self._step % FULL_STEP_EVERY == 0
        may_be_cheap = not is_full or session.endless_step == self._step
        self._find_listeners(needs)
        self._choose_watching(needs, may_be_cheap)
        self._allow_short_ways(needs, may_be_cheap)
        ends = [each.until for each in needs.values() if each.until is not None]
        if self.keeps_calls or (self.is_on and is_full):
            ends.append(_next_change(self._step, is_full, self.is_cheap))
        self.last_step = min(ends, default=math.inf) - 1

    def _find_listeners(self, needs: dict[Check, Needs]) -> None:
        #: For each event, the checks that hear it.
        self.listeners = {event: tuple(c for c in needs if _listens(c, needs[c], event)) for event in EVENTS}
        self.listeners["operation"] = tuple(check for check in needs if needs[check].hears is Hears.ALL)
        self.first_pass = {check: each for check, each in needs.items() if each.hears is Hears.NEW_STACKS}
        self.functions = frozenset(function for each in needs.values() for function in each.functions)
        self.unshielded = {
            event for event, checks in self.listeners.items() if all(event in needs[each].unshielded for each in checks)
        }
        thorough = [check for check in needs if needs[check].requires is Requires.OPERATIONS]
        #: Every operation takes the detailed path, and sends `before_operation`.
        self.inspects_all = bool(thorough or self.listeners["operation"])
        self.looks_before = any(check in thorough for check in self.listeners["before_operation"])
        #: The one check that scans all results, if nothing has to look before each operation.
        scanners = [check for check in needs if needs[check].scanner]
        self.scanning_check = scanners[0] if len(scanners) == 1 and not self.looks_before else None
        self.scanner = needs[self.scanning_check].scanner if self.scanning_check else None
        #: Whether it is the only one that wants the healthy operations.
        self.scans_alone = {*thorough, *self.listeners["operation"]} == {self.scanning_check}

    def _choose_watching(self, needs: dict[Check, Needs], may_be_cheap: bool) -> None:
        allowed = _most_allowed(self._session)
        demanding = [each for each in needs.values() if each.requires > Requires.ORIGINS]
        #: Where the mode would be off, one that only tells the scanner stands in for it.
        self.records_calls = allowed is Watching.CALLS and may_be_cheap and self.scans_alone
        self.records_calls &= bool(demanding) and all(each.defers for each in demanding)
        self.watching = allowed if self.requires else Watching.STEPS
        if self.watching is Watching.CALLS and demanding and not self.records_calls:
            self.watching = Watching.OPERATIONS
        self.needs_mode = self.watching is not Watching.STEPS
        self.keeps_calls = self.watching is Watching.CALLS
        #: Calls, backward and updates run without the mode.
        self.is_cheap = self.keeps_calls and may_be_cheap
        #: All that is needed to run the whole step again is kept.
        self.keeps_step = self.needs_mode and any(each.keeps_step for each in needs.values())
        #: Tests on a device may wait to be read together.
        self.may_defer = self.is_cheap and (self.records_calls or not self.listeners["operation"])
        #: Whether any later step may need the mode.
        self.may_need_mode = allowed is not Watching.STEPS and (
            self.needs_mode or any(each.may_require_more for each in needs.values())
        )

    def _allow_short_ways(self, needs: dict[Check, Needs], may_be_cheap: bool) -> None:
        may_skip = {
            event
            for event in STEP_EVENTS
            if may_be_cheap and all(event in needs[each].skips_repeats for each in self.listeners[event])
        }
        #: The kinds of call, backward and update that have been announced. None where every call has to be.
        self.announced: set[object] | None = None
        if "module_called" in may_skip and not self.listeners["module_returned"]:
            self.announced = set()
        #: Nothing needs more of a healthy step than `rewind/steady/` gives. If it is not cheap, backward is no part.
        self.is_steady = self.announced is not None and not (self.inspects_all or self.keeps_step)
        if self.watching is Watching.OPERATIONS and self.requires is Requires.ORIGINS:
            self.is_steady &= may_skip.issuperset(UPDATE_EVENTS)
        else:
            self.is_steady &= self.is_cheap and may_skip.issuperset(STEP_EVENTS)

    def holds_in(self, step: int) -> bool:
        return self.last_step == math.inf or self._step <= step <= self.last_step

    def emit(self, event: str, *arguments: object) -> None:
        self.tell(self.listeners[event], event, *arguments)

    def tell(self, checks: Iterable[Check], event: str, *arguments: object) -> None:
        for check in checks:
            try:
                getattr(check, event)(*arguments)
            except Exception as error:
                if getattr(error, "reaches_program", False):
                    raise
                self.failed(check, error)

    def failed(self, check: Check, error: Exception) -> None:
        self._on_fault(check, error)

    def _needs_of(self, check: Check) -> Needs:
        try:
            return check.needs(self._step)
        except Exception as error:
            self._session.fault(error)
            return Needs(events=())


def _next_change(step: int, is_full: bool, is_cheap: bool) -> int:
    """The first later step that may be watched in another way."""
    if not is_full:
        return step - step % FULL_STEP_EVERY + FULL_STEP_EVERY
    return step + 1 if is_cheap else max(FIRST_STEPS, step + 1)


def _listens(check: Check, needs: Needs, event: str) -> bool:
    is_wanted = needs.events is None or event in needs.events
    return is_wanted and getattr(type(check), event) is not getattr(Check, event)


def _most_allowed(session: Session) -> Watching:
    """A guard brings its own setting, and the most thorough one wins."""
    settings = {trigger.check or session.check for trigger in session.triggers} or {session.check}
    return next(each for each in reversed(Watching) if each.value in settings)
